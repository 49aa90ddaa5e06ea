"""Other targets and other ways to run them. Each test starts vLLM once."""

import gc
import json
import weakref

import numpy as np
import pytest
import torch
import transformers
from vllm import EngineArgs
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.platforms import current_platform

from hs_assets.engines.capture import CaptureRequest
from hs_assets.engines.capture_check import Probe, excerpt
from hs_assets.engines.table import load_capture_engine
from hs_assets.engines.torch.capture import TorchForward
from hs_assets.engines.vllm.capture import SPLITTING
from hs_assets.recipe.states import StateSettings
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.targets import pinned, relative_error, spec_of
from hs_assets_tests.support.tiny import QUICKSTART, SIZES, save_target
from hs_assets_tests.support.torch_engine import samples

SMALL = SIZES | {"num_hidden_layers": 4}


def compare(model, layers, batches, dtype="float32", **arguments):
    """The engine, its worst error against the torch engine, and the capture check's metrics."""
    target = pinned(model)
    engine = load_capture_engine(target, spec_of(target, layers, dtype), StateSettings(engine_args=arguments), 512)
    assert engine.name == "vllm"
    reference, errors = TorchForward.load(target, spec_of(target, layers)), []
    for batch in batches:
        (result,) = engine.stream([CaptureRequest(batch, probed=[0])], 0)
        errors.append(relative_error(result.states, reference(batch)))
    metrics = engine.check([Probe("", batch[0], excerpt(result.states[: len(batch[0])]), None, result.logprobs[0])])
    print(f"worst relative error {max(errors):.2g}; capture check {metrics}")
    return engine, max(errors), metrics


def test_smollm2_with_chunked_prefill_and_prefix_caching():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = np.array(transformers.AutoTokenizer.from_pretrained(model).encode(QUICKSTART.read_text()[:3000]))
    batches = [[text[:300], text[7:40]], [np.concatenate([text[:290], text[400:420]])]]
    arguments = {"max_num_batched_tokens": 96, "max_num_seqs": 8, "enable_prefix_caching": True}
    engine, error, metrics = compare(model, [1, 14, 26], batches, **arguments, disable_log_stats=False)
    hits = [metric.value for metric in engine._llm.get_metrics() if metric.name == "vllm:prefix_cache_hits"]
    assert sum(hits) >= 128
    assert error < 1e-4
    assert metrics["logprob_error"] < 1e-3


def hybrid(folder, config, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # our kernels are built for AVX2
    batches = [samples(300, 17, 150), samples(40)]
    # Caching a recurrent state takes a kernel that needs a real Triton.
    engine, error, metrics = compare(save_target(folder, config), [0, 2], batches, dtype, enable_prefix_caching=False)
    groups = engine._llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
    assert len({getattr(group, "kv_cache_spec", group).block_size for group in groups}) > 1
    assert {"layer_error", "norm_error", "logprob_error"} <= set(metrics)
    return error


def test_a_mamba_target(tmp_path, monkeypatch):
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 32, "chunk_size": 64}
    mamba["time_step_min"] = 1e-9  # transformers holds the time step above this, and vLLM does not
    sizes = {name: size for name, size in SIZES.items() if name != "num_hidden_layers"}
    config = transformers.NemotronHConfig(**sizes, **mamba, layers_block_type=["mamba", "attention", "mamba", "mlp"])
    assert hybrid(tmp_path, config, "float32", monkeypatch) < 1e-4


def test_a_linear_attention_target_whose_norm_adds_one_to_its_weight(tmp_path, monkeypatch):
    linear = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 2}
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [0, 1, 2]}
    sizes = SMALL | {"initializer_range": 0.03}  # its kernels are bfloat16, whose rounding wider weights blow up
    config = transformers.Qwen3NextConfig(**sizes, **linear, **experts, linear_num_value_heads=2)
    assert hybrid(tmp_path, config, "bfloat16", monkeypatch) < 0.05


def test_asynchronous_scheduling_as_on_a_gpu(target, monkeypatch):
    platform, configure = type(current_platform), current_platform.check_and_update_config

    def keep_it_on(config):
        configure(config)
        config.scheduler_config.async_scheduling = True

    monkeypatch.setattr(platform, "check_and_update_config", staticmethod(keep_it_on))
    batches = [samples(300, 17, 150, 1, 96), samples(300, 40)]
    engine, error, _ = compare(target, [1, 3], batches, max_num_batched_tokens=96, max_num_seqs=4)
    assert engine._llm.llm_engine.engine_core.engine_core.batch_queue_size > 1
    assert error < 1e-4


def test_a_target_with_sliding_and_full_attention(tmp_path):
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 16}
    folder = save_target(tmp_path, transformers.MinistralConfig(**SMALL, **kinds))
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["MistralForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    assert compare(folder, [0, 2], [samples(400, 17)], max_num_batched_tokens=128)[1] < 1e-4


def test_tensor_parallel_workers_in_other_processes(target):
    engine, error, _ = compare(target, [1, 3], [samples(200, 17), samples(40)], tensor_parallel_size=2)
    workers = [worker.proc for worker in engine._llm.llm_engine.engine_core.engine_core.model_executor.workers]
    engine.close()
    assert error < 1e-4
    assert [worker.is_alive() for worker in workers] == [False, False]


@pytest.mark.parametrize("name", SPLITTING)
def test_parallelism_that_splits_a_requests_states_is_refused_before_the_target_loads(target, name):
    assert hasattr(EngineArgs, name)
    with pytest.raises(UserError, match=f"cannot give states with '{name}'"):
        compare(target, [1], [], **{name: 2})


def test_dropping_the_engine_frees_the_model_and_the_cache(target):
    engine, _, metrics = compare(target, [1, 3], [samples(100)], "bfloat16")
    (held,) = engine._llm.apply_model(lambda model: [weakref.ref(weight) for weight in model.parameters()])
    held.append(weakref.ref(get_kv_transfer_group()._cache))
    assert metrics["logprob_error"] < metrics["logprob_bound"] / 3
    del engine
    gc.collect()
    assert not any(tensor() is not None for tensor in held)
    assert not torch.distributed.is_initialized()
