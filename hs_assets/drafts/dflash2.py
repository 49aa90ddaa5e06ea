"""DFlash 2: DFlash with convolutions along the block, and a selector that chooses among each slot's candidates."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hs_assets.drafts.base import Config
from hs_assets.drafts.block_config import ARCHITECTURES
from hs_assets.drafts.candidates import CANDIDATES, CandidateDraft, SlotOutputs, row_products, token_codes
from hs_assets.drafts.layers.block_layer import DFlash2Layer
from hs_assets.drafts.layers.blocks import Blocks
from hs_assets.drafts.layers.decoder import linear
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import upload

CONV_TAPS = 2
CONV_GROUP_SIZE = 16
SELECTOR_RANK = 256


class DFlash2(CandidateDraft):
    """The DFlash 2 draft. A new one starts as DFlash: its convolutions and its selector change nothing."""

    method = "dflash2"
    architecture = ARCHITECTURES[method]
    embedding_lr_multipliers: ClassVar = {
        "candidate_selector.predecessor_codebook": 1.0,
        "candidate_selector.successor_codebook": 0.1,  # its entries start 16 times smaller
    }

    @classmethod
    def new_config(cls, target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Config:
        config = super().new_config(target, settings, layers, vocabulary)
        config["dflash_config"] |= {
            "conv_kernel_size": CONV_TAPS,
            "conv_group_size": math.gcd(CONV_GROUP_SIZE, config["hidden_size"]),
            "selector_rank": min(SELECTOR_RANK, config["hidden_size"]),
            "selector_top_k": CANDIDATES,
        }
        return config

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__(target, config, vocabulary, settings)
        section = config["dflash_config"]
        self.candidate_count = section["selector_top_k"]
        self.candidate_selector = CandidateSelector(config["hidden_size"], len(vocabulary), section["selector_rank"])

    def _new_layer(self, config: Any) -> DFlash2Layer:
        return DFlash2Layer(config)

    @torch.no_grad()
    def calibrate(self, batch: Batch, warm: bool) -> None:
        """Also start new codebooks from the target's head, so that similar tokens start with similar codes."""
        super().calibrate(batch, warm)
        if warm:
            return
        selector = self.candidate_selector
        rank = selector.successor_codebook.shape[1]
        selector.successor_codebook.copy_(token_codes(self._head, rank))
        selector.predecessor_codebook.copy_(selector.successor_codebook * rank**0.5)

    def run_blocks(self, batch: Batch, blocks: Blocks) -> SlotOutputs:
        [(hidden, head)] = self.logit_terms(batch, blocks)
        previous_ids = upload(batch.input_ids[blocks.label_rows], hidden.device)

        def score(candidates: Tensor) -> Tensor:
            return row_products(head, candidates, hidden) + self.candidate_selector(hidden, previous_ids, candidates)

        return SlotOutputs(hidden, score)


class CandidateSelector(nn.Module):
    """A low-rank trilinear score of the previous token, the slot's hidden state and the candidate."""

    def __init__(self, hidden: int, vocabulary_size: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.zeros(vocabulary_size, rank))
        self.successor_codebook = nn.Parameter(torch.zeros(vocabulary_size, rank))
        self.hidden_projection = linear(hidden, rank, gain=0)

    def forward(self, hidden: Tensor, previous_ids: Tensor, candidates: Tensor) -> Tensor:
        query = F.embedding(previous_ids, self.predecessor_codebook) * self.hidden_projection(hidden)
        return row_products(self.successor_codebook, candidates, query)
