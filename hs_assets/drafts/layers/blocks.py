"""Which rows of a batch anchor a block of drafted tokens.

The block of row a reads token a and the target's states before it. Its step k predicts token a + 1 + k, and counts
only if tokens a to a + 1 + k all belong to one answer.
"""

import math
from dataclasses import dataclass

import numpy as np
import xxhash

from hs_assets.states.shards import Batch

MOST_ANCHORS = 1024  # of one sample in one step, which bounds a long sample's memory


@dataclass(frozen=True)
class Blocks:
    anchors: np.ndarray  # [blocks], ascending rows
    openings: np.ndarray  # [blocks]: the first row of each one's conversation
    valid: np.ndarray  # [blocks, steps]
    stands_for: np.ndarray  # [blocks]: how many anchors, itself included

    @property
    def label_rows(self) -> np.ndarray:
        """[blocks, steps]: the row whose last state says what the target would choose."""
        return (self.anchors[:, None] + np.arange(self.valid.shape[1])) * self.valid

    def take(self, numbers: np.ndarray, least: int) -> "Blocks":
        """These blocks, then copies that do not count, up to `least` in all."""
        real = np.arange(max(len(numbers), least)) < len(numbers)
        numbers = np.pad(numbers, (0, len(real) - len(numbers)), "edge" if len(numbers) else "constant")
        valid = self.valid[numbers] & real[:, None]
        return Blocks(self.anchors[numbers], self.openings[numbers], valid, self.stands_for[numbers])


def all_blocks(batch: Batch, steps: int) -> Blocks:
    """One for each row, whether or not any of its steps counts."""
    rows, ends = np.arange(len(batch.input_ids)), np.cumsum(batch.lengths).repeat(batch.lengths)
    ahead = np.stack([np.roll(batch.loss_mask, -n) & (rows + n < ends) for n in range(steps + 1)], 1)
    valid = np.logical_and.accumulate(ahead, 1)[:, 1:]
    return Blocks(rows, ends - batch.lengths.repeat(batch.lengths), valid, np.ones(len(rows), np.float32))


def sample_blocks(batch: Batch, steps: int, share: float, seed: list[int], least: int) -> Blocks:
    """One anchor from each run of about 1 / `share`. A sample's draw depends only on its tokens and on `seed`."""
    blocks, chosen = all_blocks(batch, steps), [np.empty(0, np.int64)]
    for start, length in zip(np.cumsum(batch.lengths) - batch.lengths, batch.lengths, strict=True):
        usable = start + np.flatnonzero(blocks.valid[start : start + length, 0])
        if count := min(MOST_ANCHORS, math.ceil(share * len(usable))):
            edges = np.arange(count + 1) * len(usable) // count
            tokens = xxhash.xxh3_64_intdigest(batch.input_ids[start : start + length].astype(np.int32).tobytes())
            chosen.append(usable[np.random.default_rng([*seed, tokens]).integers(edges[:-1], edges[1:])])
            blocks.stands_for[chosen[-1]] = np.diff(edges)
    return blocks.take(np.concatenate(chosen), least)
