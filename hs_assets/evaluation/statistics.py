"""Steps and accepted tokens, counted in one way for vLLM and for the prediction.

A tally is [steps + 1] numbers for one generation: its steps, then how many of them got as far as each position.
A step counts only if the generation runs on for a whole draft after it, since no later token is known.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

TOLERANCE = 0.02
ROUNDING_TOKENS = 5  # below float32, a few near-ties fall the other way, which is over 2% of a tiny sample
COLLAPSE = 0.5
FEWEST_TO_COLLAPSE = 10
RESAMPLES = 2000


def served_tally(accepted: Sequence[int], generated: int, steps: int) -> np.ndarray:
    """From what vLLM accepted at each step."""
    tally, place = np.zeros(steps + 1, np.int64), 0
    for count in accepted:
        if place + steps >= generated:
            break
        tally[: count + 1] += 1
        place += count + 1
    return tally


def predicted_tally(runs: np.ndarray, steps: int) -> np.ndarray:
    """`runs[i]` is how many tokens would be accepted of a draft made after generated token i."""
    accepted, place = [], 0
    while place < len(runs):
        accepted.append(min(int(runs[place]), steps))
        place += accepted[-1] + 1
    return served_tally(accepted, len(runs), steps)


def steps_and_accepted(runs: Sequence[np.ndarray], steps: int) -> np.ndarray:
    """Return [generations, 2]: the steps of each, and the tokens accepted in them, with `steps` drafted at a time."""
    tallies = np.array([predicted_tally(accepted, steps) for accepted in runs])
    return np.stack([tallies[:, 0], tallies[:, 1:].sum(1)], 1)


def mean_length(tallies: np.ndarray) -> np.ndarray:
    """Of [..., generations, steps + 1]: the tokens that one step yields, the target's own included."""
    total = tallies.sum(-2)
    return 1 + total[..., 1:].sum(-1) / total[..., 0].clip(1)


def resampled(tallies: np.ndarray) -> np.ndarray:
    """Mean lengths of bootstrap samples. Whole generations are drawn, because the steps of one are alike."""
    generator = np.random.default_rng(0)
    draws = (generator.integers(len(tallies), size=len(tallies)) for _ in range(RESAMPLES))
    return np.array([mean_length(tallies[draw]) for draw in draws])


def summary(tallies: np.ndarray) -> dict[str, Any]:
    steps, *accepted = tallies.sum(0).tolist()
    return {
        "length": float(mean_length(tallies)),
        "per_position": [count / max(steps, 1) for count in accepted],
        "interval": np.quantile(resampled(tallies), [0.025, 0.975]).tolist() if len(tallies) > 1 else None,
        "prompts": len(tallies),
        "steps": steps,
        "accepted": accepted,
    }


def by_category(tallies: np.ndarray, categories: list[str]) -> dict[str, Any]:
    own = {name: summary(tallies[[category == name for category in categories]]) for name in sorted(set(categories))}
    return summary(tallies) | {"categories": own}


def disagreement(served: np.ndarray, predicted: np.ndarray, exact: bool) -> str | None:
    """What is wrong, if vLLM did not do what the trainer's forward pass does."""
    got, due = served.sum(0), predicted.sum(0)
    got_shares, due_shares = got[1:] / max(got[0], 1), due[1:] / max(due[0], 1)
    shares = f"vLLM accepted {_listed(got_shares)} by position, where {_listed(due_shares)} were predicted"
    gap = float(mean_length(served) - mean_length(predicted))
    if len(collapsed := np.flatnonzero((got_shares < COLLAPSE * due_shares) & (due[1:] >= FEWEST_TO_COLLAPSE))):
        finding = f"Position {collapsed[0] + 1} collapses"
    elif abs(gap) > TOLERANCE * mean_length(predicted) and (exact or abs(gap) * got[0] > ROUNDING_TOKENS):
        finding = (
            f"The served length, {mean_length(served):.3f}, is {abs(gap) / mean_length(predicted):.1%} from the "
            f"predicted {mean_length(predicted):.3f}, and {TOLERANCE:.0%} is allowed"
        )
    else:
        return None
    # A fault in the first step lowers every later one too, so only the first tells where it lies.
    if abs(got_shares[0] - due_shares[0]) > TOLERANCE * due_shares[0]:
        return f"{finding}: {shares}. Check how vLLM reads the draft's d2t, fc, RoPE setting and layer ids."
    return f"{finding}: {shares}. The first position agrees, so check what one step hands to the next, and its norm."


def clearly_better(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether tallies of the same generations differ by more than the tolerance, and by more than luck."""
    gains = resampled(one) / resampled(other) - 1  # the seed pairs the draws
    return len(one) >= 4 and gains.mean() > max(TOLERANCE, 3 * gains.std())


def _listed(shares: np.ndarray) -> str:
    return ", ".join(f"{share:.2f}" for share in shares)
