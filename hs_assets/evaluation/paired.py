"""How much one draft's acceptance length differs from another's on the same answers, and how sure that is."""

import math
from dataclasses import dataclass

import numpy as np
import scipy  # which imports scipy.stats when it is first used


@dataclass(frozen=True)
class Difference:
    """Two acceptance lengths, and the standard error of the `change` from the baseline's to the candidate's."""

    candidate: float
    baseline: float
    error: float
    degrees: int  # of freedom. With none, nothing is known of the error

    @property
    def change(self) -> float:
        """The candidate's gain as a share of the baseline. A loss is negative."""
        return self.candidate / self.baseline - 1

    def bounds(self, risk: float) -> tuple[float, float]:
        """Return a lower and an upper bound of the change. Each is wrong with probability `risk`."""
        if not self.degrees:
            return -1.0, math.inf
        margin = float(scipy.stats.t.ppf(1 - risk, self.degrees)) * self.error
        return max(-1.0, self.change - margin), self.change + margin

    def chance_of_loss(self) -> float:
        """Return the p-value of a one-sided paired t-test: the chance of so low a change between equal drafts."""
        if not self.degrees:
            return 1.0
        return float(scipy.stats.t.cdf(self.change / max(self.error, 1e-12), self.degrees))


def difference(candidate: np.ndarray, baseline: np.ndarray) -> Difference:
    """Return the difference between two drafts' counts, each [independent units, 2]: steps and accepted tokens.

    An acceptance length is a ratio of sums, so its error comes from each unit's influence on it (the delta method).
    """
    new = _acceptance_length(candidate)
    old = _acceptance_length(baseline)
    influences = (new / old) * (_influences(candidate) / new - _influences(baseline) / old)
    units = len(influences)
    error = float(influences.std(ddof=1)) / math.sqrt(units) if units > 1 else 0.0
    return Difference(new, old, error, units - 1)


def _acceptance_length(counts: np.ndarray) -> float:
    steps, accepted = counts.sum(0)
    return float(1 + accepted / steps)


def _influences(counts: np.ndarray) -> np.ndarray:
    steps, accepted = counts.T
    return (accepted - (_acceptance_length(counts) - 1) * steps) / steps.mean()
