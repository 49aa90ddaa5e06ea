"""What the methods that draft one token after another share: their loss and their proposals."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hs_assets.drafts.base import Config, Draft, Proposals
from hs_assets.drafts.distillation import Teacher, Term, choose, distil
from hs_assets.drafts.layers.rollout import Chains, find_chains
from hs_assets.drafts.losses import objective
from hs_assets.drafts.state_probe import StateProbe
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import upload


class ChainDraft(Draft):
    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__(target, config, vocabulary, settings)
        self.objective = objective(settings, "kl")
        self.teacher = Teacher(target.head, vocabulary, self.objective)
        self.probe: StateProbe | None = None

    @abstractmethod
    def unroll(self, batch: Batch, chains: Chains) -> list[Tensor]:
        """Each step's input to the head, [chains, hidden]."""

    def head_weight(self) -> Tensor:
        """The target's, unless the method has its own."""
        return self.teacher.weight

    def loss(self, batch: Batch, step: int) -> Tensor:
        device, share = batch.states.device, self.settings.prompt_weight
        taught = replace(batch, loss_mask=np.ones_like(batch.loss_mask)) if share else batch
        chains = find_chains(taught, self.steps, device)
        teachers, places, weights = chains.lessons()
        if share:
            in_answer = np.roll(batch.loss_mask, -1)[chains.host_rows, None]
            weights = weights * upload(np.where(in_answer, 1, share).astype(np.float32), device)
        outputs = self.unroll(batch, chains)
        terms, teacher = self._terms(outputs), self.teacher(batch.states, teachers)
        total = distil(terms, teacher, places, weights, self.objective, self.settings.float8)[0]
        if self.probe and (worth := self.settings.state_weight):
            return total + worth * (weights.sum(1) * self.probe(outputs[0], batch.states[teachers])).sum()
        return total

    def propose(self, batch: Batch) -> Proposals:
        chains = find_chains(batch, self.steps, batch.states.device)
        choices = choose(self._terms(self.unroll(batch, chains)))
        return Proposals(self.vocabulary[choices], chains.label_rows, chains.valid)

    def _terms(self, outputs: list[Tensor]) -> list[Term]:
        return [(torch.stack(outputs, 1), self.head_weight())]
