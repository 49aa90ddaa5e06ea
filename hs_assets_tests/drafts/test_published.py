"""Published drafts are read as vLLM reads them, or refused by the name of what is not implemented."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from hs_assets.drafts.checkpoint_io import from_export, load_draft
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.draft_methods import write
from hs_assets_tests.support.drafts import block_logits_of, logits_of, make_batch, make_draft, served_steps
from hs_assets_tests.support.published_drafts import (
    EAGLE3,
    EAGLE3_LAYER,
    eagle3_tensors,
    interleaved,
    with_mask_file,
    write_shards,
)


@pytest.fixture
def target():
    parts = make_draft()[1]
    parts.config.num_hidden_layers = 12
    return parts


def speculators(**layer):
    return {
        "speculators_model_type": "eagle3",
        "draft_vocab_size": 256,
        "transformer_layer_config": EAGLE3_LAYER | layer,
    }


def window(size):
    return {"layer_types": ["sliding_attention"], "sliding_window": size}


def exported_again(draft, target):
    return from_export(draft.config, draft.export() | draft.extra_tensors, target, "ours", None)


RESIDUAL = {"norm_before_residual": True}
EAGLE3_KINDS = {  # the config, its tensors, and what a server must compute
    "window": (speculators(**window(5)), {}, RESIDUAL | {"sliding_window": 5}),
    "window within a rollout": (speculators(**window(1)), {}, RESIDUAL | {"sliding_window": 1}),
    "qwen3": (speculators(model_type="qwen3", **window(2)), {"qk_norms": True}, RESIDUAL | {"sliding_window": 2}),
    "a window that is not in use": (EAGLE3 | window(2) | {"model_type": "qwen3"}, {}, {}),
    "mrope": (EAGLE3 | {"rope_scaling": {"type": "mrope", "mrope_section": [6, 5, 5]}}, {}, {}),
    "plain architecture": (EAGLE3 | {"architectures": ["LlamaForCausalLM"]}, {}, {}),
    "narrow": (EAGLE3 | {"hidden_size": 48, "target_hidden_size": 64}, {"hidden": 48}, {"hidden_size": 48}),
    "last state only": (EAGLE3 | {"eagle_config": {"use_aux_hidden_state": False}}, {"fc": False}, {}),
    "nested norm": (
        EAGLE3 | {"eagle_config": {"norm_before_fc": True}},
        {"input_norm": True},
        {"norm_before_fc": True},
    ),
}


@pytest.mark.parametrize("kind", EAGLE3_KINDS)
def test_an_eagle3_draft_and_its_warm_start_compute_what_a_server_does(tmp_path, target, kind):
    config, shapes, served_keys = EAGLE3_KINDS[kind]
    tensors, batch = eagle3_tensors(**shapes), make_batch(["000011111111", "0111"])
    loaded = load_draft(write(tmp_path, config, tensors), target)
    assert (loaded.layers, loaded.vllm_problem) == ([1, 5, 8] if "fc.weight" in tensors else [], None)
    served_config = EAGLE3 | {"norm_before_residual": False} | served_keys
    theirs = SimpleNamespace(config=served_config, export=lambda: tensors, steps=3, layers=loaded.layers)
    embedding = tensors.get("embed_tokens.weight", target.embedding)
    served = list(served_steps(theirs, replace(target, embedding=embedding), batch))
    loaded.calibrate(batch, warm=True)
    assert loaded.loss(batch, 0).isfinite()
    for draft in (loaded, exported_again(loaded, target)):
        rollouts, logits = logits_of(draft, batch)
        for row, step, expected in served:
            torch.testing.assert_close(
                logits[list(rollouts.host_rows).index(row), step], expected, rtol=1e-4, atol=1e-4
            )


@pytest.mark.parametrize(
    ("keys", "layers", "fix"),
    [
        ({"target_layer_ids": [0, 3, 10]}, [0, 3, 10], None),
        ({"eagle_config": {"layer_ids": [1, 4, 11]}}, [0, 3, 10], None),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 5, 8]}}, [1, 5, 8], None),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 10]}}, [0, 3, 10], '_layer_ids": [1, 4, 11].'),
    ],
)
def test_every_list_of_layers_is_read_and_one_that_vllm_ignores_is_reported(target, keys, layers, fix):
    draft = from_export(EAGLE3 | keys, eagle3_tensors(), target, "theirs", None)
    assert draft.layers == layers
    assert draft.vllm_problem.endswith(fix) if fix else not draft.vllm_problem
    again = exported_again(draft, target)
    assert (again.layers, again.vllm_problem) == (layers, None)


def assert_same_blocks(loaded, ours, target):
    batch = make_batch()
    for draft in (loaded, exported_again(loaded, target)):
        draft.steps = ours.steps
        torch.testing.assert_close(block_logits_of(draft, batch)[1], block_logits_of(ours, batch)[1], rtol=0, atol=1e-3)


def test_interleaved_rope(tmp_path):
    ours, target = make_draft(type="dflash", depth=2)
    ours.stack[0].k_norm.uniform_(0.5, 2)
    tensors = interleaved(ours.export(), ours.config["head_dim"])
    assert_same_blocks(
        load_draft(write(tmp_path, ours.config | {"is_neox_style": False}, tensors), target), ours, target
    )


def test_a_mask_embedding_in_its_own_file(tmp_path):
    ours, target = make_draft(type="dflash", depth=1)
    unused = min(set(range(512)) - set(make_batch().input_ids))
    config = with_mask_file(tmp_path, ours.config, target.embedding, unused)
    assert_same_blocks(load_draft(write(tmp_path, config, ours.export()), target), ours, target)
    with pytest.raises(UserError, match="does not hold one embedding for mask_token_id 511"):
        load_draft(write(tmp_path, ours.config, ours.export()), target)


def test_a_nested_markov_head_is_read_and_reported():
    ours, target = make_draft(type="dspark", depth=1)
    config = ours.config | {"architectures": ["DSparkDraftModel"]}
    config["dflash_config"] = config["dflash_config"] | {"markov_rank": config.pop("markov_rank")}
    loaded = from_export(config, ours.export(), target, "theirs", None)
    assert loaded.vllm_problem.endswith('set "markov_rank": 64.')
    assert_same_blocks(loaded, ours, target)


def test_dspark_without_a_markov_head_is_dflash():
    ours, target = make_draft(type="dspark", depth=1)
    tensors = {name: tensor for name, tensor in ours.export().items() if "_head." not in name or "lm_" in name}
    config = ours.config | {"markov_rank": 0, "enable_confidence_head": False}
    ours.markov_head["markov_w2"].weight.data.zero_()
    loaded = from_export(config, tensors, target, "theirs", None)
    assert loaded.method == "dflash" and '["DFlashDraftModel"]' in loaded.vllm_problem
    assert_same_blocks(loaded, ours, target)


@pytest.mark.parametrize("kind", ["dflash2", "dspine"])
def test_speculators_format_of_the_methods_with_candidates(kind):
    ours, target = make_draft(type=kind, depth=1)
    layer = {key: value for key, value in ours.config.items() if key != "dflash_config"}
    config = {"speculators_model_type": kind, "transformer_layer_config": layer, **ours.config["dflash_config"]}
    del config["causal" if kind == "dspine" else "target_layer_ids"]
    loaded = from_export(config | {"aux_hidden_state_layer_ids": [2, 4, 5]}, ours.export(), target, "theirs", None)
    assert loaded.config["dflash_config"] == {"causal": False} | ours.config["dflash_config"]


@pytest.mark.parametrize(
    ("kind", "keys", "named"),
    [
        ("eagle3", {"num_hidden_layers": 2}, "sets num_hidden_layers"),
        ("eagle3", {"logit_scale": 0.25}, "sets logit_scale"),
        ("eagle3", {"quantization_config": {"quant_method": "fp8"}}, "sets quantization_config"),
        ("eagle3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "sets rope_type dynamic"),
        ("eagle3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "sets partial_rotary_factor"),
        ("eagle3", {"num_attention_heads": "many"}, "num_attention_heads"),
        ("eagle3", {"hidden_size": 48, "target_hidden_size": 64}, "lacks the tensor embed_tokens"),
        ("dflash", {"use_aux_hidden_state": False}, "sets use_aux_hidden_state"),
        ("dflash", {"architectures": ["QwenDFlashDraftModel"]}, "names QwenDFlashDraftModel.*DFlashDraftModel for"),
        ("dspark", {"dspark_draft_topk": 16}, "sets dspark_draft_topk"),
        ("dflash2", {"no_rope_layers": [1]}, "sets no_rope_layers"),
        ("dflash2", {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1]}}, "lacks dflash_config.conv_k"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(kind, keys, named):
    ours, target = make_draft(type=kind)
    with pytest.raises(UserError, match=named):
        from_export(ours.config | keys, ours.export(), target, "theirs", None)


@pytest.mark.parametrize("form", ["shards", "pickled shards", "one pickle"])
def test_weights_in_shards_or_a_pickle(tmp_path, target, form):
    tensors = eagle3_tensors()
    folder = write_shards(tmp_path, EAGLE3, tensors, pickled=form != "shards")
    if form == "one pickle":
        (tmp_path / "pytorch_model.bin.index.json").unlink()
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert load_draft(folder, target).export()["fc.weight"].equal(tensors["fc.weight"])


def test_a_pickle_of_other_objects_and_a_shard_in_another_folder_are_refused(tmp_path, target):
    folder = write_shards(tmp_path, EAGLE3, eagle3_tensors(), pickled=True)
    torch.save({"fc.weight": SimpleNamespace()}, tmp_path / "pytorch_model-00001-of-00002.bin")
    with pytest.raises(UserError, match="holds more than tensors"):
        load_draft(folder, target)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"fc.weight": "../other.bin"}}))
    with pytest.raises(UserError, match="not a file of weights in the same folder"):
        load_draft(folder, target)
