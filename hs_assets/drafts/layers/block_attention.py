"""Attention for blocks. As in a server, a slot sees the conversation before its anchor, and then its block.

Queries are [blocks * slots, heads, head_dim]. Keys and values hold the batch's rows first, and then the slots.
"""

import functools
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental import _config as shapes
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from hs_assets.drafts.layers.blocks import Blocks
from hs_assets.utils.device import has_flash_attention, upload

TILE = 128  # flex attention's block size. Here it is called a tile, because a block is what DFlash drafts.
MAX_REFERENCE_QUERIES = 512  # in one call of the reference attention


class BlockAttention:
    """The attention mask of one batch's blocks. Each slot sees one range of context keys and one range of slot keys."""

    def __init__(self, blocks: Blocks, slots: int, rows: int, window: int | None, causal: bool) -> None:
        slot = np.arange(len(blocks.anchors) * slots)
        offset = slot % slots  # within the block
        context_start = blocks.sample_starts.repeat(slots)
        context_end = blocks.anchors.repeat(slots)
        if window:
            context_start = np.clip(context_end + offset - window + 1, context_start, context_end)
        block_start = rows + slot - offset
        block_end = rows + slot + 1 if causal else block_start + slots
        self._ranges = np.stack([context_start, context_end, block_start, block_end]).astype(np.int32)
        self._rows = rows
        self._slots = slots
        self._block_mask: BlockMask | None = None

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return the attention output, computed with flex attention where the device supports it."""
        if not has_flash_attention(query.device, query.dtype):
            return self.reference_attention(query, keys, values)
        if self._block_mask is None:
            self._block_mask = self.block_mask(query.device)
        q, k, v = (tensor[None].transpose(1, 2) for tensor in (query, keys, values))
        # With duck shaping, a number of tiles that happens to equal the number of heads would be compiled in as such.
        with cast(Any, shapes).patch(use_duck_shape=False):
            return _flex()(q, k, v, block_mask=self._block_mask, enable_gqa=True).transpose(1, 2).squeeze(0)

    def reference_attention(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Compute `attend` with a masked softmax, a few blocks at a time. This is the reference, and the CPU's path."""
        size = max(1, MAX_REFERENCE_QUERIES // self._slots) * self._slots
        outputs = []
        for start, queries in zip(range(0, len(query), size), query.split(size), strict=True):
            ranges = self._ranges[:, start : start + size]
            nearby_keys = np.r_[ranges[0].min() : ranges[1].max(), ranges[2].min() : ranges[3].max()]
            mask = upload(_is_visible(ranges[:, :, None], nearby_keys), query.device)
            columns = upload(nearby_keys, query.device)
            selected = (keys.index_select(0, columns), values.index_select(0, columns))
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in (queries, *selected))
            outputs.append(F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1))
        return torch.cat(outputs)

    def block_mask(self, device: torch.device) -> BlockMask:
        """Return flex attention's mask, built on the host: which tiles to compute, and which are fully visible."""
        queries = self._ranges.shape[1]
        padded = np.pad(self._ranges, ((0, 0), (0, -queries % TILE)), "edge")
        # The extremes of each of the four bounds in each tile of queries.
        low, high = (extreme(padded.reshape(4, -1, TILE), 2)[..., None] for extreme in (np.min, np.max))
        start = np.arange(0, self._rows + queries, TILE)  # of each tile of keys
        full = (high[0] <= start) & (start + TILE <= low[1])
        touched = ((low[0] < start + TILE) & (start < high[1])) | ((low[2] < start + TILE) & (start < high[3]))
        partial = touched & ~full
        # BlockMask takes a count and a list of indices for each of kv, full_kv, q and full_q.
        tile_lists: list[Any] = [
            upload(array.astype(np.int32)[None, None], device)
            for tiles in (partial, full, partial.T, full.T)
            for array in (tiles.sum(1), np.argsort(~tiles, 1, kind="stable"))
        ]
        context_start, context_end, block_start, block_end = (upload(bounds, device) for bounds in padded)

        def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return _is_visible((context_start[query], context_end[query], block_start[query], block_end[query]), key)

        arguments: list[Any] = [(queries, self._rows + queries), *tile_lists, (TILE, TILE), mask_mod]
        return BlockMask(*arguments)


def _is_visible(ranges: Any, key: Any) -> Any:
    return ((ranges[0] <= key) & (key < ranges[1])) | ((ranges[2] <= key) & (key < ranges[3]))


@functools.cache
def _flex() -> Any:
    return torch.compile(flex_attention, dynamic=True)
