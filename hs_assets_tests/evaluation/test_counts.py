import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_assets.evaluation.statistics import by_category, disagreement, predicted_counts, served_counts, summary


def test_a_hand_worked_generation():
    # Steps start after tokens 0, 3, 4 and 8. The last has no three tokens after it.
    assert served_counts([2, 0, 3, 1], 10, 3).tolist() == [3, 2, 2, 1]
    assert predicted_counts(np.array([2, 3, 3, 0, 3, 0, 0, 0, 1, 0]), 3).tolist() == [3, 2, 2, 1]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.data())
def test_what_happens_past_the_end_of_a_generation_counts_on_neither_side(lengths, data):
    end, accepted, place = data.draw(st.integers(1, len(lengths))), [], 0
    while place < end - 1:
        accepted.append(lengths[place])
        place += lengths[place] + 1
    known = np.minimum(lengths[:end], np.arange(end)[::-1])
    assert served_counts(accepted, end, 3).tolist() == predicted_counts(known, 3).tolist()


@pytest.mark.parametrize(
    ("served", "predicted", "exact", "message"),
    [
        ([1000, 890, 660], [1000, 890, 660], True, None),
        ([1000, 870, 640], [1000, 890, 660], True, None),
        ([1000, 860, 630], [1000, 890, 660], False, "is 2.4% from"),
        ([1000, 920, 690], [1000, 890, 660], True, "is 2.4% from"),
        ([1000, 50, 0], [1000, 890, 660], True, "Position 1 collapses: vLLM accepted 0.05, 0.00"),
        ([1000, 300, 2], [1000, 300, 12], True, "Position 2 collapses"),  # within 2% in length
        ([1000, 170, 40], [1000, 350, 120], True, "the draft's d2t"),
        ([1000, 890, 100], [1000, 890, 660], True, "one step hands to the next"),
        ([30, 10, 2], [30, 11, 3], True, "from the predicted"),
        ([30, 10, 2], [30, 11, 3], False, None),
    ],
)
def test_the_verdict(served, predicted, exact, message):
    found = disagreement(np.array([served]), np.array([predicted]), exact)
    assert message in found if message else found is None


def test_the_interval_covers_the_true_length_about_as_often_as_it_says(monkeypatch):
    monkeypatch.setattr("hs_assets.evaluation.statistics.RESAMPLES", 200)
    generator, covered = np.random.default_rng(0), 0
    for _ in range(100):  # prompts differ, so steps are not independent
        counts = np.stack([np.full(40, 50), generator.binomial(50, generator.uniform(0.1, 0.9, 40))], 1)
        low, high = summary(counts)["interval"]
        covered += low < 1.5 < high
    assert 87 <= covered < 100


def test_categories():
    found = by_category(np.array([[10, 5], [10, 1], [30, 15]]), ["code", "math", "code"])
    assert (found["length"], found["per_position"]) == (pytest.approx(1.42), [0.42])
    assert {name: (metrics["length"], metrics["interval"]) for name, metrics in found["categories"].items()} == {
        "code": (1.5, [1.5, 1.5]),
        "math": (1.1, None),
    }
