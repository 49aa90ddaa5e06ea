"""A draft that SGLang would get wrong has a reason in place of a line. The vLLM suite holds the rest to SGLang."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hs_assets.drafts.checkpoint_io import load_draft
from hs_assets.drafts.sglang import sglang_problem
from hs_assets.target.weights import read_parts
from hs_assets_tests.support.exported_drafts import Exported


def edit_config(folder, **keys):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def problem_of(exported, **sections):
    lines = exported.lines(**sections)
    assert lines["command"] and bool(lines["sglang_command"]) != bool(lines["sglang_problem"])
    return lines["sglang_problem"] or ""


@pytest.mark.parametrize("keys", [{}, {"layers": [0, 2]}, {"type": "dflash"}, {"type": "dspark"}], ids=str)
def test_a_new_draft_has_a_line_which_may_name_a_copy(target, tmp_path, keys):
    lines = Exported(target, tmp_path, **keys).lines(served_from="team/draft")
    assert "--speculative-draft-model-path team/draft " in lines["sglang_command"]
    assert '"model": "team/draft"' in lines["command"] and lines["sglang_problem"] is None


def test_the_line_leaves_room_for_the_cache_of_a_narrow_targets_draft(target, tmp_path):
    exported = Exported(target, tmp_path)
    assert " --mem-fraction-static 0.51 " in exported.lines()["sglang_command"]  # 0.8 * (8 + 1) / (8 + 6)
    exported.target = replace(exported.target, pin=exported.target.pin.model_copy(update={"hidden_size": 4096}))
    assert "--mem-fraction-static" not in exported.lines()["sglang_command"]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"norms": ["norm_before_residual", "norm_output"]}, "Set draft.norms: [fc_norm, norm_output]"),
        ({"norms": ["qk_norm"]}, "Set draft.norms: [fc_norm, norm_output]"),
        ({"layers": [3]}, "Name two or more"),
        ({"layers": [1, 7]}, "Take 7 out"),
        ({"type": "dflash", "layers": [1, 7]}, "Take 7 out"),
        ({"type": "dflash", "vocab_size": 128}, "Leave draft.vocab_size out"),
    ],
    ids=str,
)
def test_settings_that_sglang_cannot_serve_are_named(target, tmp_path, keys, reason):
    assert reason in problem_of(Exported(target, tmp_path, **keys))


@pytest.mark.parametrize(
    ("method", "changes", "reason"),
    [
        ("eagle3", {"eagle_config": None}, "eagle_aux_hidden_state_layer_ids to [1, 2, 4]"),
        ("eagle3", {"transformer_layer_config": {}}, "another tool's format"),
        ("dflash", {"dflash_config": {"sample_from_anchor": True}}, "anchor's own slot"),
        ("dspark", {"layer_types": ["sliding_attention"] * 5}, "sliding attention"),
    ],
)
def test_other_peoples_configs_are_checked(target, tmp_path, method, changes, reason):
    exported = Exported(target, tmp_path, layers=[1, 2, 4], type=method)
    edit_config(exported.folder, **changes)
    assert reason in problem_of(exported)


def test_an_embedding_of_the_drafts_own_is_named(target, tmp_path):
    exported = Exported(target, tmp_path)
    weights = f"{exported.folder}/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors | {"embed_tokens.weight": torch.ones(512, 64)}, weights)
    assert "embedding of its own" in problem_of(exported)


def test_a_deepseek_draft_that_lists_plain_ids_is_refused_until_it_is_exported_again(target, tmp_path):
    copy = shutil.copytree(target, tmp_path / "target")
    exported = Exported(copy, tmp_path, layers=[2, 3, 5])
    parts = read_parts(exported.target)
    parts.config.model_type = "kimi_k2"
    edit_config(copy, text_config={"model_type": "kimi_k2"})
    assert "eagle_aux_hidden_state_layer_ids to [6, 4, 3]" in problem_of(exported)
    refreshed = load_draft(exported.folder, parts)
    edit_config(exported.folder, **refreshed.config)
    assert refreshed.layers == [2, 3, 5] and problem_of(exported) == ""


def test_mtp_heads_a_template_of_another_name_and_a_lost_folder_have_no_line(target, tmp_path):
    exported = Exported(target, tmp_path)
    assert "draft.type: eagle3" in sglang_problem("mtp", exported.folder, exported.target)
    assert ".jinja" in problem_of(exported, target={"model": str(target), "chat_template": "chat.txt"})
    Path(exported.folder, "model.safetensors").write_bytes(b"\xff" * 20)
    assert "could not be read" in problem_of(exported)
    shutil.rmtree(exported.folder)
    assert "could not be read" in problem_of(exported)


def test_a_target_that_only_sglang_can_serve_has_only_its_line(target, tmp_path):
    copy = shutil.copytree(target, tmp_path / "target")
    exported = Exported(copy, tmp_path)
    edit_config(copy, architectures=["Glm4MoeForCausalLM"])
    lines = exported.lines(evaluation={"serve": False})
    assert lines["command"] is None and "hidden states of a Glm4MoeForCausalLM" in lines["vllm_problem"]
    assert lines["sglang_command"].startswith("sglang serve ")
