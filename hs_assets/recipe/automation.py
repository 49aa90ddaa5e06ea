"""The keys that decide when the daemon starts work."""

from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import Field, PositiveInt, field_validator

from hs_assets.recipe.section import AnyCase, Section, Text


class AutomationSettings(Section):
    enabled: bool = True
    """`false` leaves the recipe to `run` and to backfills."""
    new_files: Annotated[Literal["now", "nightly"], AnyCase] = "now"
    """`nightly` leaves new files to the schedule."""
    cron: Text | None = "0 2 * * *"
    """When the schedule reads the datasets. `null` is never."""
    timezone: Text = "UTC"
    """Of the schedule, such as `Europe/Berlin`."""
    settle_seconds: float = Field(default=60, ge=0)
    """How long a dataset's files must stay unchanged before they are read."""
    min_new_share: float = Field(default=0.01, ge=0)
    """The fewest new rows, as a share of the released version's, for which the sensor trains. `run` always does."""
    max_attempts: PositiveInt = 3
    """For each chunk, ingest or draft."""
    retry_seconds: float = Field(default=60, ge=0)
    """The wait after a first failure. Each of the next four waits is four times the last."""

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, zone: str) -> str:
        try:
            ZoneInfo(zone)
        except (KeyError, ValueError, OSError):
            raise ValueError("write a zone's name, such as Europe/Berlin") from None
        return zone
