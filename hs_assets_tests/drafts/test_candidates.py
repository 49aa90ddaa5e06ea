"""DFlash 2 and DSpine. The vLLM suite holds their forward passes to vLLM's."""

from dataclasses import replace

import pytest
import torch

from hs_assets.drafts.candidates import candidate_loss, token_codes, top_tokens
from hs_assets.drafts.checkpoint_io import from_export, new_draft
from hs_assets.drafts.layers.blocks import all_blocks
from hs_assets.drafts.losses import LOSSES
from hs_assets.recipe.draft import DraftSettings
from hs_assets_tests.support.drafts import block_logits_of, make_batch, make_draft

both = pytest.mark.parametrize("kind", ["dflash2", "dspine"])


def disturbed_draft(kind):
    draft, target = make_draft(type=kind, depth=2)
    for parameter in draft.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # some start at zero
    return draft, target


@torch.no_grad()
def candidates_of(draft, batch):
    return draft.candidate_logits(batch, all_blocks(batch, draft.steps))


@pytest.mark.parametrize("size", [16, 100, 512, 4096, 4097])
def test_the_candidates_are_the_largest_logits(size):
    logits = torch.randn(9, size, generator=torch.Generator().manual_seed(size))
    assert top_tokens(logits, 16).equal(logits.topk(16).indices)


def test_a_new_dflash2_draft_is_dflash():
    plain, target = make_draft(type="dflash", depth=2)
    draft, batch = (
        new_draft(target, DraftSettings(type="dflash2", depth=2, steps=3), [1, 3, 4], torch.arange(512)),
        make_batch(),
    )
    draft.calibrate(batch, warm=False)
    draft.load_state_dict(plain.state_dict(), strict=False)
    plain.own_head = target.head.weight
    expected = block_logits_of(plain, batch)[1].topk(16)
    candidates, logits = candidates_of(draft, batch)
    assert candidates.equal(expected.indices)
    torch.testing.assert_close(logits, expected.values, rtol=1e-4, atol=1e-4)


@both
def test_a_step_sees_no_token_of_its_block_but_the_anchor_and_the_one_before_it(kind):
    draft, batch, other = disturbed_draft(kind)[0], make_batch(), make_batch(seed=1)
    start, anchor = 8, 16
    other.states[start:anchor, :-1] = batch.states[start:anchor, :-1]
    expected = candidates_of(draft, batch)[1][anchor]
    for step in range(3):
        ids = other.input_ids.copy()
        ids[[anchor, anchor + step]] = batch.input_ids[[anchor, anchor + step]]
        logits = candidates_of(draft, replace(other, input_ids=ids))[1][anchor]
        assert [logits[number].equal(expected[number]) for number in range(3)] == [n in (0, step) for n in range(3)]


@both
def test_every_parameter_is_trained_and_exported(kind):
    (draft, target), batch = disturbed_draft(kind), make_batch()
    assert all(gradient.any() for gradient in torch.autograd.grad(draft.loss(batch, 0), list(draft.parameters())))
    loaded = from_export(draft.config, draft.export(), target, "ours", draft.settings)
    torch.testing.assert_close(candidates_of(loaded, batch)[1], candidates_of(draft, batch)[1], rtol=1e-3, atol=1e-3)


@both
def test_a_batch_with_nothing_to_draft_adds_nothing(kind):
    draft, batch = disturbed_draft(kind)[0], make_batch(["0101", "0"])
    assert draft.loss(batch, 0).item() == 0
    assert not draft.propose(batch).valid.any()


@both
def test_a_reduced_vocabulary_is_refused(kind):
    with pytest.raises(ValueError, match="only with the full vocabulary"):
        DraftSettings(type=kind, vocab_size=64)


def test_a_step_whose_token_is_no_candidate_adds_no_loss():
    logits = torch.tensor([[[1.0, 3.0], [1.0, 3.0]]]).log()
    teacher = torch.tensor([[[0.0, 0.0], [1.0, 0.0]]])
    loss = candidate_loss(logits, teacher, torch.tensor([[1.0, 0.5]]), LOSSES["kl"])
    assert loss.item() == pytest.approx(0.5 * torch.tensor(4.0).log().item())


def test_token_codes_are_unit_vectors_with_equal_variance_in_every_direction():
    table = 1 + torch.randn(4000, 16, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.5, 3, 16)
    codes = token_codes(table, 8)
    torch.testing.assert_close(codes.norm(dim=1), torch.ones(4000))
    torch.testing.assert_close(codes.T.cov() * 8, torch.eye(8), rtol=0, atol=0.1)
