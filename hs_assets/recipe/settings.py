"""A whole recipe, put together from its sections."""

import math
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, JsonValue, ValidationError, model_validator

from hs_assets.recipe.automation import AutomationSettings
from hs_assets.recipe.cluster import GPU_STAGES, ClusterSettings
from hs_assets.recipe.data import AnswerSettings, DatasetSettings, TargetSettings, TokenSettings
from hs_assets.recipe.draft import DraftSettings, WrittenDraftSettings
from hs_assets.recipe.evaluation import EvaluationSettings
from hs_assets.recipe.methods import METHODS, method_name
from hs_assets.recipe.metrics import MetricSettings
from hs_assets.recipe.monitor import MonitorSettings
from hs_assets.recipe.release import RefreshSettings, ReleaseSettings
from hs_assets.recipe.section import Section
from hs_assets.recipe.states import LAYER_PRESETS, StateSettings
from hs_assets.utils.secrets import register_secrets


class Settings(Section):
    """The keys of a recipe file."""

    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=100)] | None = None
    """The name under which the recipe's versions and releases are stored. It must be [unique in its
    store](storage.md#projects-and-names). Default: the file's name without its suffix."""
    target: TargetSettings
    datasets: dict[str, DatasetSettings] = Field(min_length=1)
    answers: AnswerSettings = AnswerSettings()
    tokens: TokenSettings = TokenSettings()
    states: StateSettings = StateSettings()
    draft: WrittenDraftSettings = DraftSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    metrics: MetricSettings = MetricSettings()
    refresh: RefreshSettings = RefreshSettings()
    release: ReleaseSettings = ReleaseSettings()
    monitor: MonitorSettings = MonitorSettings()
    cluster: ClusterSettings = ClusterSettings()
    automation: AutomationSettings = AutomationSettings()

    @model_validator(mode="before")
    @classmethod
    def _default_layers_by_method(cls, keys: Any) -> Any:
        """Return the keys with `states.layers` set to the method's default, unless the recipe sets it."""
        method = METHODS.get(method_name(keys.get("draft")))
        states = keys.get("states", {})
        if method is None or not isinstance(states, dict):  # validating the section will name the mistake
            return keys
        if method.default_layers == StateSettings().layers:  # a key that stays unset gets its default pinned
            return keys
        return keys | {"states": {"layers": method.default_layers, **states}}

    @model_validator(mode="after")
    def _require_layers(self) -> "Settings":
        if not self.states.layers and self.draft.method.reads_aux_states:
            fix = ValueError(f"list at least one layer, or write {' or '.join(LAYER_PRESETS)}")
            problem: Any = {"type": "value_error", "loc": ("states", "layers"), "input": [], "ctx": {"error": fix}}
            raise ValidationError.from_exception_data("Settings", [problem])  # a ValueError would not name the key
        return self

    @model_validator(mode="after")
    def _register_secrets(self) -> "Settings":
        register_secrets([self.answers.engine_args, self.states.engine_args, self.evaluation.engine_args])
        return self


class Recipe(Settings):
    """A loaded recipe: its settings, and the file that they came from."""

    file: Path
    name: str = Field(default="", exclude=True)  # redefined, since a file's stem need not match the key's pattern
    variant: str = Field(default="", exclude=True)  # a suffix for asset keys that would clash with another recipe's

    @model_validator(mode="before")
    @classmethod
    def _default_name(cls, keys: Any) -> Any:
        return keys | {"name": keys.get("name") or Path(keys["file"]).stem}

    def engine_args(self, section: str) -> tuple[dict[str, JsonValue], str]:
        """Return a section's arguments for vLLM, and the key that holds them. They default to those of `states`."""
        arguments = getattr(getattr(self, section, None), "engine_args", None)
        if arguments is None:
            return self.states.engine_args, "states.engine_args"
        return arguments, f"{section}.engine_args"

    @property
    def answer_model_changes(self) -> dict[str, JsonValue]:
        """Return the engine arguments that change the model which writes the answers."""
        if not self.answers.regenerate or self.answers.url:
            return {}
        arguments, _ = self.engine_args("answers")
        return StateSettings(engine=self.answers.engine, engine_args=arguments).model_changes

    def gpus(self, stage: str) -> int:
        """Return the number of GPUs for one op of a stage.

        Unless `cluster.gpus` names the stage, one that runs an engine takes vLLM's parallel size, or else what
        `states` takes.
        """
        if stage not in GPU_STAGES or (stage == "answers" and self.answers.url):
            return 0
        if stage in self.cluster.gpus:
            return self.cluster.gpus[stage]
        if stage == "release":
            return self.gpus("evaluation")
        runs_an_engine = hasattr(getattr(self, stage, None), "engine_args")
        if not runs_an_engine:
            return 1
        arguments, _ = self.engine_args(stage)
        written = [arguments.get("tensor_parallel_size"), arguments.get("pipeline_parallel_size")]
        sizes = [size for size in written if type(size) is int]
        return math.prod(sizes) if sizes else self.cluster.gpus.get("states", 1)

    def locate(self, path: str) -> str:
        """Return the absolute form of a path in the recipe, which is relative to its file. URLs are unchanged."""
        if "://" in path:
            return path
        return os.path.abspath(self.file.parent / os.path.expanduser(path))
