import numpy as np
import pytest

from hs_assets.evaluation.paired import chance_of_loss, compare


def tallies(random, chances, steps=60):
    """Of prompts that each have a chance of their own to get a token accepted."""
    counts = [np.full(len(chances), steps)]
    for _ in range(3):
        counts.append(random.binomial(counts[-1], chances))
    return np.stack(counts, 1)


def refused(random, losses, prompts=20):
    chances = random.uniform(0.3, 0.8, (len(losses), prompts))
    new, old = tallies(random, (chances - np.array(losses)[:, None]).ravel()), tallies(random, chances.ravel())
    places = np.arange(chances.size)
    groups = {"all": places} | {str(n): own for n, own in enumerate(places.reshape(chances.shape))}
    return {own.on for own in compare(new, old, groups, 0.01) if own.worse}


@pytest.mark.parametrize(("gains", "p"), [([-1, -3], 0.14758), ([-1, -2, -3], 0.03709), ([3, -1, 2, 1, 0], 0.8849)])
def test_the_chance_is_students(gains, p):
    old = np.array([[100, 50]] * len(gains))
    assert chance_of_loss(old + [[0, gain] for gain in gains], old) == pytest.approx(p, abs=3e-4)
    assert chance_of_loss(old, old) > 0.49


def test_equal_drafts_are_seldom_refused_however_many_datasets_there_are():
    random = np.random.default_rng(0)
    assert np.mean([bool(refused(random, [0] * 8)) for _ in range(150)]) < 0.08


def test_a_loss_on_one_dataset_is_found_behind_gains_on_the_others():
    random = np.random.default_rng(0)
    assert all(refused(random, [-0.1, -0.1, 0.1]) == {"2"} for _ in range(10))


def test_a_collapse_needs_no_second_prompt_and_a_sure_but_tiny_loss_passes():
    def worse(new, old, tolerance=0.01):
        return compare(np.array(new), np.array(old), {"all": np.arange(len(new))}, tolerance)[0].worse

    assert worse([[100, 10]], [[100, 60]]) and not worse([[100, 50]], [[100, 60]]) and not worse([[9, 1]], [[9, 6]])
    assert worse([[1000, 495]] * 9, [[1000, 500]] * 9, 0) and not worse([[1000, 495]] * 9, [[1000, 500]] * 9)
