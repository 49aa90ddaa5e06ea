"""The `refresh` and `release` sections: how a new version is trained from the last, and when it replaces it."""

from pydantic import Field

from hs_assets.recipe.section import Section
from hs_assets.recipe.urls import HttpUrl


class RefreshSettings(Section):
    enabled: bool = True
    """`true` warm-starts a new version from an earlier one. `false` trains every version from scratch."""
    replay: float = Field(default=1.0, ge=0)
    """How many tokens of old rows a refresh trains on, for each token of new rows."""
    adapt_share: float = Field(default=0.125, gt=0, le=1)
    """The share of each dataset on which the released draft is first [adapted to a fine-tune](fine-tuning.md). More is
    added while the draft needs it."""


class ReleaseSettings(Section):
    samples: int = Field(default=256, ge=1, le=100_000)
    """The most answers of the target on which the gate compares drafts, for each dataset and for
    `evaluation.prompts`."""
    tolerance: float = Field(default=0.01, ge=0, le=1)
    """The share of acceptance length that a new draft may lose in a comparison and still be released. The measurement
    must also rule out a loss of twice this share. 1 passes every comparison."""
    min_length: float = Field(default=1.2, ge=1)
    """A draft is released only if its acceptance length is at least this."""
    push: str | None = Field(default=None, pattern=r"^\w[\w.-]*/\w[\w.-]*$", max_length=193)
    """A hub repository, written as `owner/name`, to which each released draft is uploaded. Default: none."""
    private: bool = True
    """`true` pushes only to a private repository. `false` also allows a public one."""
    webhook: HttpUrl | None = None
    """A URL to which [events](monitoring.md#the-webhook) are posted, or `$NAME` for an environment variable that holds
    it. Default: none."""
