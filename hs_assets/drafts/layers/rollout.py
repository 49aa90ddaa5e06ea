"""Finds the rows of a batch that start a rollout, a run of autoregressive draft steps, and how far each one runs.

A row is one token of the packed batch. The rollout of row i reads the target's state i and token i + 1, and its step k
predicts token i + 2 + k. A server starts it only once token i + 1 has been generated, so step k counts only if tokens
i + 1 to i + 2 + k all belong to one answer. Other rows are needed only as keys and values.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hs_assets.states.shards import Batch
from hs_assets.utils.device import upload

STEP_DECAY = 0.8  # of the loss's weight, since a step matters only if those before it were accepted


@dataclass(frozen=True)
class Rollouts:
    """The rollouts of one batch, and their layout for variable-length flash attention.

    Flash attention aligns a conversation's last query with its last key. So a conversation's queries run from its first
    rollout to its end, with gaps where user turns start no rollout.
    """

    host_rows: np.ndarray  # [rollouts], ascending. If step k of rollout r is valid, rollout r + k starts k rows later.
    valid: np.ndarray  # [rollouts, steps]
    rows: Tensor  # host_rows, on the device
    positions: Tensor  # [tokens]: each token's position in its conversation
    key_bounds: Tensor  # flash attention's cu_seqlens_k
    query_bounds: Tensor  # and its cu_seqlens_q
    query_indices: Tensor | None  # [rollouts]: each one's place among the queries. None if there are no gaps.
    query_count: int  # gaps included
    max_length: int  # of a conversation

    @property
    def label_rows(self) -> np.ndarray:
        """The row whose final hidden state gives the target's choice for each step, as [rollouts, steps]."""
        steps = np.arange(self.valid.shape[1])
        return np.where(self.valid, self.host_rows[:, None] + 1 + steps, 0)

    def targets(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows at which the teacher is needed, each step's index among those, and each step's weight.

        The label of step k is the label of step 0 of the rollout that is k places further on.
        """
        count, steps = self.valid.shape
        device = self.rows.device
        teacher_rows = (self.rows + 1).clamp(max=len(self.positions) - 1)
        label_indices = (np.arange(count)[:, None] + np.arange(steps)) % count
        return teacher_rows, upload(label_indices, device), upload(step_weights(self.valid, STEP_DECAY), device)


def step_weights(valid: np.ndarray, decay: float) -> np.ndarray:
    """Return [starts, steps] loss weights that decay with the step, and sum to 1 where every step is valid."""
    weights = decay ** np.arange(valid.shape[1])
    return (valid * weights / weights.sum()).astype(np.float32)


def find_rollouts(batch: Batch, steps: int, device: torch.device) -> Rollouts:
    """Return the batch's rollouts of up to `steps` steps."""
    ends = np.cumsum(batch.lengths)
    sample_of = np.arange(len(ends)).repeat(batch.lengths)
    remaining = ends[sample_of] - 1 - np.arange(ends[-1])  # tokens after this one in its conversation
    is_answer_ahead = np.stack([np.roll(batch.loss_mask, -n) & (remaining >= n) for n in range(1, steps + 2)], 1)
    valid = np.logical_and.accumulate(is_answer_ahead, 1)[:, 1:]
    # A conversation's last two rows have no valid step. Computing them anyway leaves most batches without gaps.
    rows = np.flatnonzero(valid[:, 0] | (remaining < 2))
    first_rows = rows[np.searchsorted(rows, ends - batch.lengths)]
    query_ends = np.cumsum(ends - first_rows)
    query_indices = query_ends[sample_of[rows]] - 1 - remaining[rows]
    has_gaps = len(rows) < query_ends[-1]
    return Rollouts(
        host_rows=rows,
        valid=valid[rows],
        rows=upload(rows, device),
        positions=upload(batch.lengths[sample_of] - 1 - remaining, device),
        key_bounds=upload(np.r_[0, ends].astype(np.int32), device),
        query_bounds=upload(np.r_[0, query_ends].astype(np.int32), device),
        query_indices=upload(query_indices, device) if has_gaps else None,
        query_count=int(query_ends[-1]),
        max_length=int(batch.lengths.max()),
    )
