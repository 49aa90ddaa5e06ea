import json

import pytest
import torch
from transformers import DeepseekV3Config, GptOssConfig, Qwen3Config

from hs_assets.drafts.checkpoint_io import load_draft, new_draft, save_draft
from hs_assets.drafts.eagle3 import Eagle3
from hs_assets.drafts.sizes import decoder_like
from hs_assets.recipe.draft import DraftSettings
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.draft_methods import write
from hs_assets_tests.support.drafts import logits_of, make_batch, make_draft, served_steps


def test_a_saved_draft_loads_back(store):
    (draft, target), batch, artifact = make_draft(), make_batch(), Artifact(store, "draft")
    with Writer(artifact) as writer:
        save_draft(writer, draft, target, torch.float32)
        writer.commit()
    loaded = load_draft(store.url(artifact.folder()), target)
    assert loaded.layers == [1, 3, 4]
    torch.testing.assert_close(logits_of(loaded, batch)[1], logits_of(draft, batch)[1], rtol=1e-4, atol=1e-4)


def test_the_exporter_checks_its_own_tensors(store, monkeypatch):
    draft, target = make_draft()
    tensors = draft.export()
    del tensors["fc.weight"]
    monkeypatch.setattr(draft, "export", lambda: tensors)
    with pytest.raises(UserError, match=r"lacks the tensor fc\.weight"):
        save_draft(Writer(Artifact(store, "draft")), draft, target, torch.float32)


def test_a_draft_in_speculators_format_with_every_norm_and_scaled_rope(tmp_path):
    (ours, target), batch = make_draft(), make_batch()
    options = dict.fromkeys(("norm_before_fc", "fc_norm", "norm_output"), True)
    layer = ours.config | {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}
    theirs = Eagle3(target, layer | options | {"norm_before_residual": True}, ours.vocabulary, ours.settings)
    for parameter in theirs.parameters():
        parameter.data *= 1 + 0.3 * torch.randn_like(parameter)
    config = {key: layer[key] for key in ("draft_vocab_size", "eagle_aux_hidden_state_layer_ids")}
    config |= options | {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
    rollouts, logits = logits_of(load_draft(write(tmp_path, config, theirs.export()), target), batch)
    for row, step, expected in served_steps(theirs, target, batch):
        torch.testing.assert_close(logits[list(rollouts.host_rows).index(row), step], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda config, tensors: tensors.pop("d2t"), "lacks the tensor d2t"),
        (lambda config, tensors: tensors["d2t"].add_(torch.arange(128)), "offsets, not ids"),
        (lambda config, tensors: tensors.pop("norm.weight"), r"lacks the tensor norm\.weight"),
        (lambda config, tensors: config.update(intermediate_size=32), "calls for shape"),
        (lambda config, tensors: config.update(eagle_aux_hidden_state_layer_ids=[2, 4, 30]), "another target"),
        (lambda config, tensors: config.update(architectures=["Eagle3DeepseekV3ForCausalLM"]), "names Eagle3Deep"),
    ],
)
def test_a_broken_draft_is_refused_by_its_fault(tmp_path, harm, message):
    draft, target = make_draft()
    config, tensors = dict(draft.config), draft.export()
    harm(config, tensors)
    with pytest.raises(UserError, match=message):
        load_draft(write(tmp_path, config, tensors), target)


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "dspark"])
def test_a_targets_partial_rope_is_not_inherited(kind):
    target = make_draft()[1]
    target.config.partial_rotary_factor = target.config.rope_parameters["partial_rotary_factor"] = 0.25
    draft = new_draft(target, DraftSettings(type=kind), [1, 3, 4], torch.arange(64))
    assert "partial_rotary_factor" not in json.dumps(draft.config)
    assert draft.rope(torch.arange(2)).shape[-1] == draft.config["head_dim"] // 2


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (Qwen3Config(hidden_size=4096, num_attention_heads=32, num_key_value_heads=8), (32, 8, 128)),
        (Qwen3Config(hidden_size=5120, num_attention_heads=24, num_key_value_heads=8), (16, 8, 128)),
        (GptOssConfig(), (64, 8, 64)),
        (DeepseekV3Config(hidden_size=7168, num_attention_heads=64, num_key_value_heads=64), (64, 8, 128)),
    ],
)
def test_a_drafts_heads_split_over_eight_gpus_and_keep_a_small_cache(config, shape):
    keys = decoder_like(config)
    assert (keys["num_attention_heads"], keys["num_key_value_heads"], keys["head_dim"]) == shape


def test_a_blocks_mask_is_no_row_of_zeros():
    target = make_draft()[1]
    target.embedding[-2:] = 0
    draft = new_draft(target, DraftSettings(type="dflash"), [1, 3, 4], torch.arange(64))
    assert draft.config["dflash_config"]["mask_token_id"] == len(target.embedding) - 3
