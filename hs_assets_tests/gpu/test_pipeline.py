"""From prompts to a released draft in compiled vLLM, for each way in which vLLM runs a target or its draft."""

import json

import pytest
import transformers
import yaml

from benchmarks.workload import save_in_float8
from hs_assets.engines.vllm.installation import vllm_installed
from hs_assets_tests.support import tiny
from hs_assets_tests.support.default_runs import released_draft

pytestmark = pytest.mark.skipif(not vllm_installed(), reason="needs vLLM")

# Wide enough for the GPU's kernels, with weights so small that rounding does not grow from layer to layer.
SIZES = tiny.SIZES | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.02}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 1, "ssm_state_size": 64, "chunk_size": 64}
# vLLM sizes a hybrid's cache by profiling the whole GPU, which the tests beside this one would upset.
SHARED_GPU = {"kv_cache_memory_bytes": 4 << 30, "gpu_memory_utilization": 0.1, "max_num_seqs": 256}


def hybrid():
    sizes = {name: size for name, size in SIZES.items() if name != "num_hidden_layers"}
    return transformers.NemotronHConfig(**sizes, **MAMBA, layers_block_type=["mamba", "attention", "mamba", "mlp"] * 2)


CASES = {  # the target's config, and the recipe's `states`
    "llama through transformers": (lambda: transformers.LlamaConfig(**SIZES), {"engine": "vllm"}),
    "qwen3 natively": (lambda: transformers.Qwen3Config(**SIZES), {"engine": "vllm"}),
    "qwen3 in torch": (lambda: transformers.Qwen3Config(**SIZES), {}),
    "experts": (
        lambda: transformers.Qwen3MoeConfig(**SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128),
        {},
    ),
    "fp8": (lambda: transformers.Qwen3Config(**SIZES), {}),
    "hybrid": (hybrid, {"engine_args": SHARED_GPU}),
    "no stored states": (lambda: transformers.LlamaConfig(**SIZES), {"keep": False}),
    "dflash2": (lambda: transformers.Qwen3Config(**SIZES), {}),
    "dspine": (lambda: transformers.Qwen3Config(**SIZES), {}),
}
DRAFTS = {kind: {"type": kind, "depth": 2} for kind in ("dflash2", "dspine")}  # the other cases train the default
SAMPLED = "qwen3 in torch"  # the case that is timed, at a temperature as Qwen's own generation config has one


def save_target(folder, config):
    """A random model that is as sure of its next token as a trained one, and about as easy to draft for."""
    model = tiny.make_model(config)
    model.get_input_embeddings().weight.data *= 25
    model.get_output_embeddings().weight.data *= 12
    model.bfloat16().save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)


@pytest.mark.parametrize("case", CASES)
def test_one_run_ends_in_a_released_draft_that_is_served_as_predicted(project, case):
    make_config, states = CASES[case]
    save_target(project.folder / "model", make_config())
    if case == "fp8":
        save_in_float8(project.folder / "model", project.folder / "model")
    project.data({"prompt": row["question"]} for row in tiny.sums(0, 1200))
    recipe = {
        "target": {"model": "./model"},
        "datasets": {"sums": {"path": "data.jsonl"}},
        "answers": {"regenerate": True, "max_tokens": 128},  # a random model seldom ends its turn
        "tokens": {"max_length": 256},  # vLLM's cache follows from it, and the tests share one GPU
        "states": states,
        "draft": DRAFTS.get(case, {}),
        "evaluation": {"max_tokens": 128, "concurrency": []},  # no draft speeds up so small a target
    }
    if case == SAMPLED:
        recipe["evaluation"] |= {"temperature": 0.7, "concurrency": [8]}
    (project.folder / "demo.yaml").write_text(yaml.safe_dump(recipe))

    draft = released_draft(project, may_be_slower=case == SAMPLED)
    if case == SAMPLED:
        print(draft["served"], draft["probabilistic"], draft["command"])
        assert draft["probabilistic"]["length"] > 0.9 * draft["served"]["length"]
        assert draft["vllm_starts"] == 2
    assert draft["served"]["length"] > 1.5
    chunks = [json.loads(file.read_text())["facts"] for file in project.store.glob("states/*/*/manifest.json")]
    assert bool(chunks) == states.get("keep", True)
    for facts in chunks:
        print(facts["capture_check"])
        assert facts["engine"] == ("torch" if case in ("qwen3 in torch", *DRAFTS) else "vllm")
        assert {"layer_error", "norm_error", "logprob_error"} <= set(facts["capture_check"])
    assert draft["foreign_lines"] == []
