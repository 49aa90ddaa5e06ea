"""Steps and accepted tokens, counted in the same way for vLLM and for the prediction.

A generation's acceptance counts are [steps + 1] numbers: its verification steps, and then how many of them accepted
the token at each drafted position. A step counts only if the generation continues for a whole draft after it, since
no later token is known.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

TOLERANCE = 0.02  # between the served and the predicted acceptance length
ROUNDING_TOKENS = 5  # below float32, a few near-ties fall the other way, which is over 2% of a tiny sample
COLLAPSE = 0.5  # acceptance under this share of what was expected has collapsed
FEWEST_TO_COLLAPSE = 10  # expected tokens
RESAMPLES = 2000


def served_counts(accepted: Sequence[int], generated: int, steps: int) -> np.ndarray:
    """Return the acceptance counts of a generation of `generated` tokens, from what was accepted at each step."""
    counts = np.zeros(steps + 1, np.int64)
    position = 0
    for tokens in accepted:
        if position + steps >= generated:
            break
        counts[: tokens + 1] += 1
        position += tokens + 1
    return counts


def predicted_counts(accepted_lengths: np.ndarray, steps: int) -> np.ndarray:
    """Return the acceptance counts that speculative decoding would give.

    `accepted_lengths[i]` is how many tokens would be accepted of a draft made after generated token i.
    """
    accepted = []
    position = 0
    while position < len(accepted_lengths):
        accepted.append(min(int(accepted_lengths[position]), steps))
        position += accepted[-1] + 1
    return served_counts(accepted, len(accepted_lengths), steps)


def steps_and_accepted(accepted_lengths: Sequence[np.ndarray], steps: int) -> np.ndarray:
    """Return [generations, 2]: the steps of each, and the tokens accepted in them, with `steps` drafted at a time."""
    counts = np.array([predicted_counts(lengths, steps) for lengths in accepted_lengths])
    return np.stack([counts[:, 0], counts[:, 1:].sum(1)], 1)


def acceptance_length(counts: np.ndarray) -> np.ndarray:
    """Return the mean tokens that a step yields, with the target's own, from counts [..., generations, steps + 1]."""
    total = counts.sum(-2)
    return 1 + total[..., 1:].sum(-1) / total[..., 0].clip(1)


def bootstrap(counts: np.ndarray) -> np.ndarray:
    """Return the acceptance lengths of bootstrap samples. Whole generations are drawn, since their steps are alike."""
    generator = np.random.default_rng(0)
    draws = (generator.integers(len(counts), size=len(counts)) for _ in range(RESAMPLES))
    return np.array([acceptance_length(counts[draw]) for draw in draws])


def summary(counts: np.ndarray) -> dict[str, Any]:
    """Return the metrics that an evaluation stores for a set of generations."""
    steps, *accepted = counts.sum(0).tolist()
    return {
        "length": float(acceptance_length(counts)),
        "per_position": [count / max(steps, 1) for count in accepted],
        "interval": np.quantile(bootstrap(counts), [0.025, 0.975]).tolist() if len(counts) > 1 else None,
        "prompts": len(counts),
        "steps": steps,
        "accepted": accepted,
    }


def by_category(counts: np.ndarray, categories: list[str]) -> dict[str, Any]:
    """Return the summary of all generations, with that of each category under "categories"."""
    parts = {name: summary(counts[[category == name for category in categories]]) for name in sorted(set(categories))}
    return summary(counts) | {"categories": parts}


def disagreement(served: np.ndarray, predicted: np.ndarray, exact: bool) -> str | None:
    """Return what is wrong if vLLM's counts differ from those of the trainer's forward pass, or else None.

    Unless the precision is `exact`, a few tokens may differ through rounding.
    """
    served_total = served.sum(0)
    predicted_total = predicted.sum(0)
    served_rates = served_total[1:] / max(served_total[0], 1)
    predicted_rates = predicted_total[1:] / max(predicted_total[0], 1)
    expected = acceptance_length(predicted)
    gap = abs(float(acceptance_length(served) - expected))

    is_low = served_rates < COLLAPSE * predicted_rates
    collapsed = np.flatnonzero(is_low & (predicted_total[1:] >= FEWEST_TO_COLLAPSE))
    if len(collapsed):
        finding = f"Position {collapsed[0] + 1} collapses"
    elif gap > TOLERANCE * expected and (exact or gap * served_total[0] > ROUNDING_TOKENS):
        finding = (
            f"The served length, {acceptance_length(served):.3f}, is {gap / expected:.1%} from the "
            f"predicted {expected:.3f}, and {TOLERANCE:.0%} is allowed"
        )
    else:
        return None

    finding += f": vLLM accepted {_listed(served_rates)} by position, where {_listed(predicted_rates)} were predicted"
    # A fault in the first step lowers every later one too, so only the first tells where it lies.
    if abs(served_rates[0] - predicted_rates[0]) > TOLERANCE * predicted_rates[0]:
        return f"{finding}. Check how vLLM reads the draft's d2t, fc, RoPE setting and layer ids."
    return f"{finding}. The first position agrees, so check what one step hands to the next, and its norm."


def clearly_better(one: np.ndarray, other: np.ndarray) -> bool:
    """Return whether one's counts beat the other's, on the same generations, by more than the tolerance and luck."""
    gains = bootstrap(one) / bootstrap(other) - 1  # the fixed seed pairs the draws
    return len(one) >= 4 and gains.mean() > max(TOLERANCE, 3 * gains.std())


def _listed(rates: np.ndarray) -> str:
    return ", ".join(f"{rate:.2f}" for rate in rates)
