"""The `automation` section, which decides when Dagster's daemon starts work."""

import os
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import Field, PositiveInt, field_validator

from hs_assets.recipe.section import AnyCase, Section, Text
from hs_assets.utils.errors import UserError


def tick_seconds() -> int:
    """Return how long the sensors and `release --watch` wait between two looks at the store."""
    written = os.environ.get("HS_ASSETS_TICK_SECONDS") or "30"
    if not written.isdecimal() or not int(written):
        raise UserError(f"HS_ASSETS_TICK_SECONDS cannot be {written!r}. Give a whole number of seconds, 1 or more.")
    return int(written)


class AutomationSettings(Section):
    enabled: bool = True
    """`false` makes the sensor and the schedule ignore this recipe. `run` and backfills still work."""
    new_files: Annotated[Literal["now", "nightly"], AnyCase] = "now"
    """When new or changed files are read: `now` lets the sensor read them, and `nightly` leaves them to the
    schedule."""
    cron: Text | None = "0 2 * * *"
    """When the schedule reads the datasets, as a cron expression. `null` turns the schedule off."""
    timezone: Text = "UTC"
    """The time zone of `cron`, such as `Europe/Berlin`."""
    settle_seconds: float = Field(default=60, ge=0)
    """How long a dataset's files must stay unchanged before they are read."""
    min_new_share: float = Field(default=0.01, ge=0)
    """The sensor trains a new version only when the new rows are at least this share of the released version's rows.
    `run` always trains."""
    max_attempts: PositiveInt = 3
    """How many times a chunk, an ingest or a draft is tried before the sensor gives up on it."""
    retry_seconds: float = Field(default=60, ge=0)
    """The wait before the first retry. Each of the next four waits is four times as long as the one before."""

    @field_validator("timezone")
    @classmethod
    def _refuse_unknown_zone(cls, zone: str) -> str:
        try:
            ZoneInfo(zone)
        except (KeyError, ValueError, OSError):
            raise ValueError("write a zone's name, such as Europe/Berlin") from None
        return zone
