"""The defaults that depend on the target's width and on the length of the run."""

import json

import pytest
from transformers import LlamaConfig, NemotronHConfig, Qwen2Config, Qwen3Config

from hs_assets.drafts.sizes import wider_attention
from hs_assets.recipe.draft import DraftSettings
from hs_assets.registry.versions import DraftSpec
from hs_assets.stages.worker import Worker
from hs_assets.training.defaults import weight_decay, with_anchor_share
from hs_assets_tests.support.tiny import SIZES, sums

SMOLLM2 = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
WINDOWS = {"use_sliding_window": True, "sliding_window": 128, "max_window_layers": 2}


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (LlamaConfig(**SMOLLM2), (9, 128)),
        (LlamaConfig(hidden_size=960, num_attention_heads=15, num_key_value_heads=5), (15, 128)),
        (Qwen2Config(hidden_size=896, num_attention_heads=14, num_key_value_heads=2), (2, 128)),
        (Qwen3Config(hidden_size=1024, num_attention_heads=16, num_key_value_heads=8), ()),
        (Qwen2Config(**SMOLLM2, **WINDOWS), ()),
        (NemotronHConfig(**SMOLLM2), ()),
    ],
)
def test_only_a_narrow_target_with_full_attention_gets_wider_attention(config, sizes):
    assert tuple(wider_attention(config).values()) == sizes


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_version_that_0_1_planned_keeps_the_sizes_of_its_checkpoints(project, method):
    def head_dim(inputs):
        Worker().draft(pipeline, inputs)
        return json.loads(inputs.draft(pipeline.store).read("config.json"))["head_dim"]

    project.data(sums(0, 8))
    project.recipe(draft={"type": method, "epochs": 1}, states={"layers": [1, 3]})
    pipeline = project.capture()
    inputs = pipeline.inputs()
    targets = SIZES["hidden_size"] // SIZES["num_attention_heads"]
    assert head_dim(inputs) == 2 * targets
    pipeline.store.delete(inputs.draft(pipeline.store).path)
    assert head_dim(DraftSpec(**inputs.model_dump(exclude={"is_from_0_1"}))) == targets


@pytest.mark.parametrize(
    ("rate", "steps", "is_warm_start", "expected"),
    [(0.007, 1000, False, 0.4), (0.008, 2000, False, 0.25), (0.001, 50_000, False, 0.1), (0.007, 1000, True, 0.1)],
)
def test_a_short_run_from_scratch_gets_more_weight_decay(rate, steps, is_warm_start, expected):
    assert weight_decay(rate, steps, is_warm_start) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "tokens", "share"),
    [
        ({"type": "dflash2"}, 0, 1),
        ({"type": "dflash2"}, 16e6, 0.75),
        ({"type": "dspark"}, 1e9, 0.25),
        ({"type": "dflash", "anchor_share": 0.1}, 1e6, 0.1),
        ({}, 1e6, None),
    ],
)
def test_a_small_corpus_gives_a_block_draft_more_anchors(keys, tokens, share):
    assert with_anchor_share(DraftSettings(**keys), tokens).anchor_share == share
