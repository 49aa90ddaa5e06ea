"""The teacher, and a loss taken through the draft's head without keeping any logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hs_assets.drafts.layers import float8
from hs_assets.drafts.losses import Loss
from hs_assets.target.weights import Head
from hs_assets.utils.device import compiled_on_cuda

LOGITS_AT_ONCE = {True: 2**28, False: 2**22}  # on a GPU, and on a CPU, where fresh pages cost more than the sums

Term = tuple[Tensor, Tensor]  # [starts, steps, width] and [vocabulary, width]: their product adds to the logits


class Teacher(nn.Module):
    """The target's distribution over the draft's vocabulary, from its last states.

    For a loss that needs it whole, the rows sum to less than 1: a token that the draft lacks is a rejection.
    """

    weight: Tensor
    bias: Tensor | None
    columns: Tensor | None

    def __init__(self, head: Head, vocabulary: Tensor, loss: Loss) -> None:
        super().__init__()
        reduced = len(vocabulary) < len(head.weight)
        if reduced and not loss.whole:
            head = head.select(vocabulary.cpu(), head.weight.device, head.weight.dtype)
        self._form, self._temperature = (head.scale, head.soft_cap), loss.temperature
        self.register_buffer("weight", head.weight, persistent=False)
        self.register_buffer("bias", head.bias, persistent=False)
        self.register_buffer("columns", vocabulary if reduced and loss.whole else None, persistent=False)

    @torch.no_grad()
    def forward(self, states: Tensor, rows: Tensor) -> Tensor:
        blocks = rows.tensor_split(_blocks(rows, len(self.weight)))
        if len(blocks) == 1:
            return self._teach(states, rows)
        result = states.new_empty(len(rows), len(self.weight if self.columns is None else self.columns))
        for block, own in zip(blocks, result.tensor_split(len(blocks)), strict=True):
            own.copy_(self._teach(states, block.clone()))
        return result

    @compiled_on_cuda
    def _teach(self, states: Tensor, rows: Tensor) -> Tensor:
        logits = Head(self.weight, self.bias, *self._form)(states[rows, -1])
        if not self._temperature:
            # In bfloat16 the largest logits often tie. Greedy decoding takes the first of them alone.
            tokens = torch.arange(logits.shape[-1], device=logits.device) if self.columns is None else self.columns
            return (tokens == logits.argmax(-1, keepdim=True)).to(states.dtype)
        kept = logits if self.columns is None else logits[:, self.columns]
        total = (logits / self._temperature).logsumexp(-1, keepdim=True)
        return (kept / self._temperature - total).exp().to(states.dtype)


def distil(
    terms: Sequence[Term], teacher: Tensor, rows: Tensor, weights: Tensor, loss: Loss, in_float8: bool = False
) -> tuple[Tensor, Tensor]:
    """The summed loss of each drafted token against its row of the teacher, and each one's chance of acceptance.

    `rows` and `weights` are [starts, steps]. The chances are given only for a loss that has the whole teacher.
    """
    function = _DistilInFloat8 if in_float8 else _Distil
    return function.apply(teacher, rows, weights, loss, *(tensor for term in terms for tensor in term))


def distil_plainly(
    terms: Sequence[Term], teacher: Tensor, rows: Tensor, weights: Tensor, loss: Loss
) -> tuple[Tensor, Tensor]:
    """The reference for `distil`."""
    log_q, p = torch.stack([hidden @ head.T for hidden, head in terms]).sum(0).float().log_softmax(-1), teacher[rows]
    entropy, acceptance = -(p * log_q).sum(-1), torch.minimum(p, log_q.exp()).sum(-1)
    first, second = loss.mix(weights, entropy.detach(), acceptance.detach())
    return (first * entropy + (0 if second is None else second) * (1 - acceptance)).sum(), acceptance.detach()


def choose(terms: Sequence[Term]) -> Tensor:
    """[starts, steps]: the most likely token, as a row of the head."""
    count = _blocks(terms[0][0][..., 0], len(terms[0][1]))
    pieces = zip(*(hidden.tensor_split(count) for hidden, _ in terms), strict=True)
    return torch.cat([_logits(own, [head for _, head in terms]).argmax(-1) for own in pieces]).view_as(
        terms[0][0][..., 0]
    )


def _logits(inputs: Sequence[Tensor], heads: Sequence[Tensor]) -> Tensor:
    logits = inputs[0].flatten(0, -2) @ heads[0].T
    for hidden, head in zip(inputs[1:], heads[1:], strict=True):
        logits.addmm_(hidden.flatten(0, -2), head.T)
    return logits


def _blocks(tokens: Tensor, width: int) -> int:
    return max(1, -(-tokens.numel() * width // LOGITS_AT_ONCE[tokens.is_cuda]))


class _Distil(torch.autograd.Function):
    """Takes the gradient at once, a block of rows at a time, while that block's logits exist."""

    @staticmethod
    def forward(ctx: Any, teacher: Tensor, rows: Tensor, weights: Tensor, loss: Loss, *terms: Tensor) -> Any:
        needed = zip(terms, ctx.needs_input_grad[4:], strict=True)
        ctx.gradients = [tensor.new_empty(tensor.shape) if need else None for tensor, need in needed]
        results: list[tuple[Tensor, Tensor]] = []
        size = max(1, -(-len(rows) // _blocks(rows, teacher.shape[1])))
        for start in range(0, max(1, len(rows)), size):
            block = slice(start, start + size)
            inputs = [hidden[block].flatten(0, 1) for hidden in terms[::2]]
            logits = _logits(inputs, terms[1::2])
            values, acceptance, d_logits = _judge(logits, teacher, rows[block].clone(), weights[block].clone(), loss)
            for hidden, head, d_hidden, d_head in zip(
                inputs, terms[1::2], ctx.gradients[::2], ctx.gradients[1::2], strict=True
            ):
                if d_hidden is not None:
                    torch.mm(d_logits, head, out=d_hidden[block].flatten(0, 1))
                if d_head is not None:
                    d_head.addmm_(d_logits.T, hidden, beta=1 if results else 0)
            results.append((values, acceptance))
        values, acceptance = map(torch.cat, zip(*results, strict=True))
        ctx.mark_non_differentiable(acceptance)
        return values.sum(), acceptance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(grad)
        return None, None, None, None, *gradients


@compiled_on_cuda
def _judge(logits: Tensor, teacher: Tensor, rows: Tensor, weights: Tensor, loss: Loss) -> tuple[Tensor, ...]:
    """Each token's loss and acceptance, and the gradient of the losses' sum."""
    log_q, p = logits.float().log_softmax(-1), teacher[rows.flatten()].float()
    q, entropy = log_q.exp(), -(p * log_q).sum(-1).view_as(weights)
    acceptance = torch.minimum(p, q).sum(-1).view_as(weights) if loss.whole else torch.zeros_like(entropy)
    first, second = loss.mix(weights, entropy, acceptance)
    values = first * entropy
    gradient = first.reshape(-1, 1) * ((q * p.sum(-1, keepdim=True) if loss.whole else q) - p)
    if second is not None:
        short = q * (q <= p)
        values = values + second * (1 - acceptance)
        gradient = gradient + second.reshape(-1, 1) * (q * short.sum(-1, keepdim=True) - short)
    return values, acceptance, gradient.to(logits.dtype)


class _DistilInFloat8(_Distil):
    """For one term, and in one block, so that the head is quantized once."""

    @staticmethod
    def forward(ctx: Any, teacher: Tensor, rows: Tensor, weights: Tensor, loss: Loss, *terms: Tensor) -> Any:
        hidden, head = terms
        total, acceptance, d_hidden, d_head = _float8_head(hidden.detach(), head, teacher, rows, weights, loss)
        ctx.gradients = [d_hidden.view_as(hidden), d_head]
        ctx.mark_non_differentiable(acceptance)
        return total, acceptance


@compiled_on_cuda
def _float8_head(
    hidden: Tensor, head: Tensor, teacher: Tensor, rows: Tensor, weights: Tensor, loss: Loss
) -> tuple[Tensor, ...]:
    left, right = float8.scaled(hidden.flatten(0, 1)), float8.scaled(head)
    values, acceptance, d_logits = _judge(float8.product(left, right)[: rows.numel()], teacher, rows, weights, loss)
    return values.sum(), acceptance, *float8.gradients(d_logits, float8.transposed(left), float8.transposed(right))
