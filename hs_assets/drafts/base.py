"""What the loop, the evaluation and the exporter ask of a draft method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts

Config = dict[str, Any]


@dataclass(frozen=True)
class Proposals:
    """Greedy drafts from each of several starting points, each step following the batch's own tokens."""

    tokens: Tensor  # [starts, steps], in the target's vocabulary
    label_rows: np.ndarray  # [starts, steps]: the row whose last state says what the target would choose
    valid: np.ndarray  # [starts, steps]: false once the answer has ended


class Draft(nn.Module, ABC):
    """What it borrows from the target it holds as buffers that are not persistent."""

    method: ClassVar[str]  # its name in a recipe, and in vLLM
    full_vocabulary: ClassVar[bool] = False  # unless the recipe gives a size
    # Parameters with a row for each token. Muon leaves them to AdamW, at these shares of its rate.
    tables: ClassVar[dict[str, float]] = {}
    has_own_rope: ClassVar[bool] = True  # or else the target decides it
    target_overrides: Config | None = None  # keys that vLLM must add to the target's config to serve it
    pace = 1.0  # times the default learning rate
    layers: list[int]  # of the target, whose states it takes
    max_steps: int | None = None  # the most tokens that it can draft at a time
    vocabulary: Tensor

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__()
        self.config, self.settings = config, settings  # servers read the first
        self.steps = settings.steps  # tokens drafted at a time
        self.carried: dict[str, Tensor] = {}  # what its folder had in place of the target's, and must keep
        self.register_buffer("vocabulary", vocabulary, persistent=False)

    @staticmethod
    @abstractmethod
    def new_config(target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Config:
        """The config of a draft to be trained from scratch."""

    @staticmethod
    @abstractmethod
    def read_config(config: Config, target: TargetParts, name: str) -> Config | None:
        """A folder's config in the form of `new_config`, read as vLLM reads it. None if it is another method's."""

    def calibrate(self, batch: Batch, warm: bool) -> None:
        """Look at a sample of the data before training. A `warm` draft must go on computing what it did."""

    @abstractmethod
    def loss(self, batch: Batch, step: int) -> Tensor:
        """A sum over the samples, of about one token's loss for each answer token.

        What a sample adds depends only on it and on `step`, so an optimizer step may be split in any way.
        """

    @abstractmethod
    def propose(self, batch: Batch) -> Proposals: ...

    @abstractmethod
    def export(self) -> dict[str, Tensor]:
        """The tensors that servers load."""

    @abstractmethod
    def load_export(self, tensors: dict[str, Tensor]) -> None:
        """The reverse of `export`."""

    def usual_names(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A folder's tensors under the names of `export`, with those that a server would lend or ignore settled."""
        return tensors
