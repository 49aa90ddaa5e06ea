"""The generation speeds that an evaluation records, and the speed-ups that follow from them."""

import math
import statistics
from typing import Any

from pydantic import BaseModel, Field


class Speed(BaseModel):
    """The speed of generation at one concurrency and one draft length."""

    concurrency: int
    draft_length: int  # 0 is the target alone
    tokens_per_second: float  # the geometric mean of the repeats
    repeats: list[float] = Field(default_factory=list)  # empty in reports that hold a single timing
    acceptance_length: float | None = None  # over every step of the repeats, as a server's /metrics count it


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


def _interval(speed: Speed, baseline: Speed) -> list[float] | None:
    """Return the paired t interval of the speed-up, taken on its logarithm."""
    if not speed.draft_length or not speed.repeats:
        return None
    # The quantile function of Student's t. `status` gets here, and scipy.stats takes far longer to import.
    from scipy.special import stdtrit

    logs = [math.log(rate / alone) for rate, alone in zip(speed.repeats, baseline.repeats, strict=True)]
    margin = stdtrit(len(logs) - 1, 0.975) * statistics.stdev(logs) / math.sqrt(len(logs))
    return [math.exp(statistics.mean(logs) - margin), math.exp(statistics.mean(logs) + margin)]
