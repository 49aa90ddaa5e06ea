import pytest
import torch

from hs_assets.drafts import losses


@pytest.mark.parametrize("logits_at_once", [2**28, 700])
def test_the_fused_loss_matches_the_plain_one_in_value_and_gradients(monkeypatch, logits_at_once):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", logits_at_once)
    torch.manual_seed(0)
    hidden, head = torch.randn(37, 16, requires_grad=True), torch.randn(90, 16, requires_grad=True)
    rest = torch.randn(20, 90).softmax(-1), torch.randint(20, (37,)), torch.rand(37)
    fused, plain = (3 * loss(hidden, head, *rest) for loss in (losses.distil, losses.distil_plainly))
    torch.testing.assert_close(fused, plain)
    gradients = [torch.autograd.grad(loss, (hidden, head)) for loss in (fused, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
