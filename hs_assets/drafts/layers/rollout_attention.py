"""Attention as a chain sees it when served: the conversation up to its row, then its own earlier steps.

Queries are [chains, heads, size]. The conversation's keys and values are [tokens, kv_heads, size],
and those of the chain's own steps [chains, kv_heads, size] for each step so far.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hs_assets.drafts.layers.rollout import Chains
from hs_assets.utils.device import compiled_on_cuda, has_flash_attention

Pair = tuple[Tensor, Tensor]  # keys and values


def attend(query: Tensor, context: Pair, own: list[Pair], chains: Chains) -> Tensor:
    if not has_flash_attention(query.device, query.dtype):
        return attend_plainly(query, context, own, chains)
    return _Flash.apply(query, chains, *context, *(tensor for pair in own for tensor in pair))


def attend_plainly(query: Tensor, context: Pair, own: list[Pair], chains: Chains) -> Tensor:
    """For each conversation, one masked softmax over all its keys: the reference, and the path for CPUs."""
    bounds = np.array(chains.key_bounds.tolist())
    lengths, counts = np.diff(bounds).tolist(), np.diff(np.searchsorted(chains.host_rows, bounds)).tolist()
    keys, values = (
        map(torch.cat, zip(whole.split(lengths), *(step.split(counts) for step in steps), strict=True))
        for whole, *steps in zip(context, *own, strict=True)
    )
    places, outputs = chains.positions[chains.rows].split(counts), []
    for length, rows, *tensors in zip(lengths, places, query.split(counts), keys, values, strict=True):
        earlier = torch.arange(length, device=query.device) <= rows[:, None]
        mask = torch.cat([earlier, *[rows[:, None] == rows] * len(own)], 1)
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in tensors)
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1))
    return torch.cat(outputs)


class _Flash(torch.autograd.Function):
    """Flash attention over the conversation, with the chain's own keys merged in by their log-sum-exp.

    Given the merged output and log-sum-exp, flash attention's backward pass yields exactly its keys'
    share of the merged softmax's gradient.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, chains: Chains, keys: Tensor, values: Tensor, *own: Tensor) -> Tensor:
        ctx.chains = chains
        output, lse, *ctx.rng, _ = torch.ops.aten._flash_attention_forward(
            _spread(query, chains), keys, values, *_layout(chains), False
        )
        output, lse = _gather(output, chains), _gather(lse.T.contiguous(), chains)
        for key, value in zip(own[::2], own[1::2], strict=True):
            output, lse = _merge(query.detach(), key.detach(), value.detach(), output, lse)
        ctx.save_for_backward(query, keys, values, output, lse, *own)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, output, lse, *own = (tensor.detach() for tensor in ctx.saved_tensors)
        chains, grad = ctx.chains, grad.contiguous()
        d_query, *d_pairs = torch.ops.aten._flash_attention_backward(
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
        for key, value in zip(own[::2], own[1::2], strict=True):
            d_query, *d_pair = _merge_backward(grad, d_query, query, key, value, output, lse)
            d_pairs += d_pair
        return d_query, None, *d_pairs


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
    """[chains, heads, ...] as float32 [chains, kv_heads, heads per kv head, ...]."""
    return tensor.float().unflatten(1, (kv_heads, -1))


def _score(query: Tensor, key: Tensor) -> Tensor:
    return (query * key[:, :, None]).sum(-1, keepdim=True) * query.shape[-1] ** -0.5


@compiled_on_cuda
def _merge(query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor) -> Pair:
    """Add one more key to each chain's softmax."""
    q, so_far, old = (_by_group(tensor, key.shape[1]) for tensor in (query, output, lse[..., None]))
    score = _score(q, key)
    merged = torch.lerp(so_far, value[:, :, None].float(), torch.sigmoid(score - old))
    return merged.reshape(output.shape).to(output.dtype), torch.logaddexp(old, score).reshape(lse.shape)


@compiled_on_cuda
def _merge_backward(
    grad: Tensor, d_query: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    g, q, merged, total = (_by_group(tensor, key.shape[1]) for tensor in (grad, query, output, lse[..., None]))
    weight = (_score(q, key) - total).exp()
    d_score = weight * (g * (value[:, :, None] - merged)).sum(-1, keepdim=True) * q.shape[-1] ** -0.5
    d_query = d_query + (d_score * key[:, :, None]).flatten(1, 2)
    return d_query.to(query.dtype), (d_score * q).sum(2).to(key.dtype), (weight * g).sum(2).to(value.dtype)
