"""Which tokens a warm start's vocabulary holds."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hs_assets.drafts.vocabulary import reselect_vocabulary


@pytest.mark.parametrize(
    ("counts", "size", "expected"),
    [
        ({0: 9, 7: 2}, None, [0, 1, 7]),  # of the unused tokens, the highest id gives way
        ({0: 9, 7: 1}, None, [0, 1, 2]),  # once may be chance
        ({0: 9, 1: 3, 2: 5, 7: 4}, 3, [0, 1, 2]),
        ({0: 9, 1: 3, 2: 5, 7: 5}, 3, [0, 2, 7]),
        ({0: 9, 1: 3, 2: 5, 7: 1}, 4, [0, 1, 2, 7]),
        ({0: 9, 1: 3, 2: 5, 7: 1}, None, list(range(8))),  # it grows to the default size, with room for later nights
        ({}, 2, [0, 1, 2]),  # it never shrinks
    ],
)
def test_which_tokens_are_replaced(counts, size, expected):
    dense = np.array([counts.get(token, 0) for token in range(8)])
    assert reselect_vocabulary(torch.arange(3), dense, size).tolist() == expected


@given(st.lists(st.integers(0, 6), min_size=20, max_size=20), st.sets(st.integers(0, 19), min_size=1))
def test_coverage_never_falls_and_the_same_data_then_changes_nothing(counts, tokens):
    counts, before = np.array(counts), torch.tensor(sorted(tokens))
    after = reselect_vocabulary(before, counts, len(before))
    assert len(after) == len(before) and counts[after.numpy()].sum() >= counts[before.numpy()].sum()
    assert reselect_vocabulary(after, counts, len(before)).equal(after)
