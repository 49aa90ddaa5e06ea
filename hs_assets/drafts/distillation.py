"""The teacher's distribution, and a distillation loss that is fused with the LM head so that no logits are kept."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hs_assets.drafts.layers import float8
from hs_assets.drafts.layers.head_products import Float8Head, PlainHead
from hs_assets.drafts.losses import Loss
from hs_assets.target.weights import Head
from hs_assets.utils.device import compiled_on_cuda

# The most logits that exist at a time. On a CPU, allocating fresh pages costs more than the arithmetic.
MAX_GPU_LOGITS = 2**28
MAX_CPU_LOGITS = 2**22

# Hidden states [starts, steps, width] and a head [vocabulary, width]. The logits are the sum of the terms' products.
LogitTerm = tuple[Tensor, Tensor]
LogitReader = Callable[[Tensor], None]


class Teacher(nn.Module):
    """Computes the target's distribution over the draft's vocabulary from the target's final hidden states.

    If the loss needs the full softmax, a row sums to less than 1, because a token that the draft lacks is a rejection.
    """

    weight: Tensor
    bias: Tensor | None
    columns: Tensor | None  # of the full softmax that the draft's vocabulary keeps, unless it keeps them all

    def __init__(self, head: Head, vocabulary: Tensor, loss: Loss) -> None:
        super().__init__()
        reduced = len(vocabulary) < len(head.weight)
        if reduced and not loss.full_softmax:
            head = head.select(vocabulary.cpu(), head.weight.device, head.weight.dtype)
        self._scale_and_cap = (head.scale, head.soft_cap)
        self._temperature = loss.temperature
        self.register_buffer("weight", head.weight, persistent=False)
        self.register_buffer("bias", head.bias, persistent=False)
        self.register_buffer("columns", vocabulary if reduced and loss.full_softmax else None, persistent=False)

    @torch.no_grad()
    def forward(self, states: Tensor, rows: Tensor) -> Tensor:
        """Return the distribution at each of these rows of the states, as [rows, draft vocabulary]."""
        chunks = rows.tensor_split(_chunk_count(rows, len(self.weight)))
        if len(chunks) == 1:
            return self._probabilities(states, rows)
        result = states.new_empty(len(rows), len(self.weight if self.columns is None else self.columns))
        for chunk, destination in zip(chunks, result.tensor_split(len(chunks)), strict=True):
            destination.copy_(self._probabilities(states, chunk.clone()))
        return result

    @compiled_on_cuda
    def _probabilities(self, states: Tensor, rows: Tensor) -> Tensor:
        logits = Head(self.weight, self.bias, *self._scale_and_cap)(states[rows, -1])
        if not self._temperature:
            # In bfloat16 the largest logits often tie. Greedy decoding takes only the first of them.
            tokens = torch.arange(logits.shape[-1], device=logits.device) if self.columns is None else self.columns
            return (tokens == logits.argmax(-1, keepdim=True)).to(states.dtype)
        kept = logits if self.columns is None else logits[:, self.columns]
        total = (logits / self._temperature).logsumexp(-1, keepdim=True)
        return (kept / self._temperature - total).exp().to(states.dtype)


def distillation_loss(
    terms: Sequence[LogitTerm],
    teacher: Tensor,
    rows: Tensor,
    weights: Tensor,
    loss: Loss,
    in_float8: bool = False,
    on_logits: LogitReader | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the summed loss of the drafted tokens, and each token's probability of acceptance.

    `rows` says which row of `teacher` is each token's label. It and `weights` are [starts, steps]. The probabilities
    are zero unless the loss uses the full softmax. `in_float8` applies to the first term. `on_logits` is given each
    chunk of logits.
    """
    tensors = (tensor for term in terms for tensor in term)
    return _FusedLoss.apply(teacher, rows, weights, loss, in_float8, on_logits, *tensors)


def reference_distillation_loss(
    terms: Sequence[LogitTerm], teacher: Tensor, rows: Tensor, weights: Tensor, loss: Loss
) -> tuple[Tensor, Tensor]:
    """Compute `distillation_loss` with plain autograd, as a reference for the fused version."""
    log_q = torch.stack([hidden @ head.T for hidden, head in terms]).sum(0).float().log_softmax(-1)
    p = teacher[rows]
    cross_entropy = -(p * log_q).sum(-1)
    acceptance = torch.minimum(p, log_q.exp()).sum(-1)
    cross_entropy_weight, rejection_weight = loss.term_weights(weights, cross_entropy.detach(), acceptance.detach())
    values = cross_entropy_weight * cross_entropy
    if rejection_weight is not None:
        values = values + rejection_weight * (1 - acceptance)
    return values.sum(), acceptance.detach()


