"""What the loop, the evaluation and the exporter ask of a draft method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts


@dataclass(frozen=True)
class Proposals:
    """Greedy drafts from each of several starting points, each step following the batch's own tokens."""

    tokens: Tensor  # [starts, steps], in the target's vocabulary
    judges: np.ndarray  # [starts, steps]: the row whose last state says what the target would choose
    valid: np.ndarray  # [starts, steps]: false once the answer has ended


class Draft(nn.Module, ABC):
    """Built from (target, config, vocabulary, steps). What it borrows from the target it holds as buffers."""

    config: dict[str, Any]  # what servers read
    layers: list[int]  # of the target, whose states it takes
    steps: int  # tokens drafted at a time
    in_float8 = False  # whether its largest products are, while it trains

    @staticmethod
    @abstractmethod
    def new_config(target: TargetParts, layers: list[int], vocabulary: Tensor) -> dict[str, Any]:
        """The config of a draft to be trained from scratch."""

    @abstractmethod
    def calibrate(self, batch: Batch) -> None:
        """Look at a sample of the data before training."""

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def propose(self, batch: Batch) -> Proposals: ...

    @abstractmethod
    def export(self) -> dict[str, Tensor]:
        """The tensors that servers load."""

    @abstractmethod
    def load_export(self, tensors: dict[str, Tensor]) -> None:
        """The reverse of `export`."""
