from dataclasses import replace

import numpy as np
import pytest
import torch

from hs_assets.drafts import eagle3
from hs_assets.drafts.checkpoint_io import from_export, new_draft
from hs_assets.drafts.layers.rollout import STEP_DECAY, find_rollouts
from hs_assets.drafts.vocabulary import choose_vocabulary
from hs_assets.recipe.draft import DraftSettings
from hs_assets_tests.support.drafts import (
    CPU,
    assert_float8_is_close,
    logits_of,
    make_batch,
    make_draft,
    served_steps,
)


def test_rollouts_by_hand():
    rollouts = find_rollouts(make_batch(["0011110", "011"]), 2, CPU)
    valid = {
        int(row): steps.tolist() for row, steps in zip(rollouts.host_rows, rollouts.valid, strict=True) if steps.any()
    }
    # Token 2 opens the first answer. The target generates it at row 1, and the draft then predicts 3 and 4.
    assert valid == {1: [True, True], 2: [True, True], 3: [True, False], 7: [True, False]}


@pytest.mark.parametrize("keys", [{"steps": 1}, {"steps": 4}, {"norms": ["fc_norm", "qk_norm"]}], ids=str)
def test_the_unrolled_pass_equals_drafting_token_by_token(keys):
    (draft, target), batch = make_draft(**keys), make_batch()
    rollouts, logits = logits_of(draft, batch)
    served = list(served_steps(draft, target, batch))
    assert len(served) == rollouts.valid.sum() > 0
    for row, step, expected in served:
        torch.testing.assert_close(logits[list(rollouts.host_rows).index(row), step], expected, rtol=1e-4, atol=1e-4)


def test_the_loss_distils_each_step_from_the_right_row():
    (draft, target), batch = make_draft(), make_batch()
    by_step = [[], [], []]
    for row, step, logits in served_steps(draft, target, batch):
        teacher = target.head(batch.states[row + 1 + step, -1])[draft.vocabulary].softmax(-1)
        by_step[step].append(float(-(teacher * logits.log_softmax(-1)).sum()))
    expected = np.average([np.sum(losses) for losses in by_step], weights=STEP_DECAY ** np.arange(3))
    assert draft.loss(batch, 0).item() == pytest.approx(expected, rel=1e-5)


def test_prompts_count_at_their_weight():
    (plain, _), (both, _), batch = make_draft(), make_draft(prompt_weight=0.25), make_batch(["0000011111"])
    answers, everything = plain.loss(batch, 0).item(), plain.loss(make_batch(["1" * 10]), 0).item()
    assert both.loss(batch, 0).item() == pytest.approx(answers + 0.25 * (everything - answers), rel=1e-5)


def test_the_first_step_also_learns_the_states_of_the_token_that_it_read():
    (plain, _), (both, _), batch = make_draft(), make_draft(state_weight=3), make_batch(seed=1)
    batch.states[5, 0, 0] = 1e4
    plain.load_export(both.export())
    sample = make_batch()
    answers = sample.states[sample.loss_mask]
    spread = answers.std(0, correction=0)
    wanted = ((batch.states - answers.mean(0)) / spread.maximum(spread.mean(-1, keepdim=True) / 16)).clamp(-10, 10)
    rollouts, decay = find_rollouts(batch, 3, CPU), STEP_DECAY ** np.arange(3)
    guesses, errors = both.probe.guess(both.unroll(batch, rollouts)[0]), 0
    for rollout, step in np.argwhere(rollouts.valid):
        error = guesses[rollout] - wanted[rollouts.host_rows[rollout] + 1].flatten()
        errors += error.square().mean().item() * decay[step] / decay.sum()
    assert both.loss(batch, 0).item() == pytest.approx(plain.loss(batch, 0).item() + 3 * errors, rel=1e-5)
    assert both.export().keys() == plain.export().keys()


def test_a_warm_draft_is_not_taught_the_states():
    (draft, target), batch = make_draft(), make_batch()
    warm = from_export(draft.config, draft.export(), target, "warm", DraftSettings(state_weight=16))
    warm.calibrate(batch, warm=True)
    assert warm.loss(batch, 0).item() == pytest.approx(draft.loss(batch, 0).item(), rel=1e-5)


def test_a_rollout_sees_no_later_state_no_later_token_and_no_other_conversation():
    draft, batch, other = make_draft()[0], make_batch(), make_batch(seed=1)
    start, row = 8, 15
    other.states[start : row + 1, :-1] = batch.states[start : row + 1, :-1]
    for step in range(3):
        ids = other.input_ids.copy()
        ids[start : row + 2 + step] = batch.input_ids[start : row + 2 + step]
        (rollouts, expected), (_, logits) = logits_of(draft, batch), logits_of(draft, replace(other, input_ids=ids))
        rollout = list(rollouts.host_rows).index(row)
        assert rollouts.valid[rollout].all()
        assert torch.equal(logits[rollout, : step + 1], expected[rollout, : step + 1])
        assert not torch.equal(logits[rollout + 1, step], expected[rollout + 1, step])


@torch.no_grad()
@pytest.mark.parametrize(("widens_attention", "expected"), [(False, [0, 2]), (True, [0, 1])])
def test_a_new_draft_attends_to_the_newest_token_with_some_heads(monkeypatch, widens_attention, expected):
    (other, target), batch, seen = make_draft(), make_batch(["1" * 40]), []
    draft = new_draft(target, DraftSettings(steps=1), [1, 3, 4], other.vocabulary, widens_attention)
    draft.calibrate(batch, warm=False)
    monkeypatch.setattr(eagle3, "attend", lambda query, context, *_: seen.append((query, context[0])) or query)
    draft.unroll(batch, find_rollouts(batch, 1, CPU))
    [(queries, keys)] = seen
    scores = torch.einsum("qhd,khd->hqk", queries, keys.repeat_interleave(draft.heads // draft.kv_heads, 1))
    to_self = (scores.argmax(-1) == torch.arange(40)).float().mean(1)
    assert all(share > 0.8 if head in expected else share < 0.2 for head, share in enumerate(to_self))


def test_prompt_rows_get_no_rollout():
    assert len(find_rollouts(make_batch(["0" * 500 + "1" * 20]), 3, CPU).rows) == 21


def test_the_export_has_what_vllm_and_sglang_read():
    draft = make_draft()[0]
    config, tensors = draft.config, draft.export()
    assert config["eagle_aux_hidden_state_layer_ids"] == [2, 4, 5]
    assert config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [1, 3, 4]
    assert (config["vocab_size"], config["draft_vocab_size"], config["norm_before_residual"]) == (512, 128, False)
    assert tensors["d2t"][:3].tolist() == [1, 4, 7]
    assert tensors["t2d"].nonzero().flatten().tolist() == draft.vocabulary.tolist()


def test_the_vocabulary_is_the_most_frequent_tokens_padded_with_the_lowest_ids():
    counts = np.array([0, 0, 5, 0, 9, 5, 5])
    assert choose_vocabulary(counts, 3).tolist() == [2, 4, 5]
    assert choose_vocabulary(counts, 5).tolist() == [0, 2, 4, 5, 6]
    assert len(choose_vocabulary(counts, None)) == 7
    assert len(choose_vocabulary(np.ones(150_000), None)) == 32_000


def test_float8_products_give_nearly_the_same_loss_and_gradients():
    assert_float8_is_close("cpu")
