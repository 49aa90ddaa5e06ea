"""DSpark: DFlash, with a Markov head that ties each drafted token to the one before, and a confidence head."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hs_assets.drafts.base import Config
from hs_assets.drafts.dflash import DFlash
from hs_assets.drafts.distillation import Term
from hs_assets.drafts.layers.blocks import Blocks
from hs_assets.drafts.losses import Loss, objective
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import upload
from hs_assets.utils.errors import UserError

RANK = 256


class DSpark(DFlash):
    method, architecture = "dspark", "Qwen3DSparkModel"
    tables: ClassVar = {"markov_head.markov_w1.weight": 1.0, "markov_head.markov_w2.weight": 1.0}
    from_anchor = True

    @classmethod
    def new_config(cls, target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Config:
        return super().new_config(target, settings, layers, vocabulary) | {
            "markov_rank": min(RANK, target.config.hidden_size),
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }

    @classmethod
    def _own_keys(cls, layers: list[int], mask: int, from_anchor: bool, **more: Any) -> Config:
        """vLLM's model reads them from the section, and its speculator from the top."""
        keys = super()._own_keys(layers, mask, from_anchor, **more)
        return keys | {key: value for key, value in keys["dflash_config"].items() if key not in more}

    @classmethod
    def read_config(cls, config: Config, target: TargetParts, name: str) -> Config | None:
        native = super().read_config(config, target, name)
        if native and (native.get("markov_head_type", "vanilla") != "vanilla" or not native.get("markov_rank")):
            raise UserError(f"{name} lacks a Markov head of the type vanilla, the only kind that vLLM serves.")
        return native

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__(target, config, vocabulary, settings)
        rank, hidden = config["markov_rank"], config["hidden_size"]
        tables = {
            "markov_w1": nn.Embedding(len(target.embedding), rank),
            "markov_w2": nn.Linear(rank, len(vocabulary), False),
        }
        self.markov_head, self.confidence_head = nn.ModuleDict(tables), nn.ModuleDict()
        self._inputs = 2 if config.get("confidence_head_with_markov") else 1
        if config.get("enable_confidence_head"):
            self.confidence_head["proj"] = nn.Linear(hidden + rank * (self._inputs - 1), 1)

    def _objective(self) -> Loss:
        return replace(objective(self.settings, "l1"), whole=True)  # the confidence head learns true acceptance

    @torch.no_grad()
    def calibrate(self, batch: Batch, warm: bool) -> None:
        """The Markov head starts with no say, and with like rows for tokens that the target embeds alike."""
        super().calibrate(batch, warm)
        if not warm:
            first, second = (self.get_parameter(name) for name in self.tables)
            picked = self.embedding[:, : first.shape[1]].float()
            first.copy_(F.rms_norm(picked - picked.mean(0), first.shape[1:]) / 2)
            for parameter in (second, *self.confidence_head.parameters()):
                parameter.zero_()

    def terms(self, batch: Batch, blocks: Blocks) -> list[Term]:
        before = upload(batch.input_ids[blocks.label_rows], batch.states.device)
        first, second = (self.get_parameter(name) for name in self.tables)
        return [*super().terms(batch, blocks), (F.embedding(before, first), second)]

    def confidence(self, terms: list[Term]) -> Tensor:
        """The logit of each step's chance of acceptance."""
        inputs = torch.cat([hidden for hidden, _ in terms[: self._inputs]], -1)
        return self.confidence_head["proj"](inputs).squeeze(-1).float()

    def _further_loss(self, terms: list[Term], acceptance: Tensor, weights: Tensor) -> Tensor | float:
        if not self.confidence_head:
            return 0.0
        return F.binary_cross_entropy_with_logits(self.confidence(terms), acceptance, weights, reduction="sum")

    def usual_names(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        unused = ("mask_embedding", *(() if self.confidence_head else ("confidence_head",)))
        return {key: tensor for key, tensor in super().usual_names(tensors).items() if not key.startswith(unused)}
