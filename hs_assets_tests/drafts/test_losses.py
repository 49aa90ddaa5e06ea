import math

import pytest
import torch

from hs_assets.drafts import distillation
from hs_assets.drafts.distillation import Teacher, distillation_loss, reference_distillation_loss
from hs_assets.drafts.losses import LOSSES, dpace
from hs_assets.target.weights import Head


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("max_logits", [2**28, 700])
def test_the_fused_loss_matches_the_plain_one_in_value_and_gradients(monkeypatch, name, max_logits):
    monkeypatch.setattr(distillation, "MAX_CPU_LOGITS", max_logits)
    torch.manual_seed(0)
    loss, trained = (
        LOSSES[name],
        [torch.randn(shape, requires_grad=True) for shape in ((13, 3, 16), (13, 3, 4), (90, 4))],
    )
    terms = [(trained[0], torch.randn(90, 16) / 4), (trained[1], trained[2])]
    teacher = Teacher(Head(torch.randn(120, 16) / 2), torch.arange(90), loss)(torch.randn(30, 2, 16), torch.arange(20))
    rest = teacher, torch.randint(20, (13, 3)), torch.rand(13, 3), loss
    (fused, chances), (plain, expected) = distillation_loss(terms, *rest), reference_distillation_loss(terms, *rest)
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(chances, expected * loss.full_softmax)
    torch.testing.assert_close(
        *(torch.autograd.grad(3 * total, trained) for total in (fused, plain)), rtol=1e-4, atol=1e-4
    )


def test_a_token_that_the_draft_lacks_is_a_rejection():
    head, loss = Head(torch.tensor([[0.2], [0.2], [0.6]]).log()), LOSSES["lk"]
    teacher = Teacher(head, torch.arange(2), loss)(torch.ones(1, 1, 1), torch.arange(1))
    # The draft gives each of its two tokens a half, as the teacher would if it were renormalized.
    even = [(torch.ones(1, 1, 1), torch.zeros(2, 1))]
    value, chance = distillation_loss(even, teacher, torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1), loss)
    assert chance.item() == pytest.approx(0.4)
    share = math.exp(-3 * 0.4)
    assert value.item() == pytest.approx(share * 0.4 * math.log(2) + (1 - share) * 0.6)


def test_dpace_by_hand():
    chances = torch.tensor([[1.0, 0.5, 0.2, 0.9]])  # smoothed: 1, 0.75 and 0.6, and the last step does not count
    weights, _ = dpace(torch.tensor([[1.0, 0.8, 0.6, 0.0]]), -chances.log(), chances)
    assert weights[0].tolist() == pytest.approx([1 + 0.75 + 0.45, 0.75 + 0.45, 0.45, 0])


@pytest.mark.parametrize(("vocabulary", "expected"), [([0, 1, 2, 3], [0, 1, 0, 0]), ([0, 3], [0, 0])])
def test_a_greedy_teacher_takes_the_first_of_tied_tokens_alone(vocabulary, expected):
    head = Head(torch.tensor([[0.0], [2], [1], [2]]))
    teacher = Teacher(head, torch.tensor(vocabulary), LOSSES["dpace"])(torch.ones(1, 1, 1), torch.arange(1))
    assert teacher.tolist() == [expected]