def greedy_tokens(terms: Sequence[LogitTerm]) -> Tensor:
    """Return the most likely token of each step, as [starts, steps] indices into the draft's vocabulary."""
    return torch.cat([logits.argmax(-1) for logits in logit_chunks(terms)]).view(terms[0][0].shape[:-1])


def logit_chunks(terms: Sequence[LogitTerm]) -> Iterator[Tensor]:
    """Yield the logits of all steps in order, as [steps of some starts, draft vocabulary]."""
    heads = [PlainHead(head) for _, head in terms]
    count = _chunk_count(terms[0][0][..., 0], len(heads[0].weight))
    for inputs in zip(*(hidden.tensor_split(count) for hidden, _ in terms), strict=True):
        yield _logits(inputs, heads)


def _logits(inputs: Sequence[Tensor], heads: Sequence[PlainHead]) -> Tensor:
    logits = heads[0].logits(inputs[0].flatten(0, -2))
    for hidden, head in zip(inputs[1:], heads[1:], strict=True):
        logits.addmm_(hidden.flatten(0, -2), head.weight.T)
    return logits


def _chunk_count(tokens: Tensor, vocabulary_size: int) -> int:
    """Return the number of chunks in which to compute the logits of these tokens."""
    max_logits = MAX_GPU_LOGITS if tokens.is_cuda else MAX_CPU_LOGITS
    return max(1, math.ceil(tokens.numel() * vocabulary_size / max_logits))


class _FusedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, one chunk of rows at a time, while that chunk's logits exist."""

    @staticmethod
    def forward(
        ctx: Any,
        teacher: Tensor,
        rows: Tensor,
        weights: Tensor,
        loss: Loss,
        in_float8: bool,
        on_logits: Any,
        *terms: Tensor,
    ) -> Any:
        """`terms` alternates between hidden states and their heads."""
        terms = tuple(tensor.detach() for tensor in terms)
        needed = zip(terms, ctx.needs_input_grad[6:], strict=True)
        ctx.gradients = [tensor.new_empty(tensor.shape) if need else None for tensor, need in needed]
        first_head = Float8Head(terms[1]) if in_float8 and float8.suits(terms[1]) else PlainHead(terms[1])
        heads = [first_head, *map(PlainHead, terms[3::2])]
        results: list[tuple[Tensor, Tensor]] = []
        size = max(1, math.ceil(len(rows) / _chunk_count(rows, teacher.shape[1])))
        for start in range(0, max(1, len(rows)), size):
            chunk = slice(start, start + size)
            inputs = [hidden[chunk].flatten(0, 1) for hidden in terms[::2]]
            logits = _logits(inputs, heads)
            if on_logits:
                on_logits(logits)
            values, acceptance, d_logits = _loss_and_gradient(
                logits, teacher, rows[chunk].clone(), weights[chunk].clone(), loss
            )
            for hidden, head, d_hidden, d_head in zip(
                inputs, heads, ctx.gradients[::2], ctx.gradients[1::2], strict=True
            ):
                d_chunk = None if d_hidden is None else d_hidden[chunk].flatten(0, 1)
                head.backward(d_logits, hidden, d_chunk, d_head, is_first=not results)
            results.append((values, acceptance))
        values, acceptance = map(torch.cat, zip(*results, strict=True))
        ctx.mark_non_differentiable(acceptance)
        return values.sum(), acceptance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(grad)
        return None, None, None, None, None, None, *gradients


@compiled_on_cuda
def _loss_and_gradient(
    logits: Tensor, teacher: Tensor, rows: Tensor, weights: Tensor, loss: Loss
) -> tuple[Tensor, ...]:
    """Return each token's loss and probability of acceptance, and the gradient of the summed loss for the logits."""
    log_q = logits.float().log_softmax(-1)
    p = teacher[rows.flatten()].float()
    q = log_q.exp()
    cross_entropy = -(p * log_q).sum(-1).view_as(weights)
    acceptance = torch.minimum(p, q).sum(-1).view_as(weights) if loss.full_softmax else torch.zeros_like(cross_entropy)
    cross_entropy_weight, rejection_weight = loss.term_weights(weights, cross_entropy, acceptance)
    values = cross_entropy_weight * cross_entropy
    gradient = cross_entropy_weight.reshape(-1, 1) * ((q * p.sum(-1, keepdim=True) if loss.full_softmax else q) - p)
    if rejection_weight is not None:
        q_below_p = q * (q <= p)
        values = values + rejection_weight * (1 - acceptance)
        gradient = gradient + rejection_weight.reshape(-1, 1) * (q * q_below_p.sum(-1, keepdim=True) - q_below_p)
    return values, acceptance, gradient.to(logits.dtype)
