"""The sampling settings at which a draft is evaluated."""

import json
from dataclasses import dataclass

from pydantic import BaseModel, Field

from hs_assets.recipe.evaluation import EvaluationSettings
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError

FILE = "generation_config.json"


class GenerationConfig(BaseModel):
    """What a target's generation config says about sampling."""

    do_sample: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)


@dataclass(frozen=True)
class Sampling:
    """How the target samples its answers. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0

    @classmethod
    def of(cls, settings: EvaluationSettings, target: Target) -> "Sampling":
        """Return the recipe's settings, over those of the target's generation config."""
        temperature, top_p = settings.temperature, settings.top_p
        if temperature is None or (temperature and top_p is None):
            config = _generation_config(target)
            top_p = top_p or config.top_p
            if temperature is None:  # vLLM serves at a stated temperature whatever `do_sample` says
                temperature = float(bool(config.do_sample)) if config.temperature is None else config.temperature
        return cls(temperature, top_p or 1.0) if temperature else cls()

    @property
    def answers(self) -> str:
        """The answers that these settings give, in words."""
        if not self.temperature:
            return "greedy answers"
        return f"answers (temperature {self.temperature:g}, top_p {self.top_p:g})"


def _generation_config(target: Target) -> GenerationConfig:
    file = target.file(FILE)
    try:
        return GenerationConfig.model_validate(json.loads(file.read_bytes()) if file else {})
    except ValueError:
        raise UserError(
            f"{FILE} of {target.model} has no usable temperature or top_p. Set evaluation.temperature and "
            "evaluation.top_p."
        ) from None
