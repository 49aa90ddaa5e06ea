"""An experiment: the draft's MLP and head in float8, four fifths of a step's matrix products.

`enable` swaps them into the trainer for this process. Tensors get one scale each.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hs_assets.drafts import decoder, eagle3, losses
from hs_assets.hardware import compiled_on_cuda

Scaled = tuple[Tensor, Tensor]


_USUAL = decoder.MLP.forward, eagle3.distil


def enable() -> None:
    decoder.MLP.forward, eagle3.distil = _mlp, _Distil.apply


def disable() -> None:
    decoder.MLP.forward, eagle3.distil = _USUAL


def _scaled(matrix: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> Scaled:
    """Its rows are padded to a multiple of 16, as the hardware needs."""
    scale = matrix.abs().amax(1).amax().float().clamp(min=1e-20) / torch.finfo(dtype).max
    padded = F.pad(matrix, (0, 0, 0, (len(matrix) + 15) // 16 * 16 - len(matrix)))
    return (padded.float() / scale).to(dtype), scale


def _transposed(matrix: Scaled) -> Scaled:
    return matrix[0].T.contiguous(), matrix[1]


def _product(left: Scaled, right: Scaled) -> Tensor:
    return torch._scaled_mm(left[0], right[0].T, left[1], right[1], out_dtype=torch.bfloat16)


def _gradients(grad: Tensor, x: Scaled, weight: Scaled) -> tuple[Tensor, Tensor]:
    """`x` and `weight` come transposed."""
    small = _scaled(grad, torch.float8_e5m2)  # gradients need range more than precision
    return _product(small, weight)[: len(grad)], _product(_transposed(small), x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        left, right = _scaled(x), _scaled(weight)
        ctx.save_for_backward(*_transposed(left), *_transposed(right))
        return _product(left, right)[: x.shape[0]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, x_scale, weight, weight_scale = ctx.saved_tensors
        return _gradients(grad, (x, x_scale), (weight, weight_scale))


def _mlp(self: decoder.MLP, x: Tensor) -> Tensor:
    gate, up = _Linear.apply(x, self.gate_up.weight).chunk(2, -1)
    return _Linear.apply(F.silu(gate) * up, self.down.weight)


@compiled_on_cuda
def _head(hidden: Tensor, head: Tensor, teacher: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    left, right = _scaled(hidden), _scaled(head)
    loss, d_logits = losses._cross_entropy(_product(left, right)[: len(hidden)], teacher, rows, weights)
    return loss.sum(), *_gradients(d_logits, _transposed(left), _transposed(right))


class _Distil(losses._Distil):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, teacher: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        loss, *ctx.gradients = _head(hidden.detach(), head, teacher, rows, weights)
        return loss
