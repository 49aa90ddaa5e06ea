"""Matrix products in float8, with one scale for each tensor. Weights and their updates keep their precision."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Quantized = tuple[Tensor, Tensor]  # a float8 matrix and its scale


def suits(weight: Tensor) -> bool:
    """Return whether the hardware can multiply by this matrix in float8."""
    return not any(size % 16 for size in weight.shape)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.linear` in float8, for bfloat16 tensors. `weight` must be one that `suits` accepts."""
    return _Float8Linear.apply(x, weight)


def quantize(matrix: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, margin: Tensor | float = 1.0) -> Quantized:
    """Return the matrix in float8 and its scale, which is `margin` times the smallest that holds every value.

    Rows are added up to a multiple of 16, as the hardware needs.
    """
    scale = margin * matrix.abs().amax(1).amax().float().clamp(min=1e-20) / torch.finfo(dtype).max
    padded = F.pad(matrix, (0, 0, 0, (len(matrix) + 15) // 16 * 16 - len(matrix)))
    return (padded.float() / scale).to(dtype), scale


def transposed(matrix: Quantized) -> Quantized:
    """Return a contiguous transpose with the same scale."""
    return matrix[0].T.contiguous(), matrix[1]


def product(left: Quantized, right: Quantized) -> Tensor:
    """Return `left @ right.T` in bfloat16."""
    return torch._scaled_mm(left[0], right[0].T, left[1], right[1], out_dtype=torch.bfloat16)


def gradients(grad: Tensor, x: Quantized | None, weight: Quantized) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of a linear layer's input and, given `x`, of its weight. Both must be given transposed."""
    quantized = quantize(grad, torch.float8_e5m2)  # gradients need range more than precision
    d_weight = None if x is None else product(transposed(quantized), x)
    return product(quantized, weight)[: len(grad)], d_weight


class _Float8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        left = quantize(x)
        right = quantize(weight)
        ctx.save_for_backward(*transposed(left), *transposed(right))
        return product(left, right)[: x.shape[0]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, x_scale, weight, weight_scale = ctx.saved_tensors
        return gradients(grad, (x, x_scale), (weight, weight_scale))
