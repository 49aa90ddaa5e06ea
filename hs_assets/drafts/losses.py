"""Distillation through the head, without keeping any logits."""

from typing import Any

import torch
from torch import Tensor

from hs_assets.drafts import float8
from hs_assets.hardware import compiled_on_cuda

LOGITS_AT_ONCE = 2**28


def distil(hidden: Tensor, head: Tensor, teacher: Tensor, teacher_rows: Tensor, weights: Tensor) -> Tensor:
    """The sum over rows r of `weights[r]` times the cross-entropy of `hidden[r] @ head.T` under
    `teacher[teacher_rows[r]]`. Its gradient is that of the KL divergence."""
    return _Distil.apply(hidden, head, teacher, teacher_rows, weights)


def distil_in_float8(hidden: Tensor, head: Tensor, teacher: Tensor, teacher_rows: Tensor, weights: Tensor) -> Tensor:
    return _DistilInFloat8.apply(hidden, head, teacher, teacher_rows, weights)


def distil_plainly(hidden: Tensor, head: Tensor, teacher: Tensor, teacher_rows: Tensor, weights: Tensor) -> Tensor:
    """The reference for `distil`."""
    return -(weights * (teacher[teacher_rows] * (hidden @ head.T).float().log_softmax(-1)).sum(-1)).sum()


class _Distil(torch.autograd.Function):
    """Takes the gradient at once, a block of rows at a time, while that block's logits exist."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, teacher: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        blocks = -(-len(hidden) * len(head) // LOGITS_AT_ONCE)
        d_hidden, d_head = torch.empty_like(hidden), torch.empty_like(head)
        losses: list[Tensor] = []
        pieces = (tensor.tensor_split(blocks) for tensor in (hidden, d_hidden, rows, weights))
        for block, d_block, block_rows, block_weights in zip(*pieces, strict=True):
            loss, d_logits = _cross_entropy(block @ head.T, teacher, block_rows.clone(), block_weights.clone())
            torch.mm(d_logits, head, out=d_block)
            d_head.addmm_(d_logits.T, block, beta=1 if losses else 0)
            losses.append(loss)
        ctx.gradients = d_hidden, d_head
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        torch._foreach_mul_(gradients, grad.to(gradients[0].dtype))
        return *gradients, None, None, None


@compiled_on_cuda
def _cross_entropy(logits: Tensor, teacher: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    log_q, p = logits.float().log_softmax(-1), teacher[rows].float()
    return -weights * (p * log_q).sum(-1), (weights[:, None] * (log_q.exp() - p)).to(logits.dtype)


class _DistilInFloat8(_Distil):
    """In one block, so that the head is quantized once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, teacher: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        loss, *ctx.gradients = _float8_head(hidden.detach(), head, teacher, rows, weights)
        return loss


@compiled_on_cuda
def _float8_head(hidden: Tensor, head: Tensor, teacher: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    left, right = float8.scaled(hidden), float8.scaled(head)
    loss, d_logits = _cross_entropy(float8.product(left, right)[: len(hidden)], teacher, rows, weights)
    return loss.sum(), *float8.gradients(d_logits, float8.transposed(left), float8.transposed(right))
