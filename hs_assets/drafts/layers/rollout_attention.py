"""Attention for rollouts. As in a server, a step sees the conversation up to its row and its rollout's steps so far.

Queries are [rollouts, heads, head_dim]. `context` holds the conversations' keys and values, as
[tokens, kv_heads, head_dim]. `drafted` holds those of each step after the first, as [rollouts, kv_heads, head_dim].
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hs_assets.drafts.layers.rollout import Rollouts
from hs_assets.utils.device import compiled_on_cuda, has_flash_attention

KeysValues = tuple[Tensor, Tensor]


def attend(
    query: Tensor, context: KeysValues, drafted: list[KeysValues], rollouts: Rollouts, window: int | None = None
) -> Tensor:
    """Return the attention output of one step, computed with flash attention where the device has it.

    With a sliding `window`, the step sees only that many positions, counting its own.
    """
    context_window = window - len(drafted) if window else None
    if window:
        drafted = drafted[-window:]
    sees_context = context_window is None or context_window > 0
    if not (sees_context and has_flash_attention(query.device, query.dtype)):
        return reference_attention(query, context, drafted, rollouts, context_window)
    limits = {"window_size_left": context_window - 1, "window_size_right": 0} if context_window else {}
    return _FlashAttention.apply(query, rollouts, limits, *context, *(tensor for pair in drafted for tensor in pair))


def reference_attention(
    query: Tensor, context: KeysValues, drafted: list[KeysValues], rollouts: Rollouts, context_window: int | None = None
) -> Tensor:
    """Compute `attend` with one masked softmax for each conversation. This is the reference, and the path for CPUs."""
    bounds = np.array(rollouts.key_bounds.tolist())
    lengths = np.diff(bounds).tolist()
    counts = np.diff(np.searchsorted(rollouts.host_rows, bounds)).tolist()  # each conversation's rollouts
    # For each conversation: the keys (or values) of its tokens, followed by those of each drafted step.
    keys, values = (
        map(torch.cat, zip(tokens.split(lengths), *(step.split(counts) for step in steps), strict=True))
        for tokens, *steps in zip(context, *drafted, strict=True)
    )
    starts = rollouts.positions[rollouts.rows].split(counts)
    outputs = []
    for length, positions, *tensors in zip(lengths, starts, query.split(counts), keys, values, strict=True):
        causal = torch.arange(length, device=query.device) <= positions[:, None]
        if context_window is not None:
            causal &= torch.arange(length, device=query.device) > positions[:, None] - context_window
        same_rollout = positions[:, None] == positions
        mask = torch.cat([causal, *[same_rollout] * len(drafted)], 1)
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in tensors)
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1))
    return torch.cat(outputs)


class _FlashAttention(torch.autograd.Function):
    """Runs flash attention over the context, and merges in the drafted steps' keys by their log-sum-exp (lse).

    Given the merged output and lse, flash attention's backward pass returns exactly the context's share of the
    merged softmax's gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, rollouts: Rollouts, limits: Any, keys: Tensor, values: Tensor, *drafted: Tensor
    ) -> Tensor:
        ctx.rollouts = rollouts
        ctx.limits = limits
        output, lse, *ctx.rng, _ = torch.ops.aten._flash_attention_forward(
            _add_gaps(query, rollouts), keys, values, *_flash_arguments(rollouts), False, **limits
        )
        output, lse = _remove_gaps(output, rollouts), _remove_gaps(lse.T.contiguous(), rollouts)
        for key, value in zip(drafted[::2], drafted[1::2], strict=True):
            output, lse = _merge(query.detach(), key.detach(), value.detach(), output, lse)
        ctx.save_for_backward(query, keys, values, output, lse, *drafted)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, output, lse, *drafted = (tensor.detach() for tensor in ctx.saved_tensors)
        rollouts = ctx.rollouts
        grad = grad.contiguous()
        d_query, *d_pairs = torch.ops.aten._flash_attention_backward(
            _add_gaps(grad, rollouts),
            _add_gaps(query, rollouts),
            keys,
            values,
            _add_gaps(output, rollouts),
            _add_gaps(lse, rollouts, torch.inf).T.contiguous(),  # a gap attends to nothing
            *_flash_arguments(rollouts),
            *ctx.rng,
            **ctx.limits,
        )
        d_query = _remove_gaps(d_query, rollouts)
        for key, value in zip(drafted[::2], drafted[1::2], strict=True):
            d_query, *d_pair = _merge_backward(grad, d_query, query, key, value, output, lse)
            d_pairs += d_pair
        return d_query, None, None, *d_pairs


def _flash_arguments(rollouts: Rollouts) -> tuple[Any, ...]:
    """Return the arguments cum_seq_q, cum_seq_k, max_q, max_k, dropout_p and is_causal."""
    return rollouts.query_bounds, rollouts.key_bounds, rollouts.max_length, rollouts.max_length, 0.0, True


def _add_gaps(tensor: Tensor, rollouts: Rollouts, fill: float = 0.0) -> Tensor:
    """Return a tensor with a row for each of flash attention's queries, given one with a row for each rollout."""
    if rollouts.query_indices is None:
        return tensor
    shape = (rollouts.query_count, *tensor.shape[1:])
    return tensor.new_full(shape, fill).index_copy_(0, rollouts.query_indices, tensor)


def _remove_gaps(tensor: Tensor, rollouts: Rollouts) -> Tensor:
    return tensor if rollouts.query_indices is None else tensor.index_select(0, rollouts.query_indices)


def _by_group(tensor: Tensor, kv_heads: int) -> Tensor:
    """Return [rollouts, heads, ...] as float32 [rollouts, kv_heads, heads per kv head, ...]."""
    return tensor.float().unflatten(1, (kv_heads, -1))


def _score(query: Tensor, key: Tensor) -> Tensor:
    return (query * key[:, :, None]).sum(-1, keepdim=True) * query.shape[-1] ** -0.5


@compiled_on_cuda
def _merge(query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Add one more key to each rollout's softmax, and return the new output and lse."""
    q, old_output, old_lse = (_by_group(tensor, key.shape[1]) for tensor in (query, output, lse[..., None]))
    score = _score(q, key)
    merged = torch.lerp(old_output, value[:, :, None].float(), torch.sigmoid(score - old_lse))
    return merged.reshape(output.shape).to(output.dtype), torch.logaddexp(old_lse, score).reshape(lse.shape)


@compiled_on_cuda
def _merge_backward(
    grad: Tensor, d_query: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `d_query` with one merged key's share added, and the gradients of that key and its value."""
    g, q, merged, total = (_by_group(tensor, key.shape[1]) for tensor in (grad, query, output, lse[..., None]))
    weight = (_score(q, key) - total).exp()
    d_score = weight * (g * (value[:, :, None] - merged)).sum(-1, keepdim=True) * q.shape[-1] ** -0.5
    d_query = d_query + (d_score * key[:, :, None]).flatten(1, 2)
    return d_query.to(query.dtype), (d_score * q).sum(2).to(key.dtype), (weight * g).sum(2).to(value.dtype)
