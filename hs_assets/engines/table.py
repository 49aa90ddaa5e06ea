"""The table of engines, and which of them `auto` means."""

from hs_assets.engines.capture import Engine, Stepwise
from hs_assets.engines.capture_check import CaptureCheck
from hs_assets.engines.torch.capture import TorchEngine
from hs_assets.engines.vllm.capture import KEY, VllmEngine
from hs_assets.engines.vllm.support import ask_vllm
from hs_assets.recipe.states import StateSettings
from hs_assets.states.spec import StateSpec
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress


def _torch(target: Target, spec: StateSpec, settings: StateSettings, max_length: int, beside_trainer: bool) -> Engine:
    forward = TorchEngine.load(target, spec)
    return Stepwise(forward, CaptureCheck(target, spec, "Try states.engine: vllm, or target.dtype: float32."))


def _vllm(target: Target, spec: StateSpec, settings: StateSettings, max_length: int, beside_trainer: bool) -> Engine:
    check = CaptureCheck(target, spec, "Review states.engine_args, or set states.engine: torch.", isolated=True)
    return VllmEngine(target, spec, settings.engine_args, max_length, check, beside_trainer)


ENGINES = {"torch": _torch, "vllm": _vllm}


def load_engine(
    target: Target,
    spec: StateSpec,
    settings: StateSettings,
    max_length: int,
    progress: Progress | None = None,
    beside_trainer: bool = False,
) -> Engine:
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
