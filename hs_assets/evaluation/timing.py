"""Time generation with and without a draft."""

import statistics
import time
from collections.abc import Iterable
from dataclasses import replace

from hs_assets.engines.generation import GenerationEngine, GenerationRequest, Reply, generate
from hs_assets.registry.speeds import Speed
from hs_assets.utils.progress import Progress

REPEATS = 4
WARM_UP_TOKENS = 8


def time_generation(
    engine: GenerationEngine,
    requests: list[GenerationRequest],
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
            rate, replies = _time_once(engine, [requests[index] for index in indices], concurrency)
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


def _time_once(
    engine: GenerationEngine, requests: list[GenerationRequest], concurrency: int
) -> tuple[float, list[Reply]]:
    """Return the generated tokens a second, and each request's reply.

    The warm-up has the same prompts, so that any kernel which their sizes need is compiled before the clock starts.
    """
    warm_up = [replace(request, max_tokens=min(request.max_tokens, WARM_UP_TOKENS)) for request in requests]
    list(generate(engine, warm_up, concurrency))
    began = time.perf_counter()
    replies = dict(generate(engine, requests, concurrency))
    seconds = time.perf_counter() - began
    tokens = sum(len(reply.token_ids or []) for reply in replies.values())
    return tokens / seconds, [replies[index] for index in range(len(requests))]
