"""What the module of an engine defines. `recipe/engines.py` lists those modules, and `table.py` chooses one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

from hs_assets.engines.capture import CaptureEngine
from hs_assets.engines.generation import GenerationEngine, GenerationOptions
from hs_assets.store.specs import StateSpec
from hs_assets.target.pin import Target
from hs_assets.utils.progress import Progress


class Task(Enum):
    """What an engine is loaded for. Each value ends the sentence "Loading the target to ..."."""

    CAPTURE = "capture states"
    GENERATION = "write answers"


@dataclass(frozen=True)
class EngineSetup:
    """What any engine needs to load the target."""

    target: Target
    dtype: str
    max_length: int  # of a sequence, in tokens
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    key: str = "states.engine_args"  # the recipe key that holds `engine_args`, for messages


class EngineModule(Protocol):
    """The functions at the top level of an engine's module."""

    def why_unsupported(self, setup: EngineSetup, task: Task) -> str | None:
        """Return a clause that says why the engine cannot do this task here, or None if it can. Loads no weights."""

    def load_capture(self, setup: EngineSetup, spec: StateSpec, beside_trainer: bool) -> CaptureEngine:
        """Load the target to give the states in `spec`. With `beside_trainer`, leave room for a trainer on its GPU."""

    def load_generation(self, setup: EngineSetup, options: GenerationOptions, progress: Progress) -> GenerationEngine:
        """Load the target to generate."""
