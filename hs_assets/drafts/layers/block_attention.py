"""Attention as a block sees it when served: the conversation before its anchor, then the block itself.

Queries are [blocks * slots, heads, size]. Keys and values hold the batch's rows first, and then the slots.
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

TILE = 128
QUERIES_AT_ONCE = 512  # on the plain path


class Sight:
    """The two ranges of keys that each slot sees."""

    def __init__(self, blocks: Blocks, slots: int, rows: int, window: int | None, causal: bool) -> None:
        slot = np.arange(len(blocks.anchors) * slots)
        anchors, first, own = blocks.anchors.repeat(slots), blocks.openings.repeat(slots), rows + slot - slot % slots
        if window:
            first = np.clip(anchors + slot % slots - window + 1, first, anchors)
        self._ranges = np.stack([first, anchors, own, rows + slot + 1 if causal else own + slots]).astype(np.int32)
        self._rows, self._slots = rows, slots
        self._tiles: BlockMask | None = None

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if not has_flash_attention(query.device, query.dtype):
            return self.attend_plainly(query, keys, values)
        if self._tiles is None:
            self._tiles = self.tiles(query.device)
        q, k, v = (tensor[None].transpose(1, 2) for tensor in (query, keys, values))
        # Or else a count of tiles that equals the count of heads would be fixed with it.
        with cast(Any, shapes).patch(use_duck_shape=False):
            return _flex()(q, k, v, block_mask=self._tiles, enable_gqa=True).transpose(1, 2).squeeze(0)

    def attend_plainly(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """A masked softmax for a few blocks at a time: the reference, and the path for CPUs."""
        size, outputs = max(1, QUERIES_AT_ONCE // self._slots) * self._slots, []
        for start, own in zip(range(0, len(query), size), query.split(size), strict=True):
            ranges = self._ranges[:, start : start + size]
            near = np.r_[ranges[0].min() : ranges[1].max(), ranges[2].min() : ranges[3].max()]
            mask, columns = upload(_sees(ranges[:, :, None], near), query.device), upload(near, query.device)
            seen = (keys.index_select(0, columns), values.index_select(0, columns))
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in (own, *seen))
            outputs.append(F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1))
        return torch.cat(outputs)

    def tiles(self, device: torch.device) -> BlockMask:
        """Which tiles of queries and keys to compute, and which of them need no mask. The host works them out."""
        queries = self._ranges.shape[1]
        padded = np.pad(self._ranges, ((0, 0), (0, -queries % TILE)), "edge")
        low, high = (extreme(padded.reshape(4, -1, TILE), 2)[..., None] for extreme in (np.min, np.max))
        start = np.arange(0, self._rows + queries, TILE)
        whole = (high[0] <= start) & (start + TILE <= low[1])
        touched = ((low[0] < start + TILE) & (start < high[1])) | ((low[2] < start + TILE) & (start < high[3]))
        lists: list[Any] = [
            upload(array.astype(np.int32)[None, None], device)
            for tiles in (touched & ~whole, whole, (touched & ~whole).T, whole.T)
            for array in (tiles.sum(1), np.argsort(~tiles, 1, kind="stable"))
        ]
        first, anchor, own, end = (upload(bounds, device) for bounds in padded)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return _sees((first[query], anchor[query], own[query], end[query]), key)

        arguments: list[Any] = [(queries, self._rows + queries), *lists, (TILE, TILE), sees]
        return BlockMask(*arguments)


def _sees(ranges: Any, key: Any) -> Any:
    return ((ranges[0] <= key) & (key < ranges[1])) | ((ranges[2] <= key) & (key < ranges[3]))


@functools.cache
def _flex() -> Any:
    return torch.compile(flex_attention, dynamic=True)
