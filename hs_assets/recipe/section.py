"""What every section of a recipe has in common. A key's docstring is its line in the manual."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Text = Annotated[str, Field(min_length=1)]
Engine = Annotated[Literal["auto", "torch", "vllm"], AnyCase]
Concurrency = Annotated[int, Field(ge=1, le=4096)]
DraftLength = Annotated[int, Field(ge=1, le=16)]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, int) else value)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )
