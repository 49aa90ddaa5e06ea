# mypy: ignore-errors
"""Causal attention over packed samples, for Hopper GPUs. Importing this needs Triton.

PyTorch's variable-length kernel predates Hopper's matrix instructions, and Triton uses them.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from hs_assets.engines.torch.packing import QUERY_BLOCK

TUNING = {"KEYS": 64, "num_warps": 8, "num_stages": 3}


def attend(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, blocks: Tensor, scale: float) -> Tensor:
    """Return the attention output. Tensors are [rows, heads, size], and a sample's last query is at its last key."""
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    output = query.new_empty(query.shape)
    _, heads, size = query.shape
    grid = (heads * (len(blocks) - 1),)
    _attend[grid](
        query,
        key,
        value,
        output,
        bounds,
        blocks,
        scale * math.log2(math.e),
        heads,
        key.shape[1],
        size,
        QUERY_BLOCK,
        **TUNING,
    )
    return output


@triton.jit
def _attend(
    query, key, value, output, bounds, blocks, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    block, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    sample, first = tl.load(blocks + 2 * block), tl.load(blocks + 2 * block + 1)
    query_start, key_start = tl.load(bounds + 2 * sample), tl.load(bounds + 2 * sample + 1)
    queries, keys = tl.load(bounds + 2 * sample + 2) - query_start, tl.load(bounds + 2 * sample + 3) - key_start

    rows, channels = first + tl.arange(0, QUERIES), tl.arange(0, SIZE)[None, :]
    here = query_start.to(tl.int64) * HEADS * SIZE + (rows[:, None] * HEADS + head) * SIZE + channels
    q = tl.load(query + here, mask=rows[:, None] < queries, other=0.0)
    base = (key_start.to(tl.int64) * KV_HEADS + head // (HEADS // KV_HEADS)) * SIZE
    key, value = key + base, value + base

    # Online softmax: `top` is each query's running maximum, and `total` its running sum of weights.
    top = tl.full([QUERIES], float("-inf"), tl.float32)
    total, result = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, SIZE], tl.float32)
    position = keys - queries + first  # of the block's first query
    open_end, end = position // KEYS * KEYS, tl.minimum(position + QUERIES, keys)
    for masked in tl.static_range(2):  # first the keys that every query of the block sees, then the diagonal
        for start in range(open_end if masked else 0, end if masked else open_end, KEYS):
            columns = start + tl.arange(0, KEYS)
            there = (tl.minimum(columns, keys - 1) if masked else columns)[:, None] * KV_HEADS * SIZE + channels
            scores = tl.dot(q, tl.load(key + there).T) * scale
            if masked:
                scores = tl.where(columns[None, :] <= keys - queries + rows[:, None], scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            result = tl.dot(weights.to(q.dtype), tl.load(value + there), result * fade[:, None])
            top, total = new_top, total * fade + tl.sum(weights, 1)
    tl.store(output + here, (result / total[:, None]).to(q.dtype), mask=rows[:, None] < queries)
