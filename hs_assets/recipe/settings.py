"""A whole recipe."""

import math
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, JsonValue, ValidationError, model_validator

from hs_assets.recipe.automation import AutomationSettings
from hs_assets.recipe.cluster import GPU_STAGES, ClusterSettings
from hs_assets.recipe.data import AnswerSettings, DatasetSettings, TargetSettings, TokenSettings
from hs_assets.recipe.draft import BLOCK_TYPES, DraftSettings, WrittenDraftSettings
from hs_assets.recipe.evaluation import EvaluationSettings
from hs_assets.recipe.metrics import MetricSettings
from hs_assets.recipe.release import RefreshSettings, ReleaseSettings
from hs_assets.recipe.section import Section
from hs_assets.recipe.states import StateSettings
from hs_assets.utils.secrets import register_secrets


class Settings(Section):
    """What a recipe file holds."""

    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=100)] | None = None
    """What the recipe's versions and releases belong to. It is [unique in its store](storage.md#projects-and-names).
    Default: the file's name without its suffix."""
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
    cluster: ClusterSettings = ClusterSettings()
    automation: AutomationSettings = AutomationSettings()

    @model_validator(mode="before")
    @classmethod
    def _layers_follow_the_draft(cls, keys: Any) -> Any:
        draft, states = keys.get("draft"), keys.get("states", {})
        kind = str(draft.get("type")).strip().lower() if isinstance(draft, dict) else None
        if kind in (*BLOCK_TYPES, "mtp") and isinstance(states, dict):
            return keys | {"states": {"layers": [] if kind == "mtp" else "dflash", **states}}
        return keys

    @model_validator(mode="after")
    def _layers_suit_the_draft(self) -> "Settings":
        if not self.states.layers and self.draft.type != "mtp":
            mend = ValueError("list at least one layer, or write eagle or dflash")
            problem: Any = {"type": "value_error", "loc": ("states", "layers"), "input": [], "ctx": {"error": mend}}
            raise ValidationError.from_exception_data("Settings", [problem])  # which names the key
        return self

    @model_validator(mode="after")
    def _secrets_are_known(self) -> "Settings":
        register_secrets([self.answers.engine_args, self.states.engine_args, self.evaluation.engine_args])
        return self


class Recipe(Settings):
    file: Path
    name: str = Field(default="", exclude=True)  # a file's stem need not match the key's pattern
    variant: str = Field(default="", exclude=True)  # tells its assets from those of a recipe that reads almost alike

    @model_validator(mode="before")
    @classmethod
    def _named_after_its_file(cls, keys: Any) -> Any:
        return keys | {"name": keys.get("name") or Path(keys["file"]).stem}

    def engine_args(self, section: str) -> tuple[dict[str, JsonValue], str]:
        """A section's arguments for vLLM, which are those of `states` unless it has its own, and their key."""
        section = "states" if getattr(self, section).engine_args is None else section
        return getattr(self, section).engine_args, f"{section}.engine_args"

    @property
    def answer_model_changes(self) -> dict[str, JsonValue]:
        """The engine's arguments that make another model than the target's files hold write the answers."""
        if not self.answers.regenerate or self.answers.url:
            return {}
        return StateSettings(engine=self.answers.engine, engine_args=self.engine_args("answers")[0]).model_changes

    def gpus(self, stage: str) -> int:
        """For one op. A stage that loads the target takes what vLLM is told to use, or else what `states` takes."""
        if stage not in GPU_STAGES or (stage == "answers" and self.answers.url):
            return 0
        if stage in self.cluster.gpus or stage == "draft":
            return self.cluster.gpus.get(stage, 1)
        if stage == "release":
            return self.gpus("evaluation")
        arguments, _ = self.engine_args(stage)
        sizes = [size for kind in ("tensor", "pipeline") if type(size := arguments.get(f"{kind}_parallel_size")) is int]
        return math.prod(sizes) if sizes else self.cluster.gpus.get("states", 1)

    def locate(self, path: str) -> str:
        """A path as the recipe wrote it, made absolute. URLs stay as they are."""
        return path if "://" in path else os.path.abspath(self.file.parent / os.path.expanduser(path))
