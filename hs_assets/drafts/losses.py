"""The losses. Each is a mix of two terms for every drafted token, and says how much of each to take.

The terms are the cross-entropy under the teacher p, whose gradient is that of the KL divergence, and the chance of
rejection, 1 - Σ min(p, q). All arguments and results are [starts, steps], and no gradient flows through the mix.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hs_assets.recipe.draft import DraftSettings

Mix = tuple[Tensor, Tensor | None]


def kl(weights: Tensor, entropy: Tensor, acceptance: Tensor) -> Mix:
    return weights, None


def lk(weights: Tensor, entropy: Tensor, acceptance: Tensor) -> Mix:
    """The LK hybrid. Rejection alone gives a poor draft almost no gradient, so it takes over as acceptance rises."""
    share = torch.exp(-3 * acceptance)
    return weights * share, weights * (1 - share)


def dpace(weights: Tensor, entropy: Tensor, acceptance: Tensor) -> Mix:
    """D-PACE weighs a step by what it adds to the expected length, in place of a fixed decay."""
    valid = weights > 0
    reached = torch.where(valid, 0.5 * torch.exp(-entropy) + 0.5, 1).cumprod(1) * valid
    return weights[:, :1] * reached.flip(1).cumsum(1).flip(1), None


def l1(weights: Tensor, entropy: Tensor, acceptance: Tensor) -> Mix:
    """DSpark's: 0.1 of the cross-entropy and 0.9 of the L1 distance, which is twice the chance of rejection."""
    return 0.1 * weights, 1.8 * weights


@dataclass(frozen=True)
class Loss:
    mix: Callable[[Tensor, Tensor, Tensor], Mix]
    whole: bool = True  # it needs the teacher over the target's whole vocabulary, not just over the draft's
    temperature: float = 1.0  # of the teacher. At 0 it is sure of its first choice.


LOSSES = {"kl": Loss(kl, whole=False), "lk": Loss(lk), "dpace": Loss(dpace, temperature=0), "l1": Loss(l1)}


def objective(settings: DraftSettings, usual: str) -> Loss:
    loss = LOSSES[settings.loss or usual]
    return loss if settings.temperature is None else replace(loss, temperature=settings.temperature)
