"""The losses. Each is a weighted sum of two terms for every drafted token, and a function here returns the weights.

With the teacher's distribution p and the draft's q, the terms are the cross-entropy, whose gradient is that of the KL
divergence, and the probability of rejection, 1 - Σ min(p, q). All arguments and results are [starts, steps]. No
gradient flows through the weights.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hs_assets.recipe.draft import DraftSettings

TermWeights = tuple[Tensor, Tensor | None]  # of the cross-entropy, and of the rejection if the loss has that term


def kl(weights: Tensor, cross_entropy: Tensor, acceptance: Tensor) -> TermWeights:
    """Return the weights of the KL divergence, which is the cross-entropy alone."""
    return weights, None


def lk(weights: Tensor, cross_entropy: Tensor, acceptance: Tensor) -> TermWeights:
    """Return the weights of the hybrid LK loss, which shifts from cross-entropy to rejection as acceptance rises.

    The rejection term alone would give a poor draft almost no gradient.
    """
    share = torch.exp(-3 * acceptance)
    return weights * share, weights * (1 - share)


def dpace(weights: Tensor, cross_entropy: Tensor, acceptance: Tensor) -> TermWeights:
    """Return the weights of D-PACE: what each step adds to the expected acceptance length, not a fixed decay."""
    valid = weights > 0
    reached = torch.where(valid, 0.5 * torch.exp(-cross_entropy) + 0.5, 1).cumprod(1) * valid
    return weights[:, :1] * reached.flip(1).cumsum(1).flip(1), None


def l1(weights: Tensor, cross_entropy: Tensor, acceptance: Tensor) -> TermWeights:
    """Return DSpark's weights: 0.1 of the cross-entropy and 0.9 of the L1 distance, which is twice the rejection."""
    return 0.1 * weights, 1.8 * weights


@dataclass(frozen=True)
class Loss:
    """A loss, and what it needs from the teacher."""

    term_weights: Callable[[Tensor, Tensor, Tensor], TermWeights]
    full_softmax: bool = True  # the teacher is normalized over the target's vocabulary, not over the draft's
    temperature: float = 1.0  # of the teacher. At 0 it is greedy.


LOSSES = {"kl": Loss(kl, full_softmax=False), "lk": Loss(lk), "dpace": Loss(dpace, temperature=0), "l1": Loss(l1)}


def choose_loss(settings: DraftSettings, default: Loss) -> Loss:
    """Return the recipe's loss, or else the method's `default`, at the recipe's temperature if it gives one."""
    loss = LOSSES[settings.loss] if settings.loss else default
    return loss if settings.temperature is None else replace(loss, temperature=settings.temperature)
