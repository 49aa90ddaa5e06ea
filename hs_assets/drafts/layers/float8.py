"""Matrix products in float8, with one scale for each tensor. Weights and their updates keep their precision."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Scaled = tuple[Tensor, Tensor]


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """For bfloat16 tensors. Both sides of `weight` must be multiples of 16."""
    return _Linear.apply(x, weight)


def scaled(matrix: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> Scaled:
    """Its rows are padded to a multiple of 16, as the hardware needs."""
    scale = matrix.abs().amax(1).amax().float().clamp(min=1e-20) / torch.finfo(dtype).max
    padded = F.pad(matrix, (0, 0, 0, (len(matrix) + 15) // 16 * 16 - len(matrix)))
    return (padded.float() / scale).to(dtype), scale


def transposed(matrix: Scaled) -> Scaled:
    return matrix[0].T.contiguous(), matrix[1]


def product(left: Scaled, right: Scaled) -> Tensor:
    return torch._scaled_mm(left[0], right[0].T, left[1], right[1], out_dtype=torch.bfloat16)


def gradients(grad: Tensor, x: Scaled, weight: Scaled) -> tuple[Tensor, Tensor]:
    """`x` and `weight` come transposed."""
    small = scaled(grad, torch.float8_e5m2)  # gradients need range more than precision
    return product(small, weight)[: len(grad)], product(transposed(small), x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        left, right = scaled(x), scaled(weight)
        ctx.save_for_backward(*transposed(left), *transposed(right))
        return product(left, right)[: x.shape[0]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, x_scale, weight, weight_scale = ctx.saved_tensors
        return gradients(grad, (x, x_scale), (weight, weight_scale))
