"""Time generation at several draft lengths, under a constant load."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, product

from hs_assets.engines.generation import GenerationRequest, Reply, generate
from hs_assets.engines.vllm.serving import VllmServingEngine
from hs_assets.registry.speeds import Speed
from hs_assets.utils.progress import Progress

REPEATS = 4
WARM_UP_TOKENS = 8

Answers = dict[int, list[int]]  # token ids, by the index of their request


@dataclass(frozen=True)
class Timer:
    """Times engines on the same requests."""

    requests: list[GenerationRequest]
    min_requests: int  # in one repeat, which otherwise times one request for each that is in flight
    progress: Progress

    def time(
        self, engine: VllmServingEngine, lengths: Sequence[int], concurrencies: Iterable[int]
    ) -> tuple[list[Speed], Answers]:
        """Return the speed at each concurrency and draft length, and the answers that the target gave alone.

        Each repeat takes the next prompts, and times them at one length after another. So the repeats of two lengths
        form pairs with the same prompts and the same moment, and their spread includes the choice of prompts.
        """
        sizes = {concurrency: max(concurrency, self.min_requests) for concurrency in sorted(concurrencies)}
        self.progress.start("timing", REPEATS * len(lengths) * sum(sizes.values()), "prompts")
        rates: dict[tuple[int, int], list[float]] = defaultdict(list)
        accepted: dict[tuple[int, int], list[int]] = defaultdict(list)
        answers: Answers = {}
        for (concurrency, size), repeat, length in product(sizes.items(), range(REPEATS), lengths):
            engine.set_draft_length(length)
            first = repeat * size
            if repeat == 0:
                _warm_up(engine, islice(self._requests_from(first), size), concurrency)
            rate, replies = _time_once(engine, self._requests_from(first), size, concurrency)
            rates[concurrency, length].append(rate)
            for number, reply in replies.items():
                accepted[concurrency, length] += reply.accepted or []
                if length == 0:
                    answers[(first + number) % len(self.requests)] = reply.token_ids or []
            self.progress.advance(size)
        return [_speed(*setting, rates[setting], accepted[setting]) for setting in rates], answers

    def _requests_from(self, first: int) -> Iterator[GenerationRequest]:
        return islice(cycle(self.requests), first, None)


def _speed(concurrency: int, length: int, rates: list[float], accepted: list[int]) -> Speed:
    return Speed(
        concurrency=concurrency,
        draft_length=length,
        tokens_per_second=statistics.geometric_mean(rates),
        repeats=rates,
        acceptance_length=1 + statistics.fmean(accepted) if accepted else None,
    )


def _warm_up(engine: VllmServingEngine, requests: Iterable[GenerationRequest], concurrency: int) -> None:
    """Generate a few tokens, so that the kernels for this batch size are compiled before the clock starts."""
    beginnings = (replace(request, max_tokens=min(request.max_tokens, WARM_UP_TOKENS)) for request in requests)
    list(generate(engine, beginnings, concurrency))


def _time_once(
    engine: VllmServingEngine, requests: Iterator[GenerationRequest], count: int, concurrency: int
) -> tuple[float, dict[int, Reply]]:
    """Return the generated tokens a second, and the replies to the first `count` of the endless requests.

    Later requests only keep the batch full, or else the slowest answer would be timed in an idle engine. By Little's
    law, the throughput is the concurrency times the tokens that a request gets in a second.
    """
    waiting = enumerate(requests)
    submitted_at: dict[int, float] = {}
    replies: dict[int, Reply] = {}
    seconds = 0.0
    while len(replies) < count:
        for key, request in islice(waiting, concurrency - len(submitted_at)):
            submitted_at[key] = time.perf_counter()
            engine.submit(key, request)
        for key, reply in engine.collect():
            latency = time.perf_counter() - submitted_at.pop(key)
            if key < count:
                seconds += latency
                replies[key] = reply
    engine.abort(submitted_at)
    tokens = sum(len(reply.token_ids or []) for reply in replies.values())
    return concurrency * tokens / seconds, replies
