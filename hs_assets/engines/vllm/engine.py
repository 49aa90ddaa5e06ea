"""The entry points of the vllm engine. `engines/base.py` describes them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from hs_assets.engines.base import EngineSetup, Task
from hs_assets.engines.capture import CaptureEngine
from hs_assets.engines.capture_check import CaptureCheck
from hs_assets.engines.generation import GenerationEngine, GenerationOptions
from hs_assets.engines.replicas import ReplicatedEngine
from hs_assets.engines.vllm.capture import VllmCaptureEngine
from hs_assets.engines.vllm.float8 import start_in_float8
from hs_assets.engines.vllm.generate import VllmGenerationEngine
from hs_assets.engines.vllm.runtime import start_vllm
from hs_assets.engines.vllm.support import ask_vllm
from hs_assets.engines.vllm.throughput import Throughput, choose_throughput
from hs_assets.store.specs import StateSpec
from hs_assets.utils.progress import Progress

ADVICE = "Review states.engine_args, or set states.engine: torch."


def why_unsupported(setup: EngineSetup, task: Task) -> str | None:
    support = ask_vllm(setup.target, setup.dtype, setup.engine_args, setup.key)
    return support.cannot_give_states if task is Task.CAPTURE else support.cannot_run


def load_capture(setup: EngineSetup, spec: StateSpec, beside_trainer: bool) -> CaptureEngine:
    check = CaptureCheck(setup.target, spec, ADVICE, isolated=True)
    return VllmCaptureEngine(setup.target, spec, setup.engine_args, setup.max_length, check, beside_trainer)


def load_generation(setup: EngineSetup, options: GenerationOptions, progress: Progress) -> GenerationEngine:
    throughput = choose_throughput(setup, options)
    load_replica = partial(_load_replica, setup, throughput)
    if throughput.replicas > 1:
        progress.say(f"Answering with {throughput.replicas} replicas of the target")
        return ReplicatedEngine(load_replica, throughput.replicas)
    if throughput.float8 and (llm := start_in_float8(setup, partial(_start, setup, throughput), progress)):
        return VllmGenerationEngine(llm, throughput.concurrency)
    return load_replica()


def _load_replica(setup: EngineSetup, throughput: Throughput) -> GenerationEngine:
    return VllmGenerationEngine(_start(setup, throughput, {}), throughput.concurrency)


def _start(setup: EngineSetup, throughput: Throughput, precision: Mapping[str, Any]) -> Any:
    arguments = {**throughput.arguments, **precision, **setup.engine_args}
    return start_vllm(setup.target, setup.dtype, setup.max_length, arguments, setup.key, throughput.workload)
