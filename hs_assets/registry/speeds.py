import math
import statistics
from typing import Any

from pydantic import BaseModel, Field

T_QUANTILE = 3.182  # Student's t at 97.5%, with REPEATS - 1 degrees of freedom


class Speed(BaseModel):
    concurrency: int
    draft_length: int  # 0 is the target alone
    tokens_per_second: float  # the geometric mean of the repeats
    repeats: list[float] = Field(default_factory=list)  # empty in reports that hold a single timing
    acceptance_length: float | None = None  # over every step of the repeats, as a server's /metrics count it


def _interval(speed: Speed, baseline: Speed) -> list[float] | None:
    """Return the paired t interval of the speed-up, taken on its logarithm."""
    if not speed.draft_length or not speed.repeats:
        return None
    logs = [math.log(rate / alone) for rate, alone in zip(speed.repeats, baseline.repeats, strict=True)]
    margin = T_QUANTILE * statistics.stdev(logs) / math.sqrt(len(logs))
    return [math.exp(statistics.mean(logs) - margin), math.exp(statistics.mean(logs) + margin)]


def speedups(speeds: list[Speed]) -> list[dict[str, Any]]:
    """Return each speed with its `speedup` over the target alone at the same concurrency, and a 95% `interval`."""
    baselines = {speed.concurrency: speed for speed in speeds if not speed.draft_length}
    rows = []
    for speed in speeds:
        baseline = baselines[speed.concurrency]
        speedup = speed.tokens_per_second / baseline.tokens_per_second
        rows.append(dict(speed) | {"speedup": speedup, "interval": _interval(speed, baseline)})
    return rows


def fastest(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the row of `speedups` in which a draft gains most."""
    return max((row for row in rows if row["draft_length"]), key=lambda row: row["speedup"], default=None)
