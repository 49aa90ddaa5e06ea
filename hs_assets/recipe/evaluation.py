"""The `evaluation` section, which decides how a draft is measured."""

from typing import Annotated, Any

from pydantic import Field, JsonValue, field_validator

from hs_assets.recipe.data import DatasetSettings
from hs_assets.recipe.section import Concurrency, DraftLength, OneOrMore, Section


class EvaluationSettings(Section):
    validation_share: float = Field(default=0.05, gt=0, lt=1)
    """The share of conversations that is held out of training, as the validation split."""
    prompts: DatasetSettings | None = None
    """The prompts to evaluate on: a path, or a dataset's keys (`path`, `columns`, `limit`, `config`, `split`,
    `revision`, `max_dropped`). Default: the prompts of the validation split."""
    serve: bool | None = None
    """Whether the draft is served in vLLM and measured there. `true` requires vLLM, and `false` never uses it. Default:
    `true` if vLLM is installed."""
    samples: int | None = Field(default=None, ge=1, le=100_000)
    """The number of prompts that are measured. Default: 16 on a CPU, 256 on an accelerator."""
    max_tokens: int | None = Field(default=None, ge=2)
    """The most tokens that are generated for each prompt. Default: 64 on a CPU, and on an accelerator 512, or 128 in
    a timing."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    """The sampling temperature at which acceptance is predicted, served and timed. 0 is greedy decoding. Default: that
    of the target's generation config, or 0 if that does not sample."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """The probability mass that nucleus sampling keeps. Default: that of the target's generation config, or 1."""
    concurrency: Annotated[list[Concurrency], OneOrMore] | None = None
    """The numbers of concurrent requests at which serving is timed. `[]` skips the timing. Default: `[1, 4]` on a CPU,
    `[1, 8, 64]` on an accelerator."""
    draft_lengths: Annotated[list[DraftLength], Field(min_length=1), OneOrMore] | None = None
    """The values of `num_speculative_tokens` at which serving is timed. Default: `draft.steps`, and on an accelerator
    also half as many and two more."""
    engine_args: dict[str, JsonValue] | None = None
    """Arguments for `vllm.LLM` when it serves the draft. Default: `states.engine_args`."""

    @field_validator("prompts", mode="before")
    @classmethod
    def _accept_a_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value
