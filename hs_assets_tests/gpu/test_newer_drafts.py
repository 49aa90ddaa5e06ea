"""The GPU's paths for DFlash 2, DSpine and EAGLE3's sliding window, against their plain references."""

from dataclasses import replace

import pytest
import torch

from hs_assets.drafts.layers.rollout import find_rollouts
from hs_assets.drafts.layers.rollout_attention import attend
from hs_assets_tests.support.drafts import make_batch, make_draft

pytestmark = pytest.mark.usefixtures("gpu")

MASKS = ["0" * 40 + "1" * 150 + "0" * 30 + "1" * 90, "0" * 200 + "1" * 300, "0011"]


@pytest.mark.parametrize("kind", ["dflash2", "dspine"])
def test_the_compiled_pass_matches_the_plain_one_and_compiles_once(kind):
    torch.compiler.reset()

    def loss_and_gradient(draft, masks):
        batch, weight = make_batch(masks), draft.fc.weight
        loss = draft.loss(replace(batch, states=batch.states.bfloat16().to(weight)), 0)
        gradients = torch.autograd.grad(loss, list(draft.parameters()))
        return loss.item(), torch.cat([gradient.float().cpu().flatten() for gradient in gradients])

    plain = make_draft(type=kind, depth=2, loss="kl")[0].bfloat16().float()
    fast = make_draft(type=kind, depth=2, loss="kl")[0].to("cuda", torch.bfloat16)
    for masks, stance in ((MASKS, "default"), (["0" * 70 + "1" * 333], "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            loss, found = loss_and_gradient(fast, masks)
        expected_loss, expected = loss_and_gradient(plain, masks)
        assert loss == pytest.approx(expected_loss, rel=0.01)
        assert (found - expected).norm() < 0.1 * expected.norm()  # rounding changes the odd candidate


@pytest.mark.parametrize("window", [3, 64])
def test_flash_attention_with_a_window_matches_the_reference(window):
    batch, results = make_batch(MASKS), []
    for device, dtype in (("cpu", torch.float32), ("cuda", torch.bfloat16)):
        rollouts = find_rollouts(batch, 3, torch.device(device))
        starts, tokens = len(rollouts.rows), len(batch.input_ids)
        torch.manual_seed(0)
        shapes = [(starts, 4, 64), *[(tokens, 2, 64)] * 2, *[(starts, 2, 64)] * 4]
        query, *pairs = inputs = [torch.randn(shape).bfloat16().to(device, dtype).requires_grad_() for shape in shapes]
        output = attend(query, tuple(pairs[:2]), [tuple(pairs[2:4]), tuple(pairs[4:])], rollouts, window)
        results.append([output.detach(), *torch.autograd.grad(output.square().sum(), inputs)])
    for expected, found in zip(*results, strict=True):
        assert (found.float().cpu() - expected).norm() < 0.03 * expected.norm()
