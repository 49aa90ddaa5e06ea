"""A short, seeded form of `benchmarks.gate`: the gate's decisions on the counts of real drafts."""

import numpy as np
import pytest

from benchmarks.gate import ROWS, nights, read_pairs, releases


@pytest.mark.parametrize("rows", ROWS)
def test_a_worse_draft_is_refused_and_a_better_one_released(rows):
    pair = read_pairs()["refresh"]
    assert releases(pair, rows, -0.05, 150)[0] < 0.01 * 150
    assert releases(pair, rows, 0.03, 100)[0] > 0.9 * 100


@pytest.mark.parametrize("rows", ROWS)
def test_no_released_figure_falls_over_two_percent_in_thirty_nights(rows):
    pairs, random = read_pairs(), np.random.default_rng(rows)
    falls, _, released = np.array([nights(pairs, rows, random) for _ in range(4)]).T
    assert falls.max() < 0.02 and released.sum() > 4
