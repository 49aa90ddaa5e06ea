"""The keys that decide how a draft is measured."""

from typing import Annotated, Any

from pydantic import Field, JsonValue, field_validator

from hs_assets.recipe.data import DatasetSettings
from hs_assets.recipe.section import Concurrency, DraftLength, OneOrMore, Section


class EvaluationSettings(Section):
    validation_share: float = Field(default=0.05, gt=0, lt=1)
    """The share of conversations held out of training."""
    prompts: DatasetSettings | None = None
    """A path, or a dataset's keys (`path`, `columns`, `limit`, ...). Default: the validation split's."""
    serve: bool | None = None
    """`true` requires vLLM, and `false` never uses it. Default: where vLLM is installed."""
    samples: int | None = Field(default=None, ge=1, le=100_000)
    """Prompts measured. Default: 16, or 256."""
    max_tokens: int | None = Field(default=None, ge=2)
    """Tokens generated for each. Default: 64, or 512."""
    concurrency: Annotated[list[Concurrency], OneOrMore] | None = None
    """Requests in flight for each timing. `[]` times nothing. Default: `[1, 4]`, or `[1, 8, 32]`."""
    draft_lengths: Annotated[list[DraftLength], Field(min_length=1), OneOrMore] | None = None
    """Draft lengths to time. Default: `draft.steps`; or also one fewer and two more."""
    engine_args: dict[str, JsonValue] | None = None
    """Arguments of `vllm.LLM`."""

    @field_validator("prompts", mode="before")
    @classmethod
    def _path_or_dataset(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value
