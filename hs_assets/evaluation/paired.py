"""Whether one draft is worse than another on the same prompts. Tallies are those of `counts`."""

import math
from collections.abc import Mapping

import numpy as np

from hs_assets.evaluation.counts import COLLAPSE, mean_length
from hs_assets.evaluation.pointer import Comparison

FALSE_ALARMS = 0.05  # between equal drafts, in all of a version's comparisons together
FEWEST_TO_COLLAPSE = 50  # accepted tokens


def compare(
    candidate: np.ndarray, released: np.ndarray, groups: Mapping[str, np.ndarray], tolerance: float
) -> list[Comparison]:
    """One comparison for each group of prompts. Groups that hold the same prompts count as one test."""
    tests, found = len({tuple(members) for members in groups.values()}), []
    for name, members in groups.items():
        new, old = candidate[members], released[members]
        lengths = float(mean_length(new)), float(mean_length(old))
        p = min(1.0, tests * chance_of_loss(new, old))
        # One or two prompts can prove nothing to a t-test, however little is left.
        collapsed = old[:, 1:].sum() >= FEWEST_TO_COLLAPSE and lengths[0] - 1 < COLLAPSE * (lengths[1] - 1)
        worse = bool(p < FALSE_ALARMS or collapsed) and lengths[0] < (1 - tolerance) * lengths[1]
        found.append(Comparison(on=name, prompts=len(new), candidate=lengths[0], released=lengths[1], p=p, worse=worse))
    return found


def chance_of_loss(new: np.ndarray, old: np.ndarray) -> float:
    """A one-sided paired t-test of the two lengths. Its units are prompts, because the steps of one are alike."""
    if len(new) < 2:
        return 1.0
    gain, spread = float(mean_length(new) - mean_length(old)), (_pull(new) - _pull(old)).std(ddof=1)
    angle = math.atan2(gain, spread * math.sqrt((len(new) - 1) / len(new)))  # atan(t / sqrt(degrees of freedom))
    angles = np.linspace(-math.pi / 2, math.pi / 2, 20_001)
    density = np.cos(angles).clip(0) ** (len(new) - 2)  # Student's, over that angle
    return float(density[angles < angle].sum() / density.sum())


def _pull(tallies: np.ndarray) -> np.ndarray:
    """Each prompt's influence on the length, which is a ratio of sums."""
    steps = tallies[:, 0]
    return (tallies[:, 1:].sum(1) - (mean_length(tallies) - 1) * steps) / max(steps.mean(), 1e-9)
