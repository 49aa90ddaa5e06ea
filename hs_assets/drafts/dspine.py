"""DSpine: DFlash with causal blocks, in which each slot passes a message to the next one after every layer.

A slot's message is computed from its guess at the code of its own token. To score the candidates, the last layer's
message is computed again from the code of the token that was chosen.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hs_assets.drafts.base import Config
from hs_assets.drafts.block_config import ARCHITECTURES
from hs_assets.drafts.candidates import CANDIDATES, CandidateDraft, SlotOutputs, row_products, token_codes
from hs_assets.drafts.layers.blocks import Blocks
from hs_assets.drafts.layers.decoder import linear
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import compiled_on_cuda, upload

CODE_WIDTH = 1024
CODE_LOSS_WEIGHT = 1.0  # of the cosine distance between a slot's guess and its token's code
DEFAULT_EPSILON = 1e-6


class DSpine(CandidateDraft):
    """The DSpine draft. Its codebook is made from the target's head, and is not trained."""

    method = "dspine"
    architecture = ARCHITECTURES[method]
    transfer_codebook: Tensor

    @classmethod
    def new_config(cls, target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Config:
        config = super().new_config(target, settings, layers, vocabulary)
        width = min(CODE_WIDTH, config["hidden_size"])
        # With no block_size in this section, vLLM also serves shorter blocks.
        config["dflash_config"] |= {
            "causal": True,
            "transfer_dim": width,
            "message_dim": width // 2,
            "transition_top_k": CANDIDATES,
        }
        return config

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__(target, config, vocabulary, settings)
        section = config["dflash_config"]
        self.candidate_count = section["transition_top_k"]
        self.injection = Injection(config["hidden_size"], len(self.stack), section)
        self.register_buffer("transfer_codebook", torch.zeros(len(vocabulary), section["transfer_dim"]))

    def calibrate(self, batch: Batch, warm: bool) -> None:
        super().calibrate(batch, warm)
        if not warm:
            self.transfer_codebook.copy_(token_codes(self._head, self.transfer_codebook.shape[1]))

    def run_blocks(self, batch: Batch, blocks: Blocks) -> SlotOutputs:
        previous_codes = self._codes(batch, blocks.label_rows)
        anchor_codes = self._codes(batch, blocks.anchors[:, None])
        true_codes = self._codes(batch, (blocks.label_rows + 1) * blocks.valid)
        hidden, layers = self._prepare_layers(batch, blocks)
        distances = []
        for layer, readout, write in zip(layers, self.injection.readouts, self.injection.writes, strict=True):
            before_message = layer(hidden)
            hidden, distance = self.injection(before_message, readout, write, anchor_codes, true_codes)
            distances.append(distance)
        refined = self._final_norm(self.injection.with_known_codes(before_message, previous_codes))
        return SlotOutputs(
            hidden=self._final_norm(hidden),
            score=lambda candidates: row_products(self._head, candidates, refined),
            auxiliary_loss=CODE_LOSS_WEIGHT * torch.stack(distances).mean(0),
        )

    def _codes(self, batch: Batch, rows: np.ndarray) -> Tensor:
        """Return the codes of the tokens at these rows, scaled to an RMS of 1."""
        codes = F.embedding(upload(batch.input_ids[rows], batch.states.device), self.transfer_codebook)
        return codes * codes.shape[-1] ** 0.5


class Injection(nn.Module):
    """Adds a gated message from each slot's predecessor to its residual stream. The anchor's slot receives none."""

    def __init__(self, hidden: int, depth: int, section: Config) -> None:
        super().__init__()
        code_width = section["transfer_dim"]
        message_width = section["message_dim"]
        self._epsilon = section.get("transfer_space_eps", DEFAULT_EPSILON)
        self.readouts = nn.ModuleList(linear(hidden, code_width) for _ in range(depth))
        self.writes = nn.ModuleList(linear(message_width, hidden, gain=0) for _ in range(depth))
        self.message = linear(code_width, message_width)
        self.receiver_gate = linear(code_width, message_width)
        self.predecessor_gate = linear(code_width, message_width)
        self.gate_bias = nn.Parameter(torch.zeros(message_width))

    @compiled_on_cuda
    def forward(
        self, slots: Tensor, readout: nn.Module, write: nn.Module, anchor_codes: Tensor, true_codes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the slots after one layer's messages, and the cosine distance of each guess from its true code."""
        guesses = self._guess_codes(slots, readout)
        previous_codes = torch.cat([anchor_codes, guesses[:, :-1]], 1)
        distance = 1 - (guesses.float() * true_codes).mean(-1)
        return self._receive(slots, guesses, previous_codes, write), distance

    @compiled_on_cuda
    def with_known_codes(self, slots: Tensor, previous_codes: Tensor) -> Tensor:
        """Return the slots after the last layer's messages, when the token before each one is known."""
        return self._receive(slots, self._guess_codes(slots, self.readouts[-1]), previous_codes, self.writes[-1])

    def _guess_codes(self, slots: Tensor, readout: nn.Module) -> Tensor:
        drafting = slots[:, 1:]
        projected = readout((drafting / (_rms(drafting) + self._epsilon)).to(slots.dtype)).float()
        unit = projected / (projected.norm(dim=-1, keepdim=True) + self._epsilon)
        return (unit * unit.shape[-1] ** 0.5).to(slots.dtype)

    def _receive(self, slots: Tensor, guesses: Tensor, previous_codes: Tensor, write: nn.Module) -> Tensor:
        gate = torch.sigmoid(self.receiver_gate(guesses) + self.predecessor_gate(previous_codes) + self.gate_bias)
        update = _rms(slots[:, 1:]) * write(gate * self.message(previous_codes))
        return (slots + F.pad(update, (0, 0, 1, 0))).to(slots.dtype)


def _rms(states: Tensor) -> Tensor:
    return states.float().square().mean(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny).sqrt()
