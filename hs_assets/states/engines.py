"""The table of engines."""

from transformers import AutoConfig

from hs_assets.errors import UserError
from hs_assets.recipe.states import StateSettings
from hs_assets.states.check import CaptureCheck
from hs_assets.states.engine import Engine, Stepwise
from hs_assets.states.spec import StateSpec
from hs_assets.states.torch_engine import TorchEngine
from hs_assets.states.vllm_engine import VllmEngine
from hs_assets.states.vllm_runtime import vllm_usable
from hs_assets.target.pin import Target

# How vLLM says that it cannot run a model at all, or cannot give its states.
UNSUPPORTED = ("does not support EAGLE3", "are not supported for now")
STATELESS = "MiMoForCausalLM"  # vLLM's says that it gives its states, and returns none


def _torch(target: Target, spec: StateSpec, settings: StateSettings, max_length: int) -> Engine:
    forward = TorchEngine.load(target, spec)
    return Stepwise(forward, CaptureCheck(target, spec, "Try states.engine: vllm, or target.dtype: float32."))


def _vllm(target: Target, spec: StateSpec, settings: StateSettings, max_length: int) -> Engine:
    check = CaptureCheck(target, spec, "Review states.engine_args, or set states.engine: torch.")
    return VllmEngine(target, spec, settings.engine_args, max_length, check)


ENGINES = {"torch": _torch, "vllm": _vllm}


def load_engine(target: Target, spec: StateSpec, settings: StateSettings, max_length: int) -> Engine:
    """`auto` is vLLM where that is installed and can give this target's states."""
    if settings.engine != "auto":
        return ENGINES[settings.engine](target, spec, settings, max_length)
    if settings.model_changes:  # which transformers would ignore
        return _vllm(target, spec, settings, max_length)
    if vllm_usable() and STATELESS not in (target.load(AutoConfig).architectures or ()):
        try:
            return _vllm(target, spec, settings, max_length)
        except UserError as error:
            if not any(phrase in str(error) for phrase in UNSUPPORTED):
                raise
    return _torch(target, spec, settings, max_length)
