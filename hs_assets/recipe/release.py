"""The keys that decide how a draft follows the last, and whether it replaces it."""

from pydantic import Field

from hs_assets.recipe.section import Section


class RefreshSettings(Section):
    enabled: bool = True
    """`false` trains every version from scratch."""
    replay: float = Field(default=1.0, ge=0)
    """Tokens of old rows that a refresh trains on, for each token of new ones."""


class ReleaseSettings(Section):
    samples: int = Field(default=256, ge=1, le=100_000)
    """The most answers of the target that the gate compares on, for each dataset and for `evaluation.prompts`."""
    tolerance: float = Field(default=0.01, ge=0, le=1)
    """The share of acceptance length that a draft may be measured to lose. A loss of twice as much must be ruled out.
    1 passes every comparison."""
    min_length: float = Field(default=1.2, ge=1)
    """The least acceptance length that is released."""
    push: str | None = Field(default=None, pattern=r"^\w[\w.-]*/\w[\w.-]*$", max_length=193)
    """A hub repository, as `owner/name`, that gets each released draft. Default: none."""
    private: bool = True
    """`false` allows pushing to a public repository."""
