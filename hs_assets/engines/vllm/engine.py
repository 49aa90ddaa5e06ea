"""The entry points of the vllm engine. `engines/base.py` describes them."""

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
