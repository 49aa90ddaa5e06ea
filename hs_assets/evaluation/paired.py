"""How much one draft's acceptance length differs from another's on the same answers, and how sure that is."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np


@dataclass(frozen=True)
class Difference:
    """Two acceptance lengths, and the standard error of the `change` from the baseline's to the candidate's."""

    candidate: float
    baseline: float
    error: float
    degrees: int  # of freedom. With none, nothing is known of the error

    @property
    def change(self) -> float:
        return self.candidate / self.baseline - 1

    def bounds(self, risk: float) -> tuple[float, float]:
        """Return a lower and an upper bound of the change. Each is wrong with the chance `risk`."""
        if not self.degrees:
            return -1.0, math.inf
        quantiles, chances = _students_t(self.degrees)
        margin = float(np.interp(1 - risk, chances, quantiles)) * self.error
        return max(-1.0, self.change - margin), self.change + margin

    def chance_of_loss(self) -> float:
        """Return the chance of so low a change between equal drafts: a one-sided paired t-test."""
        if not self.degrees:
            return 1.0
        return float(np.interp(self.change / max(self.error, 1e-12), *_students_t(self.degrees)))


def difference(candidate: np.ndarray, baseline: np.ndarray) -> Difference:
    """Return the difference between two drafts' counts, each [independent units, 2]: steps and accepted tokens.

    An acceptance length is a ratio of sums, so its error comes from each unit's influence on it (the delta method).
    """
    new, old = _length(candidate), _length(baseline)
    influences = (new / old) * (_influences(candidate) / new - _influences(baseline) / old)
    units = len(influences)
    error = float(influences.std(ddof=1)) / math.sqrt(units) if units > 1 else 0.0
    return Difference(new, old, error, units - 1)


def _length(counts: np.ndarray) -> float:
    steps, accepted = counts.sum(0)
    return float(1 + accepted / steps)


def _influences(counts: np.ndarray) -> np.ndarray:
    steps, accepted = counts.T
    return (accepted - (_length(counts) - 1) * steps) / steps.mean()


@cache
def _students_t(degrees: int) -> tuple[np.ndarray, np.ndarray]:
    """Return values of t, and the distribution function at each.

    Over the angle atan(t / sqrt(degrees)), the density is a power of the cosine on a finite range.
    """
    edges = np.linspace(-math.pi / 2, math.pi / 2, 4001)
    density = np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1)
    return math.sqrt(degrees) * np.tan(edges[1:]), density.cumsum() / density.sum()
