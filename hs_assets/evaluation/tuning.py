"""Find the fastest lossless way to serve a draft: its length at each batch size, and whether it samples."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import Any

from hs_assets.engines.generation import GenerationRequest, Reply
from hs_assets.engines.vllm.serving import IDLE_DRAFT, PROBABILISTIC, VllmServingEngine
from hs_assets.evaluation.answering import Answerer
from hs_assets.evaluation.generations import served_acceptance
from hs_assets.evaluation.statistics import summary
from hs_assets.evaluation.timing import Answers, Timer
from hs_assets.registry.speeds import Speed, fastest, speedups
from hs_assets.utils.errors import UserError
from hs_assets.utils.secrets import redact


@dataclass
class Tuning:
    """What the timings found."""

    speeds: list[Speed] = field(default_factory=list)
    answers_alone: Answers = field(default_factory=dict)  # of the target without the draft
    options: dict[str, Any] | None = None  # for vLLM's `speculative_config`, if the fastest length is not all
    probabilistic: dict[str, Any] | None = None  # the acceptance of probabilistic drafts, if they were tried
    failures: list[str] = field(default_factory=list)


class Tuner:
    """Times a draft on the evaluation's requests."""

    def __init__(self, answerer: Answerer, requests: list[GenerationRequest], lengths: list[int]) -> None:
        """`lengths` are the draft lengths to time. The first is 0, for the target alone."""
        budget = answerer.budget
        timed = [replace(request, max_tokens=min(request.max_tokens, budget.timed_tokens)) for request in requests]
        self._answerer = answerer
        self._requests = requests
        self._lengths = lengths
        self._concurrencies = sorted(set(budget.concurrency))
        self._timer = Timer(timed, budget.min_timed_requests, answerer.progress)

    def in_one_engine(
        self, engine: VllmServingEngine, replies: list[Reply], steps: int, block_length: int | None
    ) -> Tuning | None:
        """Return the timings of every length in the engine that gave `replies` with `steps` drafted, if it can.

        `block_length` is the length that a block draft always drafts here, however much of it is verified.
        """
        if not engine.can_change_length:
            return None
        tuning = Tuning()
        options = self._choose_draft_sampling(engine, replies, steps, tuning)
        tuning.speeds, tuning.answers_alone = self._timer.time(engine, self._lengths, self._concurrencies)
        losing = _losing_concurrencies(tuning.speeds)
        idle = self._timer.time(engine, [IDLE_DRAFT], losing)[0] if losing else []
        tuning.options = length_options(tuning.speeds + idle, block_length) | options
        return tuning

    def in_separate_engines(self, load_engine: Callable[[int], AbstractContextManager[VllmServingEngine]]) -> Tuning:
        """Return the timings from one start of vLLM for each draft length, without those that fail."""
        tuning = Tuning()
        for length in self._lengths:
            try:
                with load_engine(length) as engine:
                    speeds, answers = self._timer.time(engine, [length], self._concurrencies)
            except UserError as error:
                what = f"A draft length of {length}" if length else "The target alone"
                tuning.failures.append(redact(f"{what} could not be timed. {error}"))
                self._answerer.progress.say(tuning.failures[-1])
                if not length:
                    break  # there is nothing to compare the draft with
            else:
                tuning.speeds += speeds
                tuning.answers_alone |= answers
        if not any(speed.draft_length for speed in tuning.speeds):
            tuning.speeds = []
        return tuning

    def _choose_draft_sampling(
        self, engine: VllmServingEngine, replies: list[Reply], steps: int, tuning: Tuning
    ) -> dict[str, str]:
        """Leave the engine with probabilistic drafts if more of those are accepted, and return vLLM's options."""
        if not engine.can_be_probabilistic:
            return {}
        engine.use_probabilistic_drafts(True)
        others = self._answerer.replies(engine, self._requests, "probabilistic drafts")
        tuning.probabilistic = summary(served_acceptance(others, steps))
        is_better = tuning.probabilistic["length"] > summary(served_acceptance(replies, steps))["length"]
        engine.use_probabilistic_drafts(is_better)
        return PROBABILISTIC if is_better else {}


def length_options(speeds: list[Speed], block_length: int | None) -> dict[str, Any]:
    """Return vLLM's options for the fastest draft length at each timed concurrency.

    A batch size gets the length of the concurrency that is nearest to it by ratio.
    """
    best: dict[int, int] = {}
    for speed in sorted(speeds, key=lambda speed: (speed.concurrency, speed.tokens_per_second)):
        if speed.draft_length:
            best[speed.concurrency] = max(speed.draft_length, 0)
    longest = block_length or max(best.values())
    if set(best.values()) == {longest}:
        return {"num_speculative_tokens": longest}
    # vLLM keeps the last length for larger batches.
    largest_sizes = [*(math.isqrt(low * high) for low, high in pairwise(best)), max(best)]
    schedule: list[list[int]] = []
    for length, tiers in groupby(zip(largest_sizes, best.values(), strict=True), key=lambda tier: tier[1]):
        smallest = schedule[-1][1] + 1 if schedule else 1
        schedule.append([smallest, max(size for size, _ in tiers), length])
    return {"num_speculative_tokens": longest, "num_speculative_tokens_per_batch_size": schedule}


def _losing_concurrencies(speeds: list[Speed]) -> list[int]:
    """Return the concurrencies above the draft's best one at which every length is slower than the target alone."""
    rows = [row for row in speedups(speeds) if row["draft_length"]]
    best = fastest(rows)
    assert best
    higher = {row["concurrency"] for row in rows if row["concurrency"] > best["concurrency"]}
    return sorted(higher - {row["concurrency"] for row in rows if row["speedup"] >= 1})
