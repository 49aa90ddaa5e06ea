"""Which rows of a batch start a chain of drafted tokens, and how far each chain runs.

The chain of row i reads the target's state i and token i + 1. Its step k predicts token i + 2 + k.
A server starts it only once token i + 1 has been generated, so step k counts only if tokens
i + 1 to i + 2 + k all belong to one answer. Other rows are needed only as keys and values.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hs_assets.states.shards import Batch
from hs_assets.utils.device import upload

STEP_DECAY = 0.8  # a step counts only when those before it were accepted


@dataclass(frozen=True)
class Chains:
    host_rows: np.ndarray  # [chains], ascending. Where step k of chain c is valid, chain c + k is row i + k.
    valid: np.ndarray  # [chains, steps]
    rows: Tensor  # host_rows, on the device
    positions: Tensor  # [tokens], within each conversation
    # Flash attention aligns a conversation's last query with its last key, so its queries run from
    # its first chain to its end. `slots` places the chains among them, where user turns leave gaps.
    key_bounds: Tensor
    query_bounds: Tensor
    slots: Tensor | None
    queries: int
    longest: int

    @property
    def label_rows(self) -> np.ndarray:
        """[chains, steps]: the row whose last state says what the target would choose."""
        return (self.host_rows[:, None] + 1 + np.arange(self.valid.shape[1])) * self.valid

    def lessons(self) -> tuple[Tensor, Tensor, Tensor]:
        """The batch's rows that teach, which of them teaches each step, and each step's weight.

        The teacher of step k is the teacher of step 0, k chains further on.
        """
        (count, steps), device = self.valid.shape, self.rows.device
        teachers = (self.rows + 1).clamp(max=len(self.positions) - 1)
        places = (np.arange(count)[:, None] + np.arange(steps)) % count
        return teachers, upload(places, device), upload(step_weights(self.valid, STEP_DECAY), device)


def step_weights(valid: np.ndarray, decay: float) -> np.ndarray:
    """[starts, steps], and 1 in all for a start whose every step counts. Later steps matter only if it gets there."""
    weights = decay ** np.arange(valid.shape[1])
    return (valid * weights / weights.sum()).astype(np.float32)


def find_chains(batch: Batch, steps: int, device: torch.device) -> Chains:
    ends = np.cumsum(batch.lengths)
    index = np.arange(ends[-1])
    sample = np.arange(len(ends)).repeat(batch.lengths)
    left = ends[sample] - 1 - index  # tokens after this one, in its conversation
    ahead = np.stack([np.roll(batch.loss_mask, -n) & (left >= n) for n in range(1, steps + 2)], 1)
    valid = np.logical_and.accumulate(ahead, 1)[:, 1:]
    # A conversation's last two rows start no chain. Computing them anyway spares most batches the gaps.
    rows = np.flatnonzero(valid[:, 0] | (left < 2))
    counts = ends - rows[np.searchsorted(rows, ends - batch.lengths)]
    query_ends = np.cumsum(counts)
    slots = query_ends[sample[rows]] - 1 - left[rows]
    return Chains(
        host_rows=rows,
        valid=valid[rows],
        rows=upload(rows, device),
        positions=upload(batch.lengths[sample] - 1 - left, device),
        key_bounds=upload(np.r_[0, ends].astype(np.int32), device),
        query_bounds=upload(np.r_[0, query_ends].astype(np.int32), device),
        slots=upload(slots, device) if len(rows) < query_ends[-1] else None,
        queries=int(query_ends[-1]),
        longest=int(batch.lengths.max()),
    )
