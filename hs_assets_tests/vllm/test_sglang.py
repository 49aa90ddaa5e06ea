"""Exported drafts and their serving lines, held to SGLang's own code."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from hs_assets.drafts.eagle3 import UNNAMED_NORMS
from hs_assets.registry import serving_lines
from hs_assets.states.shards import Batch
from hs_assets_tests.support.drafts import block_logits_of, logits_of
from hs_assets_tests.support.exported_drafts import Exported
from hs_assets_tests.support.tiny import VOCABULARY
from hs_assets_tests.vllm import sglang_process

pytestmark = pytest.mark.skipif(not sglang_process.sglang_installed(), reason="needs SGLang: run scripts/test-vllm")

ROW = 40  # the last that the target has read, which is beyond the shortest sliding window


@pytest.fixture(scope="module")
def sglang():
    with sglang_process.start_process() as process:
        yield lambda *arguments: process.submit(sglang_process.call, *arguments).result()


@pytest.fixture
def no_refusals(monkeypatch):
    """A line even for a draft that SGLang would get wrong, to show that it does."""
    monkeypatch.setattr(serving_lines, "sglang_problem", lambda *arguments: None)


@torch.no_grad()
def both_logits(sglang, exported):
    """Return the logits that training gives for one drafted rollout or block, and those that SGLang gives."""
    draft, ids = exported.draft, torch.randint(VOCABULARY, [ROW + 12], generator=torch.Generator().manual_seed(0))
    model = AutoModelForCausalLM.from_pretrained(exported.target.model)
    hidden = model(ids[None], output_hidden_states=True).hidden_states
    states = torch.stack([hidden[layer + 1][0] for layer in draft.layers] + [hidden[-1][0]], 1)
    batch = Batch(np.array([len(ids)]), ids.int().numpy(), np.ones(len(ids), bool), states)
    if draft.method == "eagle3":
        rollouts, logits = logits_of(draft, batch)
        ours = logits[list(rollouts.host_rows).index(ROW)]
    else:
        blocks, logits = block_logits_of(draft, batch)
        ours = logits[list(blocks.anchors).index(ROW + 1)]
    theirs, tokens = sglang("drafted_logits", exported.lines()["sglang_command"], ids, ROW)
    assert draft.vocabulary.tolist() == (list(range(VOCABULARY)) if tokens is None else tokens.tolist())
    return ours, theirs


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"norms": []},
        {"norms": ["norm_output"]},
        {"norms": ["norm_before_fc"]},
        {"vocab_size": VOCABULARY},
        {"sliding_window": 32},
        {"type": "dflash"},
        {"type": "dspark"},
    ],
    ids=str,
)
def test_sglang_computes_what_training_does(sglang, target, tmp_path, keys):
    torch.testing.assert_close(*both_logits(sglang, Exported(target, tmp_path, **keys)), rtol=1e-3, atol=1e-3)


def test_sglang_gets_the_first_releases_default_draft_wrong(sglang, target, tmp_path, no_refusals):
    ours, theirs = both_logits(sglang, Exported(target, tmp_path, norms=list(UNNAMED_NORMS)))
    assert (ours - theirs).norm() > 0.1 * ours.norm()


def test_sglang_gets_a_draft_of_one_layer_wrong(sglang, target, tmp_path, no_refusals):
    ours, theirs = both_logits(sglang, Exported(target, tmp_path, layers=[3]))
    assert (ours - theirs).norm() > 0.1 * ours.norm()


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"layers": [1, 3, 7]}, "Expected hidden_size to be 64"),
        ({"type": "dspark", "vocab_size": 128}, "Attempted to load"),
    ],
    ids=str,
)
def test_sglang_fails_on_the_last_layer_and_on_a_reduced_block_draft(
    sglang, target, tmp_path, no_refusals, keys, error
):
    with pytest.raises((ValueError, AssertionError), match=error):
        both_logits(sglang, Exported(target, tmp_path, **keys))


@pytest.mark.parametrize("layers", [[1, 3, 4], [2, 3, 5], [0, 1, 6]], ids=str)
@pytest.mark.parametrize(
    ("model_type", "module", "name"),
    [
        ("llama", "llama", "LlamaForCausalLM"),
        ("deepseek_v3", "deepseek_v2", "DeepseekV3ForCausalLM"),
        ("kimi_k2", "deepseek_v2", "DeepseekV3ForCausalLM"),
        ("glm4_moe", "glm4_moe", "Glm4MoeForCausalLM"),
        ("glm4_moe_lite", "glm4_moe_lite", "Glm4MoeLiteForCausalLM"),
        ("glm_moe_dsa", "glm4_moe", "GlmMoeDsaForCausalLM"),
    ],
)
def test_each_family_captures_the_drafts_layers(
    sglang, target, tmp_path, no_refusals, layers, model_type, module, name
):
    line = Exported(target, tmp_path, layers=layers, model_type=model_type).lines()["sglang_command"]
    assert sglang("captured_inputs", line, module, name) == [layer + 1 for layer in layers]


@pytest.mark.parametrize("method", ["eagle3", "dflash", "dspark"])
def test_sglang_reads_every_option_of_the_line(sglang, target, tmp_path, method):
    exported = Exported(target, tmp_path, type=method)
    exported.target = replace(exported.target, pin=exported.target.pin.model_copy(update={"commit": "a" * 40}))
    settings = {"dtype": "bfloat16", "trust_remote_code": True, "chat_template": "chat.jinja"}
    lines = exported.lines(
        2,
        target={"model": str(target), "template_options": {"enable_thinking": False}, **settings},
        states={"engine_args": {"tensor_parallel_size": 2, "max_num_seqs": 4}},
    )
    assert sglang("arguments", lines["sglang_command"]) == {
        **settings,
        "model_path": str(target),
        "host": "127.0.0.1",
        "revision": "a" * 40,
        "chat_template": str(tmp_path / "chat.jinja"),
        "default_chat_template_kwargs": {"enable_thinking": False},
        "tp_size": 2,
        **({"mem_fraction_static": 0.51} if method == "eagle3" else {}),
        "speculative_algorithm": method.upper(),
        "speculative_draft_model_path": exported.folder,
        "speculative_num_steps": 2 if method == "eagle3" else 1,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 3,
    }
