"""Muon's update: a matrix's momentum with its singular values evened out."""

import torch
from torch import Tensor

from hs_assets.utils.device import compiled_on_cuda

MOMENTUM, DECAY = 0.9, 0.1
SIDE = 1024  # The cost grows with a block's shorter side. Whole, an 8B target's draft would train a third slower.
QUINTIC, ROUNDS = (3.4445, -4.775, 2.0315), 5
SIZE = 0.2  # the root mean square of AdamW's updates, so that one learning rate serves both


def update(
    weight: Tensor, gradient: Tensor, master: Tensor, momentum: Tensor, clip: Tensor, rate: Tensor, shape: torch.Size
) -> None:
    """The tensors are flat, so that one compiled kernel serves every matrix."""
    _descend(weight, master, orthogonal(_look_ahead(gradient, momentum, clip).view(shape)).flatten(), rate)


@compiled_on_cuda
def _look_ahead(gradient: Tensor, momentum: Tensor, clip: Tensor) -> Tensor:
    clipped = gradient.float() * clip
    return clipped.lerp(momentum.lerp_(clipped, 1 - MOMENTUM), MOMENTUM).to(gradient.dtype)


@compiled_on_cuda
def _descend(weight: Tensor, master: Tensor, direction: Tensor, rate: Tensor) -> None:
    weight.copy_(master.sub_(rate * (direction.float() + DECAY * master)))


def orthogonal(ahead: Tensor) -> Tensor:
    """What to take from a matrix for each unit of the learning rate."""
    wide = ahead.T if len(ahead) > ahead.shape[1] else ahead
    count = next(n for n in range(-(-len(wide) // SIDE), len(wide) + 1) if len(wide) % n == 0)
    blocks = wide.unflatten(0, (count, -1))
    blocks = blocks / torch.linalg.vector_norm(blocks, dim=(1, 2), keepdim=True).clamp(min=1e-20)
    first, second, third = QUINTIC
    for _ in range(ROUNDS):  # Newton-Schulz
        gram = blocks @ blocks.mT
        blocks = torch.baddbmm(blocks, torch.baddbmm(gram, gram, gram, beta=second, alpha=third), blocks, beta=first)
    even = blocks.flatten(0, 1) * (SIZE * wide.shape[1] ** 0.5)
    return even if wide is ahead else even.T
