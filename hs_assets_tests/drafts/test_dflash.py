"""DFlash and DSpark."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_mask

from hs_assets.drafts.checkpoint_io import from_export
from hs_assets.drafts.layers import block_attention, blocks
from hs_assets.drafts.layers.block_attention import TILE, BlockAttention
from hs_assets.drafts.layers.blocks import all_blocks, sample_blocks
from hs_assets_tests.support.drafts import CPU, block_logits_of, make_batch, make_draft
from hs_assets_tests.support.served_eagle3 import ServedBlock

both = pytest.mark.parametrize("kind", ["dflash", "dspark"])


def block_draft(kind, **keys):
    draft, target = make_draft(type=kind, depth=2, **keys)
    for parameter in draft.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # some start at zero
    return draft, target


def served_steps(draft, target, batch):
    server = ServedBlock(draft.config, draft.export(), target)
    for start, length in zip(np.cumsum(batch.lengths) - batch.lengths, batch.lengths, strict=True):
        ids, mask, states = (x[start : start + length] for x in (batch.input_ids, batch.loss_mask, batch.states))
        for row in range(length):
            logits = server.draft(states[:, :-1], ids, row, draft.steps)
            for step in range(draft.steps):
                if row + 1 + step < length and mask[row : row + 2 + step].all():
                    yield start + row, step, logits[step]


@both
@pytest.mark.parametrize("sliding", [False, True])
def test_the_packed_pass_equals_drafting_block_by_block(kind, sliding, monkeypatch):
    monkeypatch.setattr(block_attention, "MAX_REFERENCE_QUERIES", 20)
    (draft, target), batch = block_draft(kind), make_batch()
    if sliding:
        config = draft.config | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
        draft = from_export(config, draft.export(), target, "theirs", draft.settings)
    every, logits = block_logits_of(draft, batch)
    served = list(served_steps(draft, target, batch))
    assert len(served) == every.valid.sum() > 0
    for row, step, expected in served:
        torch.testing.assert_close(logits[row, step], expected, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        proposals = draft.propose(batch)
    assert proposals.tokens[proposals.valid].tolist() == [draft.vocabulary[best.argmax()] for *_, best in served]
    assert proposals.label_rows[proposals.valid].tolist() == [row + step for row, step, _ in served]


def test_dflashs_loss_distils_each_step_from_the_right_row():
    (draft, target), batch = block_draft("dflash", anchor_share=1, steps=7, loss="kl"), make_batch()
    weights, expected = np.exp(-np.arange(7) / 4), 0
    for row, step, logits in served_steps(draft, target, batch):
        teacher = target.head(batch.states[row + step, -1])[draft.vocabulary].softmax(-1)
        expected -= weights[step] / weights.sum() * float(teacher @ logits.log_softmax(-1))
    assert draft.loss(batch, 0).item() == pytest.approx(expected, rel=1e-5)


def test_dsparks_loss_adds_distance_and_confidence_against_the_whole_teacher():
    (draft, target), batch = block_draft("dspark", anchor_share=1, steps=7, loss="l1"), make_batch()
    confidence = draft.confidence(draft.logit_terms(batch, all_blocks(batch, 7))).detach()
    weights, expected = np.exp(-np.arange(7) / 4), 0
    for row, step, logits in served_steps(draft, target, batch):
        p, q = target.head(batch.states[row + step, -1]).softmax(-1), torch.zeros(len(target.embedding))
        q[draft.vocabulary] = logits.softmax(-1)
        distance, cross_entropy = (p - q).abs().sum(), -(p[draft.vocabulary] @ logits.log_softmax(-1))
        doubt = F.binary_cross_entropy_with_logits(confidence[row, step], 1 - distance / 2)
        expected += weights[step] / weights.sum() * float(0.1 * cross_entropy + 0.9 * distance + doubt)
    assert draft.loss(batch, 0).item() == pytest.approx(expected, rel=1e-5)


@both
def test_a_block_sees_no_state_from_its_anchor_on_no_later_token_and_no_other_conversation(kind):
    draft, batch, other = block_draft(kind)[0], make_batch(), make_batch(seed=1)
    start, anchor = 8, 16
    other.states[start:anchor, :-1] = batch.states[start:anchor, :-1]
    every, expected = block_logits_of(draft, batch)
    assert every.valid[anchor].all()
    for step in range(3):
        ids = other.input_ids.copy()
        seen = anchor + step * (kind == "dspark")  # the Markov head reads the token before each step
        ids[[anchor, seen]] = batch.input_ids[[anchor, seen]]
        logits = block_logits_of(draft, replace(other, input_ids=ids))[1]
        assert torch.equal(logits[anchor, step], expected[anchor, step])
        assert not torch.equal(logits[anchor + 1, step], expected[anchor + 1, step])


@pytest.mark.parametrize("seed", range(5))
def test_anchors_are_distinct_answer_tokens_that_stand_for_all(seed, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_ANCHORS", 10)
    random = np.random.default_rng(seed)
    batch = make_batch(["".join(random.choice(list("0111"), size)) for size in (30, 200, 1, 9)])
    usable, drawn = all_blocks(batch, 3).valid[:, 0], sample_blocks(batch, 3, 0.3, [seed], 1)
    assert usable[drawn.anchors].all() and (np.diff(drawn.anchors) > 0).all()
    assert drawn.anchor_weights.sum() == usable.sum()
    assert (drawn.sample_starts == 30).sum() == 10
    assert (drawn.sample_starts == 0).sum() == math.ceil(0.3 * usable[:30].sum())
    assert not np.array_equal(drawn.anchors, sample_blocks(batch, 3, 0.3, [seed + 1], 1).anchors)


@both
def test_a_batch_with_nothing_to_draft_adds_nothing(kind):
    draft, batch = block_draft(kind)[0], make_batch(["0101", "0"])
    loss = draft.loss(batch, 0)
    assert loss.item() == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, list(draft.parameters())))
    assert not draft.propose(batch).valid.any()


@pytest.mark.parametrize(("window", "causal"), [(None, False), (300, True)])
def test_the_tiles_cover_the_mask_and_whole_ones_need_none(window, causal):
    batch = make_batch(["0" * 90 + "1" * 700, "011", "0" * 300 + "1" * 77])
    tiles = BlockAttention(sample_blocks(batch, 6, 0.3, [0], 1), 7, len(batch.input_ids), window, causal).block_mask(
        CPU
    )
    mask = create_mask(tiles.mask_mod, 1, 1, *tiles.seq_lengths, "cpu")[0, 0]

    def spread(name):
        counts, lists = getattr(tiles, f"{name}_num_blocks")[0, 0], getattr(tiles, f"{name}_indices")[0, 0]
        chosen = torch.zeros(lists.shape, dtype=torch.bool).scatter(
            1, lists.long(), torch.arange(lists.shape[1]) < counts[:, None]
        )
        chosen = chosen.T if name.endswith("q") else chosen
        return chosen.repeat_interleave(TILE, 0).repeat_interleave(TILE, 1)[: len(mask), : mask.shape[1]]

    for name in ("kv", "q"):
        partial, whole = spread(name), spread(f"full_{name}")
        assert whole.any() and mask[whole].all() and not (partial & whole).any()
        assert not mask[~partial & ~whole].any() and not (partial | whole).all()
