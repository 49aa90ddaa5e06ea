"""Attention as a chain sees it when served: the conversation up to its row, then its own earlier steps.

Queries are [chains, heads, size]. The conversation's keys and values are [tokens, kv_heads, size],
and those of the chain's own steps [chains, steps so far, kv_heads, size].
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hs_assets.drafts.chains import Chains
from hs_assets.hardware import compiled_on_cuda, has_flash_attention

Pair = tuple[Tensor, Tensor]  # keys and values


def attend(query: Tensor, context: Pair, own: list[Pair], chains: Chains) -> Tensor:
    if not has_flash_attention(query.device, query.dtype):
        return attend_plainly(query, context, own, chains)
    stacked = (torch.stack(tensors, 1) for tensors in zip(*own, strict=True)) if own else (None, None)
    return _Flash.apply(query, *context, *stacked, chains)


def attend_plainly(query: Tensor, context: Pair, own: list[Pair], chains: Chains) -> Tensor:
    """One masked softmax over all keys: the reference, and the path for CPUs."""
    rows, columns = chains.rows[:, None], torch.arange(len(context[0]), device=query.device)
    earlier = (columns <= rows) & (columns >= rows - chains.positions[rows])
    mask = torch.cat([earlier, *[rows == chains.rows] * len(own)], 1)
    keys, values = (torch.cat(tensors) for tensors in zip(context, *own, strict=True))
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, keys, values))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)


class _Flash(torch.autograd.Function):
    """Flash attention over the conversation, with the chain's own keys merged in by their log-sum-exp.

    Given the merged output and log-sum-exp, flash attention's backward pass yields exactly its keys'
    share of the merged softmax's gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, keys: Tensor, values: Tensor, own_keys: Any, own_values: Any, chains: Chains
    ) -> Tensor:
        ctx.chains = chains
        output, lse, *ctx.rng, _ = torch.ops.aten._flash_attention_forward(
            _spread(query, chains), keys, values, *_layout(chains), False
        )
        output, lse = _gather(output, chains), _gather(lse.T.contiguous(), chains)
        if own_keys is not None:
            output, lse = _merge(query.detach(), own_keys.detach(), own_values.detach(), output, lse)
        ctx.save_for_backward(query, keys, values, own_keys, own_values, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, own_keys, own_values, output, lse = ctx.saved_tensors
        chains, grad = ctx.chains, grad.contiguous()
        d_query, d_keys, d_values = torch.ops.aten._flash_attention_backward(
            _spread(grad, chains),
            _spread(query, chains),
            keys,
            values,
            _spread(output, chains),
            _spread(lse, chains, torch.inf).T.contiguous(),  # a gap attends to nothing
            *_layout(chains),
            *ctx.rng,
        )
        d_query = _gather(d_query, chains)
        if own_keys is None:
            return d_query, d_keys, d_values, None, None, None
        saved = (tensor.detach() for tensor in (query, own_keys, own_values, output, lse))
        d_query, *d_own = _merge_backward(grad, d_query, *saved)
        return d_query, d_keys, d_values, *d_own, None


def _layout(chains: Chains) -> tuple[Any, ...]:
    """Bounds, longest lengths, no dropout, causal."""
    return chains.query_bounds, chains.key_bounds, chains.longest, chains.longest, 0.0, True


def _spread(tensor: Tensor, chains: Chains, fill: float = 0.0) -> Tensor:
    if chains.slots is None:
        return tensor
    return tensor.new_full((chains.queries, *tensor.shape[1:]), fill).index_copy_(0, chains.slots, tensor)


def _gather(tensor: Tensor, chains: Chains) -> Tensor:
    return tensor if chains.slots is None else tensor.index_select(0, chains.slots)


def _by_group(tensor: Tensor, kv_heads: int) -> Tensor:
    """[chains, heads, ...] as float32 [chains, 1, kv_heads, heads per kv head, ...]."""
    return tensor.float().unflatten(1, (kv_heads, -1))[:, None]


def _scores(query: Tensor, keys: Tensor) -> Tensor:
    return (query * keys[:, :, :, None]).sum(-1, keepdim=True) * query.shape[-1] ** -0.5


@compiled_on_cuda
def _merge(query: Tensor, keys: Tensor, values: Tensor, output: Tensor, lse: Tensor) -> Pair:
    q, context, context_lse = (_by_group(tensor, keys.shape[2]) for tensor in (query, output, lse[..., None]))
    scores = _scores(q, keys)
    total = torch.logaddexp(context_lse, scores.logsumexp(1, keepdim=True))
    own = ((scores - total).exp() * values[:, :, :, None]).sum(1, keepdim=True)
    merged = (context_lse - total).exp() * context + own
    return merged.reshape(output.shape).to(output.dtype), total.reshape(lse.shape)


@compiled_on_cuda
def _merge_backward(
    grad: Tensor, d_query: Tensor, query: Tensor, keys: Tensor, values: Tensor, output: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    g, q, merged, total = (_by_group(tensor, keys.shape[2]) for tensor in (grad, query, output, lse[..., None]))
    weights = (_scores(q, keys) - total).exp()
    d_scores = weights * (g * (values[:, :, :, None] - merged)).sum(-1, keepdim=True) * q.shape[-1] ** -0.5
    d_query = d_query + (d_scores * keys[:, :, :, None]).sum(1).flatten(1, 2)
    return d_query.to(query.dtype), (d_scores * q).sum(3).to(keys.dtype), (weights * g).sum(3).to(values.dtype)
