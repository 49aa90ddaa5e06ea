"""The processes that train one draft together, and what they tell each other. One alone does nothing here."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order. Only tensors travel, never pickles."""

    rank: int = 0
    size: int = 1
    parallel: str | None = None  # `auto`, `ddp` or `fsdp`, once there is a process group

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def any(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any rank. It waits for the others' hosts, and for no device."""
        return self.sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist() if self.parallel else list(flags)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.parallel:
            dist.all_reduce(tensor)
        return tensor

    def leaders(self, tensor: Tensor) -> Tensor:
        """Overwrite the tensor with the leader's."""
        if self.parallel:
            dist.broadcast(tensor, 0)
        return tensor

    def share(self, samples: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """This rank's samples of a step, which may be none. The longest go first, each to the rank that has least."""
        if self.size == 1:
            return samples
        loads, owners, own = np.zeros(self.size, np.int64), np.empty(len(samples), np.int64), lengths[samples]
        for place in np.argsort(-own, kind="stable"):
            owners[place] = owner = loads.argmin()
            loads[owner] += own[place]
        return samples[owners == self.rank]


ALONE = Ranks()
