"""Finds the rows of a batch that anchor a block of drafted tokens.

A row is one token of the packed batch. The block of row a reads token a and the target's states before it. Its step k
predicts token a + 1 + k, and counts only if tokens a to a + 1 + k all belong to one answer.
"""

import math
from dataclasses import dataclass

import numpy as np
import xxhash

from hs_assets.states.shards import Batch

MAX_ANCHORS = 1024  # of one sample in one optimizer step, which bounds the memory that a long sample takes


@dataclass(frozen=True)
class Blocks:
    """The blocks that are drafted for one batch."""

    anchors: np.ndarray  # [blocks], ascending rows
    sample_starts: np.ndarray  # [blocks]: the first row of each block's conversation
    valid: np.ndarray  # [blocks, steps]
    anchor_weights: np.ndarray  # [blocks]: the number of possible anchors from which each one was drawn

    @property
    def label_rows(self) -> np.ndarray:
        """The row whose final hidden state gives the target's choice for each step, as [blocks, steps]."""
        steps = np.arange(self.valid.shape[1])
        return np.where(self.valid, self.anchors[:, None] + steps, 0)

    def take(self, indices: np.ndarray, min_blocks: int) -> "Blocks":
        """Return the blocks at these indices, padded up to `min_blocks` with copies that have no valid step."""
        is_real = np.arange(max(len(indices), min_blocks)) < len(indices)
        indices = np.pad(indices, (0, len(is_real) - len(indices)), "edge" if len(indices) else "constant")
        valid = self.valid[indices] & is_real[:, None]
        return Blocks(self.anchors[indices], self.sample_starts[indices], valid, self.anchor_weights[indices])


def all_blocks(batch: Batch, steps: int) -> Blocks:
    """Return a block for every row, whether or not any of its steps is valid."""
    rows = np.arange(len(batch.input_ids))
    sample_ends = np.cumsum(batch.lengths).repeat(batch.lengths)
    sample_starts = sample_ends - batch.lengths.repeat(batch.lengths)
    is_answer_ahead = np.stack([np.roll(batch.loss_mask, -n) & (rows + n < sample_ends) for n in range(steps + 1)], 1)
    valid = np.logical_and.accumulate(is_answer_ahead, 1)[:, 1:]
    return Blocks(rows, sample_starts, valid, np.ones(len(rows), np.float32))


def sample_blocks(batch: Batch, steps: int, share: float, seed: list[int], min_blocks: int) -> Blocks:
    """Return a stratified sample of the blocks: one from each run of about 1 / `share` possible anchors.

    The draw for a conversation depends only on its tokens and on `seed`.
    """
    blocks = all_blocks(batch, steps)
    chosen = [np.empty(0, np.int64)]
    for start, length in zip(np.cumsum(batch.lengths) - batch.lengths, batch.lengths, strict=True):
        usable = start + np.flatnonzero(blocks.valid[start : start + length, 0])
        count = min(MAX_ANCHORS, math.ceil(share * len(usable)))
        if not count:
            continue
        edges = np.arange(count + 1) * len(usable) // count
        token_hash = xxhash.xxh3_64_intdigest(batch.input_ids[start : start + length].astype(np.int32).tobytes())
        anchors = usable[np.random.default_rng([*seed, token_hash]).integers(edges[:-1], edges[1:])]
        blocks.anchor_weights[anchors] = np.diff(edges)
        chosen.append(anchors)
    return blocks.take(np.concatenate(chosen), min_blocks)
