"""Drafts in published forms are warm-started, written back in those forms, and served."""

import json
from pathlib import Path

import pytest
import vllm
from safetensors.torch import load_file

from hs_assets.target.weights import read_parts
from hs_assets_tests.support.endpoint import questions
from hs_assets_tests.support.published_drafts import EAGLE3, eagle3_tensors, interleaved, with_mask_file, write_shards

pytestmark = pytest.mark.skipif(vllm.__version__ < "0.34", reason="holds us to the newest release: see test_newest.py")

# All the ways in which an EAGLE3 draft may differ from ours, except the last state alone, which excludes some of them.
UNUSUAL = EAGLE3 | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "target_layer_ids": [0, 3, 4]}
UNUSUAL |= {"layer_types": ["sliding_attention"], "sliding_window": 6, "use_sliding_window": True}
UNUSUAL |= {"hidden_size": 48, "target_hidden_size": 64, "eagle_config": {"norm_before_fc": True}}
EAGLE3_KINDS = {
    "unusual": (UNUSUAL, {"hidden": 48, "input_norm": True, "qk_norms": True}),
    "last-state": (EAGLE3 | {"eagle_config": {"use_aux_hidden_state": False}}, {"fc": False}),
}


def trained(project, **draft):
    """Return the config and the tensors of a draft that has learnt a few answers by heart."""
    project.data(questions(0, 6))
    shared = {
        "answers": {"regenerate": True, "temperature": 0, "max_tokens": 20, "engine": "torch"},
        "tokens": {"max_length": 128},
        "states": {"engine": "torch", "layers": [0, 3, 4]},
        "draft": draft | {"epochs": 24, "batch_tokens": 128, "learning_rate": 0.01, "temperature": 0},
    }
    project.recipe(**shared, evaluation={"serve": False})
    project.recipe("seen", **shared, evaluation={"prompts": "data.jsonl", "max_tokens": 20, "concurrency": []})
    project.run()
    folder = Path(project.status()["drafts"][0]["path"])
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def assert_served_as_predicted(cli, folder):
    status, output, error = cli("evaluate", "seen.yaml", "--draft", folder, "--json")
    assert status == 0, output + error
    found = json.loads(output)
    print(found["served"])
    assert found["served"] == found["predicted"]
    assert 0.02 < found["served"]["per_position"][-1] < 1


@pytest.mark.parametrize("kind", EAGLE3_KINDS)
def test_eagle3(project, cli, tmp_path_factory, kind):
    config, shapes = EAGLE3_KINDS[kind]
    start = write_shards(tmp_path_factory.mktemp("start"), config, eagle3_tensors(**shapes), pickled=True)
    _, tensors = trained(project, start=start)
    assert_served_as_predicted(cli, write_shards(tmp_path_factory.mktemp("theirs"), config, tensors))


def test_dflash_with_interleaved_rope_and_a_mask_file(project, cli, tmp_path_factory):
    config, tensors = trained(project, type="dflash", depth=1, steps=3, anchor_share=1)
    folder = tmp_path_factory.mktemp("theirs")
    config = with_mask_file(folder, config, read_parts(project.pipeline().target).embedding)
    tensors = interleaved(tensors, config["head_dim"])
    assert_served_as_predicted(cli, write_shards(folder, config | {"is_neox_style": False}, tensors, pickled=True))


def test_our_own_eagle3_draft_with_query_and_key_norms_is_served_as_predicted(project, cli):
    config, tensors = trained(project, norms=["fc_norm", "norm_output", "qk_norm"])
    assert config["architectures"] == ["Eagle3Qwen3ForCausalLM"] and "layers.0.self_attn.k_norm.weight" in tensors
    assert_served_as_predicted(cli, project.status()["drafts"][0]["path"])


def test_our_own_eagle3_draft_with_a_sliding_window_is_served_as_predicted(project, cli):
    config, _ = trained(project, sliding_window=32)
    assert project.status()["stages"]["tokens"]["tokens"] > 6 * 40  # so that the window hides something
    assert config["num_key_value_heads"] > read_parts(project.pipeline().target).config.num_key_value_heads
    assert_served_as_predicted(cli, project.status()["drafts"][0]["path"])
