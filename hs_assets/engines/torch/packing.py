"""Packs samples into one sequence for a forward pass, in which a prefix that several share is computed only once.

A system prompt with tools, or the earlier turns of one conversation, can be most of a batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hs_assets.tokens.prefix_tree import common_prefix_length
from hs_assets.utils.device import upload

QUERY_BLOCK = 128
SHORTEST_SHARED = 16  # below this, gathering the rows costs more than sharing saves


class PackedLayout(NamedTuple):
    """A sample's keys are all of its tokens. Its queries are those at its end that it does not share."""

    sources: Tensor  # [tokens]: the computed row that stands for each token
    bounds: Tensor  # [samples + 1, 2]: where each sample's queries and keys start
    host_bounds: Tensor
    blocks: Tensor  # [blocks, 2]: a sample, and the first of QUERY_BLOCK of its queries


@dataclass(frozen=True)
class PackedBatch:
    """The inputs of one packed forward pass."""

    input_ids: Tensor  # [1, computed rows]
    position_ids: Tensor
    layout: PackedLayout

    def expand(self, rows: Tensor) -> Tensor:
        """Return a result for each token, given one for each computed row."""
        return rows if len(rows) == len(self.layout.sources) else rows.index_select(0, self.layout.sources)


def pack(samples: Sequence[np.ndarray], device: torch.device) -> PackedBatch:
    """Return the packed inputs for these samples, on the device. Does not wait for it."""
    order = sorted(range(len(samples)), key=lambda number: samples[number].astype(">u4").tobytes())
    shared, donors = _shared_prefixes(samples, order)
    lengths = np.array([len(sample) for sample in samples])
    bounds = np.cumsum([(0, 0), *zip(lengths - shared, lengths, strict=True)], 0, dtype=np.int32)
    sources: dict[int, np.ndarray] = {}
    for number in order:
        computed = np.arange(bounds[number, 0], bounds[number + 1, 0])
        sources[number] = np.r_[sources[donors[number]][: shared[number]], computed] if shared[number] else computed
    blocks = [(n, first) for n, count in enumerate(lengths - shared) for first in range(0, count, QUERY_BLOCK)]
    blocks.sort(key=lambda block: -shared[block[0]] - block[1])  # the longest work first
    layout = PackedLayout(
        sources=upload(np.concatenate([sources[number] for number in range(len(samples))]), device),
        bounds=upload(bounds, device),
        host_bounds=torch.from_numpy(bounds),
        blocks=upload(np.array([*blocks, (0, 0)], np.int32), device),  # one spare: the compiler specializes size 1
    )
    ids = np.concatenate([sample[skip:] for sample, skip in zip(samples, shared, strict=True)], dtype=np.int64)
    positions = np.concatenate([np.arange(skip, length) for skip, length in zip(shared, lengths, strict=True)])
    return PackedBatch(upload(ids, device)[None], upload(positions, device)[None], layout)


def _shared_prefixes(samples: Sequence[np.ndarray], order: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return how many leading tokens each sample takes from another sample, and the index of that sample.

    In the sorted `order`, the longest prefix that a sample shares with any before it is the one with its neighbour.
    """
    shared = np.zeros(len(samples), np.int64)
    donors = np.arange(len(samples))
    for before, number in pairwise(order):
        common = common_prefix_length(samples[before], samples[number][:-1])
        if common >= SHORTEST_SHARED:
            shared[number] = common
            donors[number] = before
    return shared, donors
