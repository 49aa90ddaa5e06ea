"""Time generation with and without a draft, and give each speed-up with its interval. Importing this loads no torch."""

import math
import statistics
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from hs_assets.engines.generation import Backend, Reply, Request, generate
from hs_assets.utils.progress import Progress

REPEATS = 4
T_QUANTILE = 3.182  # Student's t at 97.5%, with REPEATS - 1 degrees of freedom
WARM_UP_TOKENS = 8


class Speed(BaseModel):
    concurrency: int
    draft_length: int  # 0 is the target alone
    tokens_per_second: float  # the geometric mean of the repeats
    repeats: list[float] = Field(default_factory=list)  # empty in reports that hold a single timing
    acceptance_length: float | None = None  # over every step of the repeats, as a server's /metrics count it


def time_generation(
    backend: Backend,
    requests: list[Request],
    concurrencies: Iterable[int],
    rounds: int,
    draft_length: int,
    progress: Progress,
) -> tuple[list[Speed], dict[int, list[int]]]:
    """Return the speed at each concurrency, and the answers of the last timing by the index of their request.

    A repeat sends `rounds` requests for each one in flight. Each repeat takes the next prompts, in the same order for
    every draft length. So the repeats of two timings form pairs, and their spread includes the choice of prompts.
    """
    concurrencies = sorted(set(concurrencies))
    label = f"timing with {draft_length} drafted" if draft_length else "timing without the draft"
    progress.start(label, REPEATS * rounds * sum(concurrencies), "prompts")
    speeds = []
    answers: dict[int, list[int]] = {}
    for concurrency in concurrencies:
        size = concurrency * rounds
        rates = []
        accepted: list[int] = []
        for repeat in range(REPEATS):
            indices = [(repeat * size + offset) % len(requests) for offset in range(size)]
            rate, replies = _time_once(backend, [requests[index] for index in indices], concurrency)
            rates.append(rate)
            for index, reply in zip(indices, replies, strict=True):
                answers[index] = reply.token_ids or []
                accepted += reply.accepted or []
            progress.advance(size)
        speed = Speed(
            concurrency=concurrency,
            draft_length=draft_length,
            tokens_per_second=statistics.geometric_mean(rates),
            repeats=rates,
            acceptance_length=1 + statistics.fmean(accepted) if accepted else None,
        )
        speeds.append(speed)
    return speeds, answers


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


def _time_once(backend: Backend, requests: list[Request], concurrency: int) -> tuple[float, list[Reply]]:
    """Return the generated tokens a second, and each request's reply.

    The warm-up has the same prompts, so that any kernel which their sizes need is compiled before the clock starts.
    """
    warm_up = [replace(request, max_tokens=min(request.max_tokens, WARM_UP_TOKENS)) for request in requests]
    list(generate(backend, warm_up, concurrency))
    began = time.perf_counter()
    replies = dict(generate(backend, requests, concurrency))
    seconds = time.perf_counter() - began
    tokens = sum(len(reply.token_ids or []) for reply in replies.values())
    return tokens / seconds, [replies[index] for index in range(len(requests))]


def _interval(speed: Speed, baseline: Speed) -> list[float] | None:
    """Return the paired t interval of the speed-up, taken on its logarithm."""
    if not speed.draft_length or not speed.repeats:
        return None
    logs = [math.log(rate / alone) for rate, alone in zip(speed.repeats, baseline.repeats, strict=True)]
    margin = T_QUANTILE * statistics.stdev(logs) / math.sqrt(len(logs))
    return [math.exp(statistics.mean(logs) - margin), math.exp(statistics.mean(logs) + margin)]
