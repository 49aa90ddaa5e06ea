"""The gate's test, on counts alone."""

import numpy as np
import pytest

from hs_assets.evaluation.evidence import Check, compare, failures, schedule
from hs_assets.evaluation.paired import Difference, difference
from hs_assets.registry.history import best_after


def scorer(random, gains, steps=60):
    """The baseline gets one token accepted in a step, and the candidate each prompt's gain more."""

    def score(answers):
        gain = np.array([gains[prompt] for prompt, _ in answers])
        accepted = random.binomial(2 * steps, np.stack([(1 + gain) / 2, np.full(len(gain), 0.5)], 1))
        return {"old": np.stack([np.full_like(accepted, steps), accepted], 2)}

    return score


def fixed(new, old, tolerance=0.01, needs_evidence=True):
    """Return the comparison on one answer to each prompt."""
    prompts, counts = range(len(new)), np.stack([new, old], 1)
    check = Check("all", "old", prompts, needs_evidence)
    return compare([schedule(prompts, len(new))], [check], lambda _: {"old": counts}, tolerance, in_rounds=False)[0]


@pytest.mark.parametrize(("degrees", "quantile"), [(1, 6.314), (4, 2.132), (30, 1.697), (10_000, 1.645)])
def test_the_bounds_and_the_chance_are_students(degrees, quantile):
    assert Difference(2, 2, 0.01, degrees).bounds(0.05) == pytest.approx((-quantile / 100, quantile / 100), rel=2e-3)
    assert Difference(2 - quantile / 50, 2, 0.01, degrees).chance_of_loss() == pytest.approx(0.05, abs=3e-4)


def test_the_standard_error_is_the_spread_between_samples_of_prompts():
    random, found = np.random.default_rng(0), []
    for _ in range(400):
        steps, chances = random.integers(5, 80, 40), random.uniform(0.2, 0.8, 40)
        new, old = (np.stack([steps, random.binomial(3 * steps, chances)], 1) for _ in range(2))
        found.append(difference(new, old))
    assert np.mean([one.error for one in found]) == pytest.approx(np.std([one.change for one in found]), rel=0.1)


def test_a_loss_that_is_too_noisy_to_prove_is_not_released():
    found = fixed([[100, 70], [100, 105], [100, 60]], [[100, 100]] * 3)
    assert (found.worse, found.unproven) == (False, True) and failures([found]) == [found]
    assert fixed([[100, 110]], [[100, 100]]).unproven  # one answer shows nothing
    assert not failures([fixed([[100, 1]], [[100, 100]], tolerance=1)])


def test_a_category_fails_only_on_a_proven_loss_or_a_collapse():
    def fails(new, old, tolerance=0.01):
        return bool(failures([fixed(new, old, tolerance, needs_evidence=False)]))

    assert fails([[100, 10]], [[100, 60]]) and not fails([[100, 50]], [[100, 60]]) and not fails([[9, 1]], [[9, 6]])
    assert fails([[1000, 495]] * 9, [[1000, 500]] * 9, 0) and not fails([[1000, 495]] * 9, [[1000, 500]] * 9)


def test_a_loss_on_one_dataset_is_found_behind_gains_on_the_others():
    datasets = {"a": range(20), "b": range(20, 40), "c": range(40, 60)}
    checks = [Check(name, "old", prompts) for name, prompts in datasets.items()]
    score = scorer(np.random.default_rng(0), [0.3] * 40 + [-0.1] * 20)
    for _ in range(10):
        found = compare([schedule(prompts, 256) for prompts in datasets.values()], checks, score, 0.01)
        assert [(one.on, one.worse) for one in failures(found)] == [("c", True)]


@pytest.mark.parametrize(("gain", "answers", "released"), [(0.5, 16, True), (-0.5, 16, False), (-0.02, 256, None)])
def test_it_stops_early_only_when_the_verdict_is_clear(gain, answers, released):
    score = scorer(np.random.default_rng(0), [gain] * 8)
    [found] = compare([schedule(range(8), 256)], [Check("all", "old", range(8))], score, 0.01)
    assert (found.prompts, found.answers) == (8, answers)
    assert released in (None, not failures([found]))


def test_more_answers_are_never_taken_for_more_prompts():
    """The drafts differ much from prompt to prompt, and on average by exactly the margin."""
    random, check, released = np.random.default_rng(0), Check("all", "old", range(10)), 0
    for _ in range(300):
        score = scorer(random, random.normal(-0.04, 0.1, 10))
        released += not failures(compare([schedule(range(10), 256)], [check], score, 0.01))
    assert released < 0.08 * 300


def test_the_best_draft_keeps_its_place_until_it_is_beaten():
    def against(name, dataset, length):
        found = fixed([[100, 100]] * 2, [[100, 100]] * 2)
        return found.model_copy(update={"on": f"dataset {dataset}", "against": name, "released": length})

    comparisons = [against("v2", "a", 2.005), against("v1", "a", 2.01), against("v2", "b", 1.9)]
    assert best_after("v3", ["a", "b", "c"], comparisons) == {"a": "v1", "b": "v3", "c": "v3"}
