"""The loss and the proposals of the methods that draft one token after another: EAGLE3 and MTP."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hs_assets.drafts.base import Config, Draft, Proposals
from hs_assets.drafts.distillation import LogitTerm, Teacher, distillation_loss, greedy_tokens
from hs_assets.drafts.layers.rollout import Rollouts, find_rollouts
from hs_assets.drafts.losses import LOSSES, choose_loss
from hs_assets.drafts.state_probe import StateProbe
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import upload


class AutoregressiveDraft(Draft):
    """A draft that is trained on multi-step rollouts, which EAGLE3 calls training-time test."""

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__(target, config, vocabulary, settings)
        self.objective = choose_loss(settings, default=LOSSES["kl"])
        self.teacher = Teacher(target.head, vocabulary, self.objective)
        self.probe: StateProbe | None = None

    @abstractmethod
    def unroll(self, batch: Batch, rollouts: Rollouts) -> list[Tensor]:
        """Return each step's input to the LM head, as [rollouts, hidden]."""

    def head_weight(self) -> Tensor:
        """Return the weight of the LM head. By default it is the target's."""
        return self.teacher.weight

    def loss(self, batch: Batch, step: int) -> Tensor:
        device = batch.states.device
        prompt_weight = self.settings.prompt_weight
        supervised = replace(batch, loss_mask=np.ones_like(batch.loss_mask)) if prompt_weight else batch
        rollouts = find_rollouts(supervised, self.steps, device)
        teacher_rows, label_indices, weights = rollouts.targets()
        if prompt_weight:
            in_answer = np.roll(batch.loss_mask, -1)[rollouts.host_rows, None]
            weights = weights * upload(np.where(in_answer, 1, prompt_weight).astype(np.float32), device)

        outputs = self.unroll(batch, rollouts)
        terms = self._logit_terms(outputs)
        teacher = self.teacher(batch.states, teacher_rows)
        total, _ = distillation_loss(terms, teacher, label_indices, weights, self.objective, self.in_float8)

        state_weight = self.settings.state_weight
        if self.probe and state_weight:
            return total + state_weight * (weights.sum(1) * self.probe(outputs[0], batch.states[teacher_rows])).sum()
        return total

    def propose(self, batch: Batch) -> Proposals:
        rollouts = find_rollouts(batch, self.steps, batch.states.device)
        tokens = greedy_tokens(self._logit_terms(self.unroll(batch, rollouts)))
        return Proposals(self.vocabulary[tokens], rollouts.label_rows, rollouts.valid)

    def _logit_terms(self, outputs: list[Tensor]) -> list[LogitTerm]:
        return [(torch.stack(outputs, 1), self.head_weight())]
