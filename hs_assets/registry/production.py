"""What the monitor has read of production's acceptance, and whether that has dropped below the evaluation's."""

import operator
from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import groupby, takewhile, zip_longest
from typing import Any

from pydantic import BaseModel, Field

from hs_assets.recipe.monitor import MonitorSettings
from hs_assets.registry.releases import Releases
from hs_assets.store import paths
from hs_assets.store.store import Record, Store

KEPT_IN_FULL = timedelta(days=7)  # older readings are added up by day


class Counts(BaseModel):
    """A number of decoding steps and, at each position, how many of them verified and accepted a drafted token."""

    steps: int = 0
    verified: list[int] = Field(default=[])  # fewer than the steps where a server drafts less under load
    accepted: list[int] = Field(default=[])

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        parts = list(parts)
        verified = zip_longest(*(part.verified for part in parts), fillvalue=0)
        accepted = zip_longest(*(part.accepted for part in parts), fillvalue=0)
        steps = sum(part.steps for part in parts)
        return Counts(steps=steps, verified=list(map(sum, verified)), accepted=list(map(sum, accepted)))

    def since(self, earlier: "Counts") -> "Counts | None":
        """Return how far these counters have risen, or None if one has fallen, as it does at a restart."""
        if len(self.accepted) != len(earlier.accepted):
            return None
        steps = self.steps - earlier.steps
        verified = list(map(operator.sub, self.verified, earlier.verified))
        accepted = list(map(operator.sub, self.accepted, earlier.accepted))
        return Counts(steps=steps, verified=verified, accepted=accepted) if min(steps, *accepted) >= 0 else None

    @property
    def per_position(self) -> list[float]:
        return [count / self.steps for count in self.accepted] if self.steps else []

    @property
    def length(self) -> float | None:
        """The acceptance length over all positions, or None if no step was counted."""
        return 1 + sum(self.per_position) if self.steps else None


class Reading(Counts):
    """What the servers of the released draft decoded since the reading before."""

    time: datetime
    version: str


class Baseline(Counts):
    """One engine's counters as they were last read."""

    time: datetime
    draft: str | None  # the store path of the draft that it served


class Drop(BaseModel):
    """A lasting drop in the acceptance of a released version."""

    version: str
    time: datetime  # when it was noticed
    newest_version: str  # at that time. A later one answers the request for a refresh
    length: float
    expected: float


class Production(Record):
    """A recipe's readings, oldest first."""

    readings: list[Reading] = Field(default=[])
    expected: dict[str, list[float]] = Field(default={})  # by version: its evaluation's acceptance by position
    baselines: dict[str, Baseline] = Field(default={})  # by a hash of the engine's identity
    problems: list[str] = Field(default=[])  # with the servers, at the last reading
    drop: Drop | None = None

    def lengths(self, counts: Counts, version: str) -> tuple[float, float]:
        """Return the served acceptance length, and the one that the evaluation predicts for the verified tokens."""
        positions = list(zip(counts.accepted, counts.verified, self.expected[version], strict=False))
        served = sum(accepted for accepted, _, _ in positions)
        expected = sum(verified * share for _, verified, share in positions)
        return 1 + served / counts.steps, 1 + expected / counts.steps

    def shown_lengths(self, counts: Counts, version: str) -> tuple[float | None, float | None]:
        """Return the served and the expected acceptance length, each None if it is unknown."""
        if counts.steps and self.expected[version]:
            return self.lengths(counts, version)
        return counts.length, None  # a version that was released by hand may have no evaluation

    def windows(self, version: str, min_steps: int) -> list[Counts]:
        """Return the readings since the version was last released, added up into windows of at least `min_steps`."""
        latest = list(takewhile(lambda reading: reading.version == version, reversed(self.readings)))
        windows = []
        window = Counts()
        for reading in reversed(latest):
            window = Counts.total([window, reading])
            if window.steps >= min_steps:
                windows.append(window)
                window = Counts()
        return windows

    def short_windows(self, version: str, settings: MonitorSettings) -> list[Counts]:
        """Return the latest windows that fall short of the evaluation in a row, newest first."""

        def falls_short(window: Counts) -> bool:
            served, expected = self.lengths(window, version)
            return served < (1 - settings.tolerance) * expected

        return list(takewhile(falls_short, reversed(self.windows(version, settings.min_steps))))

    def add(self, reading: Reading) -> None:
        """Append a reading, and add up the old ones by day, so that the record stays small."""
        old = [one for one in self.readings if reading.time - one.time > KEPT_IN_FULL]
        days = []
        for _, group in groupby(old, lambda one: (one.version, one.time.date())):
            day = list(group)
            days.append(day[-1].model_copy(update=dict(Counts.total(day))))
        self.readings = [*days, *self.readings[len(old) :], reading]


def read_production(store: Store, recipe: str) -> Production:
    """Return a recipe's readings, which are empty if the monitor has never run."""
    return store.read(paths.production(recipe), Production) or Production()


def refresh_request(releases: Releases) -> Drop | None:
    """Return the drop that asks for a refresh, until a version is made after it or another is released."""
    drop = read_production(releases.store, releases.recipe).drop
    if drop and drop.version == releases.pointer.released and drop.newest_version == list(releases.versions)[-1]:
        return drop
    return None


def production_summary(
    production: Production, released: str | None, settings: MonitorSettings
) -> dict[str, Any] | None:
    """Return `production` of `status --json`, or None if the monitor has not read the released version."""
    if not released or not production.readings or production.readings[-1].version != released:
        return None
    windows = production.windows(released, settings.min_steps)
    window = windows[-1] if windows else Counts()
    length, expected = production.shown_lengths(window, released)
    if length and expected:
        message = (
            f"{released} has an acceptance length of {length:.2f} in production, against {expected:.2f} in its "
            f"evaluation ({length / expected - 1:+.0%})."
        )
    elif length:
        message = f"{released} has an acceptance length of {length:.2f} in production."
    else:
        message = f"Production has not yet decoded {settings.min_steps:,} steps with {released}, too few to judge."
    if production.drop:
        message += f" It had fallen short {settings.patience} times in a row by {production.drop.time:%F %H:%M} UTC."
    return {
        "version": released,
        "read_at": production.readings[-1].time.isoformat(),
        "steps": window.steps,
        "acceptance_length": length,
        "expected_length": expected,
        "per_position": window.per_position,
        "expected_per_position": production.expected[released],
        "dropped": production.drop is not None,
        "problems": production.problems,
        "message": message,
    }
