"""What the loop, the evaluation and the exporter ask of a draft method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from hs_assets.recipe import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts


@dataclass(frozen=True)
class Proposals:
    """Greedy drafts from each of several starting points, each step following the batch's own tokens."""

    tokens: Tensor  # [starts, steps], in the target's vocabulary
    judges: np.ndarray  # [starts, steps]: the row whose last state says what the target would choose
    valid: np.ndarray  # [starts, steps]: false once the answer has ended


class Draft(nn.Module, ABC):
    """Its parameters are what is trained. What it borrows from the target it holds as buffers."""

    @abstractmethod
    def __init__(self, target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> None:
        super().__init__()

    @abstractmethod
    def calibrate(self, batch: Batch) -> None:
        """Look at a sample of the data before training."""

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def propose(self, batch: Batch) -> Proposals: ...

    @abstractmethod
    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The config and the tensors that servers load."""

    @abstractmethod
    def load_export(self, tensors: dict[str, Tensor]) -> None:
        """The reverse of `export`."""
