"""Muon's update: a matrix's Nesterov momentum, orthogonalized by the Newton-Schulz iteration.

`torch.optim.Muon` is not used, for two reasons of speed. It orthogonalizes each matrix whole, where the iteration here
runs on the small Gram matrices of its blocks. And it cannot fuse gradient clipping, the float32 master weights and the
cast back into compiled kernels. A test compares the two on small matrices.
"""

import math

import torch
from torch import Tensor

from hs_assets.utils.device import compiled_on_cuda

MOMENTUM = 0.9
MAX_BLOCK_ROWS = 1024  # the iteration's cost grows with a block's shorter side
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_ROUNDS = (2, 3)  # five steps. Rounding errors grow with each, until the Gram matrix is computed anew
UPDATE_RMS = 0.2  # that of AdamW's updates, so that one learning rate serves both


def update(
    weight: Tensor, gradient: Tensor, master: Tensor, momentum: Tensor, clip: Tensor, rates: Tensor, shape: torch.Size
) -> None:
    """Take one step on a matrix of this shape. `rates` holds the learning rate and the weight decay.

    The tensors are flat, so that one compiled kernel serves all shapes.
    """
    direction = orthogonalize(_nesterov(gradient, momentum, clip).view(shape))
    _apply_update(weight, master, direction.flatten(), *rates)


@compiled_on_cuda
def _nesterov(gradient: Tensor, momentum: Tensor, clip: Tensor) -> Tensor:
    """Update the momentum with the clipped gradient, and return the Nesterov direction."""
    clipped = gradient.float() * clip
    return clipped.lerp(momentum.lerp_(clipped, 1 - MOMENTUM), MOMENTUM).to(gradient.dtype)


@compiled_on_cuda
def _apply_update(weight: Tensor, master: Tensor, direction: Tensor, lr: Tensor, decay: Tensor) -> None:
    weight.copy_(master.sub_(lr * (direction.float() + decay * master)))


def orthogonalize(matrix: Tensor) -> Tensor:
    """Return the matrix orthogonalized in equal blocks along its shorter side, and scaled to `UPDATE_RMS`."""
    is_tall = len(matrix) > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    rows = len(wide)
    block_count = next(count for count in range(math.ceil(rows / MAX_BLOCK_ROWS), rows + 1) if rows % count == 0)
    blocks = wide.unflatten(0, (block_count, -1))
    blocks = _normalized(blocks)
    for steps in NEWTON_SCHULZ_ROUNDS:
        blocks = _newton_schulz(blocks @ blocks.mT, steps) @ blocks
    result = blocks.flatten(0, 1).to(matrix.dtype) * (UPDATE_RMS * wide.shape[1] ** 0.5)
    return result.T if is_tall else result


def _normalized(blocks: Tensor) -> Tensor:
    """Return blocks of norm one. On a GPU they are float16, since a Gram matrix needs more digits than bfloat16 has."""
    norms = torch.linalg.vector_norm(blocks, dim=(1, 2), keepdim=True, dtype=torch.float32).clamp(min=1e-20)
    out = torch.empty_like(blocks, dtype=torch.float16 if blocks.is_cuda else torch.float32)
    return torch.div(blocks, norms, out=out)


def _newton_schulz(gram: Tensor, steps: int) -> Tensor:
    """Return the matrices that take blocks through these steps of the iteration, given their Gram matrices.

    A step multiplies a block by a polynomial of its Gram matrix, so the steps can be composed without the block.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor if steps == 1 else _newton_schulz(factor @ gram @ factor, steps - 1) @ factor
