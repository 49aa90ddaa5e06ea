from contextlib import AbstractContextManager
from types import SimpleNamespace

import numpy as np
import pytest

from hs_assets.engines.generation import GenerationRequest, Reply
from hs_assets.evaluation import timing
from hs_assets.evaluation.timing import REPEATS, Timer
from hs_assets.evaluation.tuning import Tuner, length_options
from hs_assets.registry.speeds import Speed, speedups
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress

REQUESTS = [GenerationRequest([number], 12 * (1 + number % 5), []) for number in range(100)]


class Simulated(AbstractContextManager):
    """Each step gives every request 1 + `length` tokens, and takes longer the more tokens it verifies."""

    can_change_length, can_be_probabilistic = True, False

    def __init__(self, monkeypatch):
        self.now, self.running, self.length = 0.0, {}, 0
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def __exit__(self, *error):
        pass

    def seconds(self, requests):
        return 1 + abs(self.length) / 10 + (requests * max(self.length, 0)) ** 2 / 100

    def set_draft_length(self, length):
        assert not self.running
        self.length = length

    def submit(self, key, request):
        self.running[key] = request, 0

    def collect(self):
        self.now += self.seconds(len(self.running))
        drafted = max(self.length, 0)
        self.running = {key: (request, done + 1 + drafted) for key, (request, done) in self.running.items()}
        finished = {key: request for key, (request, done) in self.running.items() if done >= request.max_tokens}
        self.abort(finished)
        return [
            (key, Reply(True, one.prompt_ids * one.max_tokens, accepted=[drafted])) for key, one in finished.items()
        ]

    def abort(self, keys):
        self.running = {key: value for key, value in self.running.items() if key not in keys}


def tuner(lengths, concurrency):
    budget = SimpleNamespace(timed_tokens=60, min_timed_requests=1, concurrency=concurrency)
    return Tuner(SimpleNamespace(budget=budget, progress=Progress()), REQUESTS, lengths)


def test_a_speed_is_that_of_a_full_batch_however_unequal_the_answers(monkeypatch):
    engine = Simulated(monkeypatch)
    speeds, answers = Timer(REQUESTS, 2, Progress()).time(engine, [0, 3], [5, 1])
    assert [(speed.concurrency, speed.draft_length) for speed in speeds] == [(1, 0), (1, 3), (5, 0), (5, 3)]
    for speed in speeds:
        engine.length = speed.draft_length
        expected = speed.concurrency * (1 + speed.draft_length) / engine.seconds(speed.concurrency)
        assert speed.repeats == pytest.approx([expected] * REPEATS)
        assert speed.acceptance_length == 1 + speed.draft_length
    assert {number: ids[0] for number, ids in answers.items()} == {number: number for number in range(5 * REPEATS)}


def test_the_line_drafts_less_under_load_and_nothing_where_a_draft_loses(monkeypatch):
    tuning = tuner([0, 1, 3], [1, 2, 8, 16]).in_one_engine(Simulated(monkeypatch), [], 3, None)
    assert tuning.options == {
        "num_speculative_tokens": 3,
        "num_speculative_tokens_per_batch_size": [[1, 4, 3], [5, 11, 1], [12, 16, 0]],
    }
    assert {speed.draft_length for speed in tuning.speeds} == {0, 1, 3}


def test_a_block_draft_is_served_with_the_block_that_was_timed():
    speeds = [Speed(concurrency=4, draft_length=k, tokens_per_second=rate) for k, rate in [(0, 9), (3, 3), (7, 2)]]
    assert length_options(speeds, None) == {"num_speculative_tokens": 3}
    assert length_options(speeds, 7) == {
        "num_speculative_tokens": 7,
        "num_speculative_tokens_per_batch_size": [[1, 4, 3]],
    }


@pytest.mark.parametrize(("failing", "timed"), [(5, [0, 3]), (0, [])])
def test_a_timing_that_fails_leaves_the_others(monkeypatch, failing, timed):
    def load_engine(length):
        if length == failing:
            raise UserError("vLLM could not start.")
        return Simulated(monkeypatch)

    tuning = tuner([0, 3, 5], [1]).in_separate_engines(load_engine)
    assert [speed.draft_length for speed in tuning.speeds] == timed
    assert len(tuning.failures) == 1 and "could not be timed. vLLM could not start." in tuning.failures[0]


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
