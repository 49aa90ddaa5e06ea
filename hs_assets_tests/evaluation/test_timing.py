import numpy as np

from hs_assets.engines.generation import GenerationRequest, Reply
from hs_assets.evaluation.timing import REPEATS, time_generation
from hs_assets.registry.speeds import Speed, speedups
from hs_assets.utils.progress import Progress


class Echo:
    """Answers with the prompt, the newest request first."""

    def __init__(self):
        self.waiting, self.most_in_flight = [], 0

    def submit(self, key, request):
        self.waiting.append((key, Reply(False, request.prompt_ids, accepted=[0, 3])))
        self.most_in_flight = max(self.most_in_flight, len(self.waiting))

    def collect(self):
        return [self.waiting.pop()]


def test_each_repeat_takes_the_next_prompts():
    engine, requests = Echo(), [GenerationRequest([number], 16, []) for number in range(100)]
    speeds, answers = time_generation(engine, requests, [3, 1], 2, 5, Progress())
    assert [(s.concurrency, s.draft_length, len(s.repeats)) for s in speeds] == [(1, 5, REPEATS), (3, 5, REPEATS)]
    assert answers == {number: [number] for number in range(3 * 2 * REPEATS)}
    assert [speed.acceptance_length for speed in speeds] == [2.5, 2.5]
    assert engine.most_in_flight == 3


def test_the_interval_holds_the_true_speedup_95_times_in_100():
    random, held = np.random.default_rng(0), []
    for _ in range(2000):
        prompts = random.lognormal(5, 0.5, REPEATS)
        rates = {0: prompts * random.lognormal(0, 0.05, REPEATS), 3: 1.5 * prompts * random.lognormal(0, 0.1, REPEATS)}
        speeds = [Speed(concurrency=1, draft_length=k, tokens_per_second=1, repeats=list(rates[k])) for k in rates]
        low, high = speedups(speeds)[1]["interval"]
        held.append(low < 1.5 < high)
    assert 0.935 < np.mean(held) < 0.965


def test_a_single_timing_has_no_interval():
    speeds = [Speed(concurrency=1, draft_length=length, tokens_per_second=rate) for length, rate in [(0, 2), (3, 3)]]
    assert [(row["speedup"], row["interval"]) for row in speedups(speeds)] == [(1, None), (1.5, None)]
