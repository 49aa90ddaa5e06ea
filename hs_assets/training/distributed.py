"""Collective operations among the processes that train one draft. Without a process group, they do nothing."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """This process's place in the process group.

    Every rank must make the same collective calls in the same order. Only tensors are sent, never pickles.
    """

    rank: int = 0
    size: int = 1
    parallel: str | None = None  # `auto`, `ddp` or `fsdp`. None if there is no process group.

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is set on any rank. This waits for the other hosts, but for no GPU."""
        if not self.parallel:
            return list(flags)
        return self.all_reduce(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def barrier(self) -> None:
        """Wait until every rank's host has reached this call."""
        self.any(False)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Overwrite the tensor with its sum over all ranks, and return it."""
        if self.parallel:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite the tensor with rank 0's, and return it."""
        if self.parallel:
            dist.broadcast(tensor, 0)
        return tensor

    def local_samples(self, samples: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return this rank's samples of a step, which may be none.

        The samples are dealt out longest first, each to the rank that has the fewest tokens so far.
        """
        if self.size == 1:
            return samples
        sample_lengths = lengths[samples]
        tokens_by_rank = np.zeros(self.size, np.int64)
        rank_of = np.empty(len(samples), np.int64)
        for index in np.argsort(-sample_lengths, kind="stable"):
            rank = tokens_by_rank.argmin()
            rank_of[index] = rank
            tokens_by_rank[rank] += sample_lengths[index]
        return samples[rank_of == self.rank]


SINGLE_RANK = Ranks()
