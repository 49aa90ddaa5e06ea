"""The matrix products of an LM head and of its gradients, for the fused loss."""

import torch
from torch import Tensor

from hs_assets.drafts.layers import float8
from hs_assets.utils.device import compiled_on_cuda


class PlainHead:
    """Multiplies in the precision of its weight, which is [vocabulary, width]."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden @ self.weight.T

    def backward(
        self, d_logits: Tensor, hidden: Tensor, d_hidden: Tensor | None, d_weight: Tensor | None, is_first: bool
    ) -> None:
        """Write a chunk's gradient to `d_hidden`, and add the weight's to `d_weight`. The first chunk overwrites it."""
        if d_hidden is not None:
            torch.mm(d_logits, self.weight, out=d_hidden)
        if d_weight is not None:
            d_weight.addmm_(d_logits.T, hidden, beta=0 if is_first else 1)


class Float8Head(PlainHead):
    """Multiplies in float8. The weight is quantized once for all chunks.

    Its scale is random within a power of two, so that each step rounds it differently. A frozen head would otherwise
    have the same error at every step. The draft would learn to offset that error, and then be served without it.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        margin = torch.rand((), device=weight.device).exp2()
        self._quantized, self._transposed = _quantize_both_ways(weight, margin)

    def logits(self, hidden: Tensor) -> Tensor:
        return _logits(hidden.clone(), self._quantized)  # a view would compile again for each offset

    def backward(
        self, d_logits: Tensor, hidden: Tensor, d_hidden: Tensor | None, d_weight: Tensor | None, is_first: bool
    ) -> None:
        for_hidden, for_weight = _gradients(d_logits, None if d_weight is None else hidden.clone(), self._transposed)
        if d_hidden is not None:
            d_hidden.copy_(for_hidden)
        if d_weight is not None and for_weight is not None:
            (d_weight.copy_ if is_first else d_weight.add_)(for_weight)


@compiled_on_cuda
def _quantize_both_ways(weight: Tensor, margin: Tensor) -> tuple[float8.Quantized, float8.Quantized]:
    quantized = float8.quantize(weight, margin=margin)
    return quantized, float8.transposed(quantized)


@compiled_on_cuda
def _logits(hidden: Tensor, weight: float8.Quantized) -> Tensor:
    return float8.product(float8.quantize(hidden), weight)[: len(hidden)]


@compiled_on_cuda
def _gradients(d_logits: Tensor, hidden: Tensor | None, transposed: float8.Quantized) -> tuple[Tensor, Tensor | None]:
    inputs = None if hidden is None else float8.transposed(float8.quantize(hidden))
    return float8.gradients(d_logits, inputs, transposed)
