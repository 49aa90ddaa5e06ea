"""The entry points of the torch engine. `engines/base.py` describes them."""

from hs_assets.engines.base import EngineSetup, Task
from hs_assets.engines.capture import CaptureEngine, SynchronousEngine
from hs_assets.engines.capture_check import CaptureCheck
from hs_assets.engines.generation import GenerationEngine, GenerationOptions
from hs_assets.engines.torch.capture import TorchForward
from hs_assets.engines.torch.generate import TorchGenerationEngine
from hs_assets.store.specs import StateSpec
from hs_assets.utils.progress import Progress

ADVICE = "Try states.engine: vllm, or target.dtype: float32."


def why_unsupported(setup: EngineSetup, task: Task) -> str | None:
    """Return None. Only loading the weights shows whether transformers can run a target, and that gives the error."""
    return None


def load_capture(setup: EngineSetup, spec: StateSpec, beside_trainer: bool) -> CaptureEngine:
    forward = TorchForward.load(setup.target, spec)
    return SynchronousEngine("torch", forward, CaptureCheck(setup.target, spec, ADVICE))


def load_generation(setup: EngineSetup, options: GenerationOptions, progress: Progress) -> GenerationEngine:
    return TorchGenerationEngine(setup.target, setup.dtype, options.concurrency)
