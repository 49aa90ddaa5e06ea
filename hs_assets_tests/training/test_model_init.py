from dataclasses import replace

import numpy as np
import pytest
import torch

from hs_assets.drafts.checkpoint_io import load_draft, save_draft
from hs_assets.drafts.vocabulary import extend_vocabulary, reselect_vocabulary
from hs_assets.recipe.draft import DraftSettings
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.training.model_init import init_draft
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.draft_methods import write
from hs_assets_tests.support.drafts import CPU, MASKS, make_batch, make_draft

KINDS = [{"type": "eagle3"}, {"norms": ["norm_before_residual"]}, {"type": "dflash", "depth": 2}, {"type": "dspark"}]
each_kind = pytest.mark.parametrize("keys", KINDS, ids=str)
NEW_TOKENS = np.arange(512) % 16 == 2


def warm(folder, target, settings, update=None, layers=(1, 3, 4)):
    def sample():
        return make_batch(seed=5)

    return init_draft(
        target, settings, list(layers), lambda: NEW_TOKENS * 9.0, sample, CPU, torch.float32, folder, update
    )


def losses(*drafts):
    return [draft.loss(make_batch(), 0).item() for draft in drafts]


@each_kind
def test_a_warm_start_on_new_data_keeps_the_vocabulary_map_and_what_the_draft_computes(tmp_path, keys):
    old, target = make_draft(**keys)
    new = warm(write(tmp_path, old.config, old.export()), target, old.settings)
    assert new.export()["d2t"].equal(old.export()["d2t"])
    assert losses(new) == pytest.approx(losses(old), rel=1e-5)


@each_kind
def test_a_warm_start_takes_the_recipes_sliding_window(tmp_path, keys):
    old, target = make_draft(**keys)
    settings = old.settings.model_copy(update={"sliding_window": 32})
    new = warm(write(tmp_path, old.config, old.export()), target, settings, extend_vocabulary)
    assert (new.config["sliding_window"], set(new.config["layer_types"])) == (32, {"sliding_attention"})
    windowed = write(tmp_path, new.config, new.export())
    assert warm(windowed, target, old.settings).config["sliding_window"] == 32
    assert warm(windowed, target, settings.model_copy(update={"sliding_window": 0})).config["sliding_window"] is None


@each_kind
def test_extending_the_vocabulary_adds_the_new_tokens_and_moves_no_old_row(tmp_path, keys):
    old, target = make_draft(**keys)
    new = warm(write(tmp_path, old.config, old.export()), target, old.settings, extend_vocabulary)
    assert set(new.vocabulary.tolist()) == {*old.vocabulary.tolist(), *np.flatnonzero(NEW_TOKENS)}
    kept, head = torch.isin(new.vocabulary, old.vocabulary), new.export()["lm_head.weight"]
    assert head[kept].equal(old.export()["lm_head.weight"])
    assert head[~kept].equal(target.head.weight[NEW_TOKENS])


@each_kind
def test_new_tokens_take_the_place_of_unused_ones_and_every_kept_token_keeps_its_rows(tmp_path, keys):
    old, target = make_draft(**keys)
    new = warm(write(tmp_path, old.config, old.export()), target, old.settings, reselect_vocabulary)
    assert new.config == old.config
    kept = old.vocabulary[: -NEW_TOKENS.sum()]  # the highest ids give way
    assert set(new.vocabulary.tolist()) == {*kept.tolist(), *np.flatnonzero(NEW_TOKENS)}
    is_kept = torch.isin(new.vocabulary, kept)
    for name in old.vocabulary_row_tensors:
        assert new.export()[name][is_kept].equal(old.export()[name][: len(kept)])
    assert new.export()["lm_head.weight"][~is_kept].equal(target.head.weight[NEW_TOKENS])


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_a_block_draft_in_speculators_format_is_saved_in_ours_with_its_own_embedding(tmp_path, store, kind):
    old, target = make_draft(type=kind)
    outer = ("draft_vocab_size", "block_size", "markov_rank", "enable_confidence_head", "confidence_head_with_markov")
    others = ("architectures", "dflash_config", "target_layer_ids", "mask_token_id", "sample_from_anchor")
    config = {key: old.config[key] for key in outer if key in old.config} | {
        "speculators_model_type": kind,
        "transformer_layer_config": {key: value for key, value in old.config.items() if key not in outer + others},
        "aux_hidden_state_layer_ids": [2, 4, 5],
        "mask_token_id": 511,
        "sample_from_anchor": kind == "dspark",
    }
    folder = write(tmp_path, config, old.export() | {"embed_tokens.weight": target.embedding})
    other = replace(target, embedding=target.embedding.flip(0))
    with Writer(artifact := Artifact(store, "draft")) as writer:
        save_draft(writer, warm(folder, other, old.settings), other, torch.float32)
        writer.commit()
    saved = load_draft(store.url(artifact.folder()), other, old.settings)
    assert saved.config["architectures"] == old.config["architectures"] and "speculators_model_type" not in saved.config
    assert losses(saved) == pytest.approx(losses(old), rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "layers", "fix"),
    [
        ({}, (1, 3, 4), "Set draft.type: dflash"),
        ({"type": "dflash", "steps": 3}, (1, 2, 4), r"Set states.layers: \[1, 3, 4\]"),
        ({"type": "dflash"}, (1, 3, 4), "Set draft.steps: 3"),
    ],
)
def test_a_start_that_does_not_fit_the_recipe_names_the_fix(tmp_path, keys, layers, fix):
    old, target = make_draft(type="dflash")
    with pytest.raises(UserError, match=fix):
        warm(write(tmp_path, old.config, old.export()), target, DraftSettings(**keys), layers=layers)


@each_kind
def test_a_batchs_loss_is_the_sum_of_its_samples(keys):
    draft, batch = make_draft(**keys)[0], make_batch()
    ends, total = np.cumsum(batch.lengths), 0
    for mask, rows in zip(MASKS, map(slice, ends - batch.lengths, ends), strict=True):
        alone = replace(make_batch([mask]), input_ids=batch.input_ids[rows], states=batch.states[rows])
        total += draft.loss(alone, 7).item()
    assert total == pytest.approx(draft.loss(batch, 7).item(), rel=1e-5)
