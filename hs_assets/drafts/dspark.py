"""DSpark: DFlash, plus a Markov head that conditions each drafted token on the one before, and a confidence head."""

from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hs_assets.drafts.base import Config
from hs_assets.drafts.block_config import ARCHITECTURES
from hs_assets.drafts.dflash import DFlash
from hs_assets.drafts.distillation import LogitTerm, distillation_loss
from hs_assets.drafts.layers.blocks import Blocks
from hs_assets.drafts.losses import LOSSES, Loss, choose_loss
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import upload

MARKOV_RANK = 256
MARKOV_EMBEDDING = "markov_head.markov_w1.weight"
MARKOV_PROJECTION = "markov_head.markov_w2.weight"


class DSpark(DFlash):
    """The DSpark draft. Its Markov head adds a low-rank bigram term to the logits."""

    method = "dspark"
    architecture = ARCHITECTURES[method]
    reads_mask_file = False
    samples_from_anchor = True
    embedding_lr_multipliers: ClassVar = {MARKOV_EMBEDDING: 1.0, MARKOV_PROJECTION: 1.0}
    vocabulary_row_tensors = (*DFlash.vocabulary_row_tensors, MARKOV_PROJECTION)

    @classmethod
    def new_config(cls, target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Config:
        return super().new_config(target, settings, layers, vocabulary) | {
            "markov_rank": min(MARKOV_RANK, target.config.hidden_size),
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__(target, config, vocabulary, settings)
        rank = config["markov_rank"]
        self.markov_head = nn.ModuleDict()
        self.markov_head["markov_w1"] = nn.Embedding(len(target.embedding), rank)
        self.markov_head["markov_w2"] = nn.Linear(rank, len(vocabulary), bias=False)
        self.confidence_head = nn.ModuleDict()
        self._confidence_reads_markov = bool(config.get("confidence_head_with_markov"))
        if config.get("enable_confidence_head"):
            inputs = config["hidden_size"] + (rank if self._confidence_reads_markov else 0)
            self.confidence_head["proj"] = nn.Linear(inputs, 1)

    def _objective(self) -> Loss:
        # The confidence head learns the true probability of acceptance, which needs the full softmax.
        return replace(choose_loss(self.settings, default=LOSSES["l1"]), full_softmax=True)

    @torch.no_grad()
    def calibrate(self, batch: Batch, warm: bool) -> None:
        """Also start a new Markov head with an output of zero, and with a slice of the target's embedding."""
        super().calibrate(batch, warm)
        if warm:
            return
        markov_embedding = self.get_parameter(MARKOV_EMBEDDING)
        columns = self.embedding[:, : markov_embedding.shape[1]].float()
        markov_embedding.copy_(F.rms_norm(columns - columns.mean(0), markov_embedding.shape[1:]) / 2)
        for parameter in (self.get_parameter(MARKOV_PROJECTION), *self.confidence_head.parameters()):
            parameter.zero_()

    def logit_terms(self, batch: Batch, blocks: Blocks) -> list[LogitTerm]:
        previous_ids = upload(batch.input_ids[blocks.label_rows], batch.states.device)
        terms = super().logit_terms(batch, blocks)
        embedded = F.embedding(previous_ids, self.get_parameter(MARKOV_EMBEDDING))
        return [*terms, (embedded, self.get_parameter(MARKOV_PROJECTION))]

    def confidence(self, terms: list[LogitTerm]) -> Tensor:
        """Return the logit of each step's predicted probability of acceptance."""
        used = terms if self._confidence_reads_markov else terms[:1]
        inputs = torch.cat([hidden for hidden, _ in used], -1)
        return self.confidence_head["proj"](inputs).squeeze(-1).float()

    def _block_loss(self, batch: Batch, blocks: Blocks, teacher: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        terms = self.logit_terms(batch, blocks)
        total, acceptance = distillation_loss(terms, teacher, rows, weights, self.objective, self.in_float8)
        if not self.confidence_head:
            return total
        return total + F.binary_cross_entropy_with_logits(self.confidence(terms), acceptance, weights, reduction="sum")

    def normalize_export(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors = super().normalize_export(tensors)
        if self.confidence_head:
            return tensors
        return {key: tensor for key, tensor in tensors.items() if not key.startswith("confidence_head")}
