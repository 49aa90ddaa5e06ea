"""The base class and the value types that the sections of a recipe share.

A key's docstring is its row in docs/recipes.md. A last sentence that starts with "Default:" fills the column of
defaults.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from hs_assets.recipe.engines import AUTO, ENGINES

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, int) else value)
Text = Annotated[str, Field(min_length=1)]
Concurrency = Annotated[int, Field(ge=1, le=4096)]
DraftLength = Annotated[int, Field(ge=1, le=16)]


def one_of(*choices: str) -> Any:
    """Return the type of a key that takes one of these words, in any letter case. Schema and errors list them."""
    return Annotated[Literal[choices], AnyCase]


if TYPE_CHECKING:
    EngineName = str
else:
    EngineName = one_of(AUTO, *ENGINES)


class Section(BaseModel):
    """A group of recipe keys. It is immutable, and refuses keys that it does not know."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )
