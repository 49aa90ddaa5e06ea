"""The interface that the trainer, the evaluation and the exporter use for every draft method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from hs_assets.drafts.layers import float8
from hs_assets.drafts.layers.decoder import MLP
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts

Config = dict[str, Any]


@dataclass(frozen=True)
class Proposals:
    """Greedy draft tokens from several starting positions. Each step is teacher-forced with the batch's tokens."""

    tokens: Tensor  # [starts, steps], as ids in the target's vocabulary
    label_rows: np.ndarray  # [starts, steps]: the row whose final hidden state gives the target's choice
    valid: np.ndarray  # [starts, steps]: false once the answer has ended


class Draft(nn.Module, ABC):
    """A draft model. Tensors that it borrows from the target are non-persistent buffers.

    The names of its parameters and persistent buffers are the names of checkpoint files, so they must not change.
    """

    method: ClassVar[str]  # its name in the table of methods
    architecture: ClassVar[str | None] = None  # that its config names, unless it takes the target's
    reads_mask_file: ClassVar[bool] = False  # whether vLLM reads a mask_embedding.pt in its folder
    # Parameters with a row for each token. Under Muon they use AdamW, with these multipliers of the learning rate.
    embedding_lr_multipliers: ClassVar[dict[str, float]] = {}
    # The exported tensors that have a row for each token of the draft's vocabulary.
    vocabulary_row_tensors: ClassVar[tuple[str, ...]] = ("lm_head.weight",)
    has_own_rope: ClassVar[bool] = True  # if not, the target's config decides its RoPE
    can_widen_attention: ClassVar[bool] = False  # whether its own config gives the sizes of its attention

    layers: list[int]  # the target's layers whose hidden states it reads
    vocabulary: Tensor  # the target's id of each token that it can draft
    max_steps: int | None = None  # the most speculative tokens that it supports, if there is a limit
    in_float8 = False  # whether the loss multiplies by the LM head in float8
    is_shipped = False  # whether its first weights come with the target's, so that training only fine-tunes them
    target_overrides: Config | None = None  # keys that vLLM must add to the target's config to serve it
    mismatch_hint: str | None = None  # what to check first if vLLM accepts fewer tokens than predicted
    vllm_problem: str | None = None  # why vLLM would misread the folder that it was loaded from, and the fix

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__()
        self.config = config  # the config.json that servers read
        self.settings = settings
        self.steps = settings.steps  # the number of speculative tokens
        # Tensors that its folder had in place of the target's. They are saved with it again.
        self.extra_tensors: dict[str, Tensor] = {}
        self.register_buffer("vocabulary", vocabulary, persistent=False)

    @staticmethod
    @abstractmethod
    def new_config(target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Config:
        """Return the config of a draft that is to be trained from scratch."""

    @staticmethod
    @abstractmethod
    def read_config(config: Config, target: TargetParts, name: str) -> Config | None:
        """Return a folder's config as vLLM reads it, in the form of `new_config`, or None if it is another method's."""

    def train_in_float8(self) -> None:
        """Multiply by the LM head and in the MLPs in float8, where their sizes allow it."""
        self.in_float8 = True
        for module in self.modules():
            if isinstance(module, MLP):
                module.in_float8 = float8.suits(module.down.weight)

    def calibrate(self, batch: Batch, warm: bool) -> None:
        """Adapt the initial weights to a sample of the data. On a `warm` start, the outputs must not change."""

    @abstractmethod
    def loss(self, batch: Batch, step: int) -> Tensor:
        """Return the loss summed over the samples. Each answer token adds about one token's loss.

        A sample's loss depends only on that sample and on the optimizer's `step`, so a batch may be split in any way.
        """

    @abstractmethod
    def propose(self, batch: Batch) -> Proposals:
        """Return the greedy draft from every position of the batch's answers."""

    @abstractmethod
    def export(self) -> dict[str, Tensor]:
        """Return the tensors that servers load."""

    @abstractmethod
    def load_export(self, tensors: dict[str, Tensor]) -> None:
        """Load tensors that have the form of `export`."""

    def normalize_export(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return a folder's tensors in the form of `export`, adding or dropping those that a server would."""
        return tensors

    def shipped_draft(self, target: TargetParts) -> "Draft | None":
        """Return the draft of this method that comes with the target's weights, if there is one."""
        return None
