"""The entry points of the vllm engine. `engines/base.py` describes them."""

from collections.abc import Mapping
from typing import Any

from hs_assets.engines.base import EngineSetup, Task
from hs_assets.engines.capture import CaptureEngine
from hs_assets.engines.capture_check import CaptureCheck
from hs_assets.engines.generation import GenerationEngine
from hs_assets.engines.vllm.capture import VllmCaptureEngine
from hs_assets.engines.vllm.generate import DEFAULT_CONCURRENCY, VllmGenerationEngine, throughput_arguments
from hs_assets.engines.vllm.memory import Workload
from hs_assets.engines.vllm.runtime import start_vllm
from hs_assets.engines.vllm.support import ask_vllm
from hs_assets.store.specs import StateSpec

ADVICE = "Review states.engine_args, or set states.engine: torch."
SERVING_SEQUENCES = 256  # more would need more CUDA graphs, and so a longer start


def why_unsupported(setup: EngineSetup, task: Task) -> str | None:
    support = ask_vllm(setup.target, setup.dtype, setup.engine_args, setup.key)
    return support.cannot_give_states if task is Task.CAPTURE else support.cannot_run


def load_capture(setup: EngineSetup, spec: StateSpec, beside_trainer: bool) -> CaptureEngine:
    check = CaptureCheck(setup.target, spec, ADVICE, isolated=True)
    return VllmCaptureEngine(setup.target, spec, setup.engine_args, setup.max_length, check, beside_trainer)


def load_generation(setup: EngineSetup, concurrency: int | None) -> GenerationEngine:
    workload = Workload(tokens=(concurrency or DEFAULT_CONCURRENCY) * setup.max_length)
    arguments = {**throughput_arguments(setup.engine_args), **setup.engine_args}
    llm = start_vllm(setup.target, setup.dtype, setup.max_length, arguments, setup.key, workload)
    return VllmGenerationEngine(llm, concurrency)


def load_serving(setup: EngineSetup, speculation: Mapping[str, Any] | None, concurrency: int) -> GenerationEngine:
    arguments = {**setup.engine_args, "enable_prefix_caching": False}  # timings repeat their prompts
    sequences = max(SERVING_SEQUENCES, concurrency)
    if "max_num_batched_tokens" not in arguments:  # vLLM wants that to be at least `max_num_seqs`
        arguments.setdefault("max_num_seqs", sequences)
    llm = start_vllm(
        setup.target,
        setup.dtype,
        setup.max_length,
        arguments,
        setup.key,
        Workload(tokens=sequences * setup.max_length),
        speculative_config=speculation,
        per_request_spec_decode_metrics="detailed" if speculation else "none",
    )
    return VllmGenerationEngine(llm)
