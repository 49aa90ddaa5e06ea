"""What DFlash 2 and DSpine share: each slot's most likely tokens are scored again, given the token before the slot.

A server walks the block from left to right, and takes each slot's best candidate. A drafted token counts only if those
before it were accepted, so training and the prediction can both use the true token before it.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hs_assets.drafts.dflash import DFlash
from hs_assets.drafts.distillation import distillation_loss, logit_chunks
from hs_assets.drafts.layers.blocks import Blocks
from hs_assets.drafts.losses import LOSSES, Loss, choose_loss
from hs_assets.states.shards import Batch

CANDIDATES = 16  # of each slot, in a new draft
DEFAULT_LOSS = replace(LOSSES["kl"], temperature=0.6)
SEARCH_GROUP = 128  # logits. See `top_tokens`.


@dataclass(frozen=True)
class SlotOutputs:
    """The result of one pass over some blocks."""

    hidden: Tensor  # [blocks, steps, hidden]: the input of the LM head, whose largest logits are the candidates
    score: Callable[[Tensor], Tensor]  # returns the final logits of candidates of [blocks, steps, candidates]
    auxiliary_loss: Tensor | float = 0.0  # of each step


class CandidateDraft(DFlash):
    """A block draft that chooses each token among a few candidates."""

    candidate_count: int

    @abstractmethod
    def run_blocks(self, batch: Batch, blocks: Blocks) -> SlotOutputs:
        """Run the layers on the blocks."""

    def _objective(self) -> Loss:
        return choose_loss(self.settings, DEFAULT_LOSS)

    def _block_loss(self, batch: Batch, blocks: Blocks, teacher: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        """Return the loss of the logits that find the candidates, plus that of the candidates' final logits."""
        outputs = self.run_blocks(batch, blocks)
        found: list[Tensor] = []

        def find_candidates(logits: Tensor) -> None:
            found.append(top_tokens(logits, self.candidate_count))

        terms = [(outputs.hidden, self._head)]
        total, _ = distillation_loss(terms, teacher, rows, weights, self.objective, self.in_float8, find_candidates)
        candidates = torch.cat(found).view(*rows.shape, -1)
        probabilities = teacher[rows[..., None], candidates].float()
        total = total + candidate_loss(outputs.score(candidates), probabilities, weights, self.objective)
        return total + (weights * outputs.auxiliary_loss).sum()

    def candidate_logits(self, batch: Batch, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Return each step's candidates and their final logits, both as [blocks, steps, candidates]."""
        outputs = self.run_blocks(batch, blocks)
        chunks = logit_chunks([(outputs.hidden, self._head)])
        found = [top_tokens(logits, self.candidate_count) for logits in chunks]
        candidates = torch.cat(found).view(*blocks.valid.shape, -1)
        return candidates, outputs.score(candidates)

    def _greedy_tokens(self, batch: Batch, blocks: Blocks) -> Tensor:
        candidates, logits = self.candidate_logits(batch, blocks)
        return candidates.gather(-1, logits.argmax(-1, keepdim=True)).squeeze(-1)


def candidate_loss(logits: Tensor, teacher: Tensor, weights: Tensor, loss: Loss) -> Tensor:
    """Return the summed loss of a softmax over the candidates. `teacher` has the target's probability of each."""
    log_q = logits.log_softmax(-1)
    cross_entropy = -(teacher * log_q).sum(-1)
    acceptance = torch.minimum(teacher, log_q.exp()).sum(-1)
    # A step whose token is not a candidate has nothing to learn here, but the steps after it are not reached.
    with_misses = cross_entropy.detach() - teacher.sum(-1).clamp(min=1e-9).log()
    cross_entropy_weight, rejection_weight = loss.term_weights(weights, with_misses, acceptance.detach())
    total = (cross_entropy_weight * cross_entropy).sum()
    return total if rejection_weight is None else total + (rejection_weight * (1 - acceptance)).sum()


def top_tokens(logits: Tensor, count: int) -> Tensor:
    """Return the indices of each row's `count` largest logits.

    They all lie in the `count` groups with the largest maxima. Finding those reads the logits once, unlike `topk`.
    """
    group_size = math.gcd(logits.shape[1], SEARCH_GROUP)
    groups = logits.unflatten(1, (-1, group_size))
    best_groups = groups.amax(-1).topk(min(count, groups.shape[1]), sorted=False).indices
    tokens = (best_groups[..., None] * group_size + torch.arange(group_size, device=logits.device)).flatten(1)
    return tokens.gather(1, logits.gather(1, tokens).topk(count).indices)


def row_products(table: Tensor, candidates: Tensor, vectors: Tensor) -> Tensor:
    """Return the product of each step's vector with its candidates' rows of the table, in float32."""
    return (F.embedding(candidates, table) @ vectors[..., None]).squeeze(-1).float()


@torch.no_grad()
def token_codes(table: Tensor, width: int) -> Tensor:
    """Return a unit vector for each row of an embedding or a head: its whitened leading principal components."""
    rows = F.normalize(table.float(), dim=1)
    rows -= rows.mean(0)
    variances, directions = torch.linalg.eigh((rows.T @ rows).cpu())  # ascending
    whitening = directions[:, -width:] * variances[-width:].clamp(min=1e-6 * float(variances[-1])).rsqrt()
    return F.normalize(rows @ whitening.to(rows.device), dim=1)
