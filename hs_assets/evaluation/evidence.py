"""The gate's sequential non-inferiority test: which answers it asks for, when it stops, and what it concludes.

It sees only counts, so a simulation can drive it as the gate does.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hs_assets.evaluation.paired import Difference, difference
from hs_assets.evaluation.statistics import COLLAPSE
from hs_assets.registry.releases import Comparison

RISK = 0.05  # that the last round's bound is wrong
# The same for an estimate from under ten prompts, whose 95% bound is so wide that it refuses a third of clear gains.
SMALL_SAMPLE_RISK = 0.2
SMALL_SAMPLE = 10
EARLY_RISK = 0.001  # the same for an earlier round, so that looking several times adds little
MARGIN = 2  # times the tolerance: the loss that the lower bound must rule out
FIRST_ROUND = 16  # answers from each source
GROWTH = 4  # each round ends with this many times the answers of the last
FEWEST_PROMPTS = 5  # from which the spread between prompts can be estimated
FEWEST_TO_COLLAPSE = 50  # accepted tokens

Answer = tuple[int, int]  # the number of a prompt, and which of the target's answers to it
# Returns, by baseline, the counts [answers, 2, 2]: the candidate's and the baseline's steps and accepted tokens.
Scorer = Callable[[list[Answer]], Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class Check:
    """A comparison of the candidate with a baseline on some of the prompts."""

    name: str
    baseline: str
    prompts: Sequence[int]
    needs_evidence: bool = True  # or else it fails only if the candidate is shown to be worse


@dataclass(frozen=True)
class _Measurement:
    """What the answers so far say about one check."""

    check: Check
    difference: Difference
    prompts: int
    answers: int
    baseline_accepted: int

    def shows_no_loss(self, tolerance: float) -> bool:
        """Return whether the estimate is within the tolerance, and its lower bound within the margin."""
        small = self.difference.degrees + 1 < SMALL_SAMPLE
        lower, _ = self.difference.bounds(SMALL_SAMPLE_RISK if small else RISK)
        return self.difference.change >= -tolerance and lower >= -MARGIN * tolerance

    def conclude(self, tolerance: float, tests: int) -> Comparison:
        """Return the check's outcome, with a Bonferroni correction for this number of tests."""
        found = self.difference
        p = min(1.0, tests * found.chance_of_loss())
        # One or two prompts can prove nothing to a t-test, however little is left.
        halved = found.candidate - 1 < COLLAPSE * (found.baseline - 1)
        collapsed = halved and self.baseline_accepted >= FEWEST_TO_COLLAPSE
        worse = (p < RISK or collapsed) and found.change < -tolerance
        lower, upper = found.bounds(RISK)
        return Comparison(
            on=self.check.name,
            against=self.check.baseline,
            prompts=self.prompts,
            answers=self.answers,
            candidate=found.candidate,
            released=found.baseline,
            interval=[lower, upper] if math.isfinite(upper) else None,
            p=p,
            worse=worse,
            unproven=self.check.needs_evidence and not worse and not self.shows_no_loss(tolerance),
        )


def schedule(prompts: Sequence[int], most: int) -> list[Answer]:
    """Return the `most` answers to ask of one source, in order. Every prompt is answered before any is again."""
    return [(prompts[place % len(prompts)], place // len(prompts)) for place in range(most if prompts else 0)]


def compare(
    schedules: list[list[Answer]], checks: list[Check], score: Scorer, tolerance: float, in_rounds: bool = True
) -> list[Comparison]:
    """Return the outcome of each check that has anything to count, scoring answers until the verdict is clear.

    `schedules` has the answers of each source, such as a dataset. Without `in_rounds`, all are scored at once.
    """
    longest = max(map(len, schedules))
    tests = len({(check.baseline, tuple(check.prompts)) for check in checks})
    prompt_of: list[int] = []
    counts: dict[str, np.ndarray] = {}
    start = 0
    stop = FIRST_ROUND if in_rounds else longest
    while True:
        answers = [answer for source in schedules for answer in source[start:stop]]
        prompt_of += [prompt for prompt, _ in answers]
        for baseline, scored in score(answers).items():
            counts[baseline] = np.concatenate([counts[baseline], scored]) if start else scored
        found = [_measure(check, np.array(prompt_of), counts[check.baseline]) for check in checks]
        measurements = [measurement for measurement in found if measurement]
        if stop >= longest or _is_clear(measurements, tolerance, tests):
            return [measurement.conclude(tolerance, tests) for measurement in measurements]
        start, stop = stop, stop * GROWTH


def failures(comparisons: list[Comparison]) -> list[Comparison]:
    """Return the comparisons that keep the candidate from release: proven losses first, and the largest first."""
    failed = [comparison for comparison in comparisons if comparison.worse or comparison.unproven]
    return sorted(failed, key=lambda comparison: (not comparison.worse, comparison.candidate / comparison.released))


def _measure(check: Check, prompt_of: np.ndarray, counts: np.ndarray) -> _Measurement | None:
    """Return what the answers so far say, or None if none is long enough to count a step in.

    The unit is the prompt, with the mean of its answers. So more answers remove the luck of the answers, and are
    never taken for more prompts. Only where the prompts are too few for that is the verdict about them alone.
    """
    counted = np.isin(prompt_of, check.prompts) & (counts[:, :, 0] > 0).all(1)
    if not counted.any():
        return None
    counts = counts[counted]
    units = counts
    prompts, places, answers = np.unique(prompt_of[counted], return_inverse=True, return_counts=True)
    if len(prompts) >= FEWEST_PROMPTS or not check.needs_evidence:
        units = np.zeros((len(prompts), 2, 2))
        np.add.at(units, places, counts / answers[places, None, None])
    found = difference(units[:, 0], units[:, 1])
    return _Measurement(check, found, len(prompts), len(counts), int(counts[:, 1, 1].sum()))


def _is_clear(measurements: list[_Measurement], tolerance: float, tests: int) -> bool:
    """Return whether more answers are unlikely to change the verdict."""
    if any(one.difference.bounds(EARLY_RISK / tests)[1] < -tolerance for one in measurements):
        return True
    if not measurements or any(one.conclude(tolerance, tests).worse for one in measurements):
        return False
    return all(one.difference.bounds(EARLY_RISK)[0] >= -tolerance for one in measurements if one.check.needs_evidence)
