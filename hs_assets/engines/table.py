"""The table of engines, and which of them `auto` means."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from hs_assets.engines.capture import CaptureEngine, SynchronousEngine
from hs_assets.engines.capture_check import CaptureCheck
from hs_assets.engines.generation import GenerationEngine
from hs_assets.engines.openai import OpenAIEngine
from hs_assets.engines.torch.capture import TorchForward
from hs_assets.engines.vllm.capture import KEY, VllmCaptureEngine
from hs_assets.engines.vllm.generate import DEFAULT_CONCURRENCY, VllmGenerationEngine
from hs_assets.engines.vllm.memory import Workload
from hs_assets.engines.vllm.runtime import running_vllm
from hs_assets.engines.vllm.support import ask_vllm
from hs_assets.recipe import Recipe
from hs_assets.recipe.states import StateSettings
from hs_assets.store.specs import StateSpec
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress


def _torch(
    target: Target, spec: StateSpec, settings: StateSettings, max_length: int, beside_trainer: bool
) -> CaptureEngine:
    forward = TorchForward.load(target, spec)
    return SynchronousEngine(forward, CaptureCheck(target, spec, "Try states.engine: vllm, or target.dtype: float32."))


def _vllm(
    target: Target, spec: StateSpec, settings: StateSettings, max_length: int, beside_trainer: bool
) -> CaptureEngine:
    check = CaptureCheck(target, spec, "Review states.engine_args, or set states.engine: torch.", isolated=True)
    return VllmCaptureEngine(target, spec, settings.engine_args, max_length, check, beside_trainer)


ENGINES = {"torch": _torch, "vllm": _vllm}


def load_capture_engine(
    target: Target,
    spec: StateSpec,
    settings: StateSettings,
    max_length: int,
    progress: Progress | None = None,
    beside_trainer: bool = False,
) -> CaptureEngine:
    """Return the engine that the settings ask for, and say which it is. `beside_trainer` leaves room on its GPU."""
    progress = progress or Progress()
    name, reason = choose_engine(target, spec.dtype, settings)
    because = f", because {reason}" if reason else ""
    progress.say(f"Loading the target in the {name} engine to capture states{because}")
    engine = ENGINES[name](target, spec, settings, max_length, beside_trainer)
    progress.loaded()
    return engine


def choose_engine(target: Target, dtype: str, settings: StateSettings) -> tuple[str, str | None]:
    """Return the engine's name and, where `auto` passes over vLLM, the reason."""
    if settings.engine == "torch":
        return "torch", None
    reason = ask_vllm(target, dtype, settings.engine_args, KEY).cannot_give_states
    if not reason:
        return "vllm", None
    if settings.model_changes:  # transformers would ignore them
        raise UserError(f"{KEY}.{min(settings.model_changes)} needs the vllm engine, but {reason}.")
    if settings.engine == "vllm":
        raise UserError(f"states.engine is vllm, but {reason}. Set states.engine: auto.")
    return "torch", reason


@contextmanager
def open_generation_engine(
    recipe: Recipe, target: Target, context: int, progress: Progress | None = None
) -> Iterator[GenerationEngine]:
    """Yield the back end that the recipe asks for, and say which it is."""
    settings, dtype = recipe.answers, recipe.target.dtype
    progress = progress or Progress()
    if settings.url:
        with closing(OpenAIEngine(settings, recipe.target)) as server:
            server.connect()
            yield server
        return
    arguments, key = recipe.engine_args("answers")
    free_to_choose = settings.engine == "auto" and not recipe.answer_model_changes  # transformers would ignore those
    reason = ask_vllm(target, dtype, arguments, key).cannot_run if free_to_choose else None
    if settings.engine == "torch" or reason:
        from hs_assets.engines.torch.generate import TorchGenerationEngine

        because = f", because {reason}" if reason else ""
        progress.say(f"Loading the target in the torch engine to write answers{because}")
        with closing(TorchGenerationEngine(target, dtype, settings.concurrency)) as backend:
            progress.loaded()
            yield backend
    else:
        progress.say("Loading the target in the vllm engine to write answers")
        workload = Workload(tokens=(settings.concurrency or DEFAULT_CONCURRENCY) * context)
        with running_vllm(target, dtype, context, arguments, key, workload) as llm:
            progress.loaded()
            yield VllmGenerationEngine(llm, settings.concurrency)
