"""DFlash: a few Qwen3 layers that draft a whole block in one pass, with the target's hidden states as their context.

A block has a row of slots. The first holds the anchor, which is the last known token, and the others hold a mask token.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Qwen3Config

from hs_assets.drafts.base import Config, Draft, Proposals
from hs_assets.drafts.block_config import ARCHITECTURES, attention_pattern, block_keys, read_block_config
from hs_assets.drafts.distillation import LogitTerm, Teacher, distillation_loss, greedy_tokens
from hs_assets.drafts.formats import layer_config
from hs_assets.drafts.layers.block_attention import TILE, BlockAttention
from hs_assets.drafts.layers.block_layer import DFlashLayer
from hs_assets.drafts.layers.blocks import Blocks, all_blocks, sample_blocks
from hs_assets.drafts.layers.decoder import Rope, answer_states, final_state_rms, linear, set_input_scale
from hs_assets.drafts.layers.rollout import step_weights
from hs_assets.drafts.losses import LOSSES, Loss, choose_loss
from hs_assets.drafts.sizes import decoder_like
from hs_assets.drafts.vocabulary import vocabulary_tensors
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import compiled_on_cuda, upload

DEFAULT_DEPTH = 5
MAX_PROPOSED_BLOCKS = 2048  # in one forward pass


class DFlash(Draft):
    """The DFlash draft. It uses the target's LM head, unless its vocabulary is reduced or its folder has a head."""

    method = "dflash"
    architecture = ARCHITECTURES[method]
    reads_mask_file = True
    can_widen_attention = True
    samples_from_anchor = False  # whether the anchor's slot drafts a token too, in a new draft
    embedding: Tensor
    own_head: Tensor | None  # a frozen LM head in place of the target's
    input_scale: Tensor

    @classmethod
    def new_config(cls, target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Config:
        depth = settings.depth or DEFAULT_DEPTH
        # The last token is unused or rare. One with an embedding of zeros would give every mask slot a query of zeros.
        mask_token = int(target.embedding.any(1).nonzero()[-1])
        return {
            "architectures": [cls.architecture],
            "model_type": "qwen3",
            "num_hidden_layers": depth,
            "layer_types": ["full_attention"] * depth,
            **decoder_like(target.config),
            "vocab_size": len(target.embedding),
            "draft_vocab_size": len(vocabulary),
            "num_target_layers": target.config.num_hidden_layers,
            "block_size": settings.steps if cls.samples_from_anchor else settings.steps + 1,
            **block_keys(cls.method, layers, mask_token, cls.samples_from_anchor),
        }

    @classmethod
    def read_config(cls, config: Config, target: TargetParts, name: str) -> Config | None:
        return read_block_config(cls.method, config, target, name)

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__(target, config, vocabulary, settings)
        section = config["dflash_config"]
        self.layers = section["target_layer_ids"]
        self._mask_token = section["mask_token_id"]
        self._unused_slots = 0 if section["sample_from_anchor"] else 1  # the anchor's slot, if it drafts nothing
        self.max_steps = config["block_size"] - self._unused_slots if config.get("block_size") else None

        qwen = layer_config(Qwen3Config, config)
        hidden = qwen.hidden_size
        target_width = target.head.weight.shape[1]
        self._head_dim = qwen.head_dim
        self.rope = Rope(qwen)
        self.fc = linear(len(self.layers) * target_width, hidden)
        self.hidden_norm = nn.RMSNorm(hidden, qwen.rms_norm_eps)
        self.norm = nn.RMSNorm(hidden, qwen.rms_norm_eps)
        self.stack = nn.ModuleList(self._new_layer(qwen) for _ in range(qwen.num_hidden_layers))
        self._patterns = [attention_pattern(config, number) for number in range(len(self.stack))]

        self.objective = self._objective()
        self._logit_scale = target.head.scale
        self.teacher = Teacher(target.head, vocabulary, self.objective)
        head = target.head.weight[vocabulary.cpu()] if len(vocabulary) < len(target.embedding) else None
        if hidden != target_width:
            head = torch.zeros(len(vocabulary), hidden)  # its folder must have one
        self.register_buffer("own_head", head, persistent=False)
        self.register_buffer("embedding", target.embedding, persistent=False)
        self.register_buffer("input_scale", torch.ones(len(self.layers), target_width))

    @property
    def _block_size(self) -> int:
        return self.steps + self._unused_slots

    def _new_layer(self, config: Any) -> DFlashLayer:
        return DFlashLayer(config)

    def _objective(self) -> Loss:
        return choose_loss(self.settings, default=LOSSES["dpace"])

    def calibrate(self, batch: Batch, warm: bool) -> None:
        set_input_scale(self.input_scale, self.fc, answer_states(batch)[:, :-1], warm)
        self.config["block_size"] = self._block_size
        self.max_steps = self.steps
        if not warm:
            self.norm.weight.data.copy_(final_state_rms(batch) * self._logit_scale)

    def loss(self, batch: Batch, step: int) -> Tensor:
        device = batch.states.device
        share = self.settings.anchor_share or 1.0
        blocks = sample_blocks(batch, self.steps, share, [self.settings.seed, step], self._min_blocks(batch))
        # The weight falls by a factor of e over 4 steps in a block of 8, and over 7 steps in a block of 16.
        decay = math.exp(-1 / (1 + 3 * (self.steps + 1) / 8))
        weights = upload(step_weights(blocks.valid, decay) * blocks.anchor_weights[:, None], device)
        teacher_rows, label_indices = np.unique(blocks.label_rows, return_inverse=True)
        teacher = self.teacher(batch.states, upload(teacher_rows, device))
        return self._block_loss(batch, blocks, teacher, upload(label_indices, device), weights)

    def _block_loss(self, batch: Batch, blocks: Blocks, teacher: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        """Return the summed loss of the blocks. `rows` says which row of `teacher` is each step's label."""
        terms = self.logit_terms(batch, blocks)
        return distillation_loss(terms, teacher, rows, weights, self.objective, self.in_float8)[0]

    def propose(self, batch: Batch) -> Proposals:
        blocks = all_blocks(batch, self.steps)
        usable = np.flatnonzero(blocks.valid[:, 0])
        groups = np.array_split(usable, len(usable) // MAX_PROPOSED_BLOCKS + 1)
        parts = [blocks.take(group, self._min_blocks(batch)) for group in groups]
        tokens = torch.cat([self.vocabulary[self._greedy_tokens(batch, part)] for part in parts])
        label_rows = np.vstack([part.label_rows for part in parts])
        return Proposals(tokens, label_rows, np.vstack([part.valid for part in parts]))

    def _greedy_tokens(self, batch: Batch, blocks: Blocks) -> Tensor:
        return greedy_tokens(self.logit_terms(batch, blocks))

    def _min_blocks(self, batch: Batch) -> int:
        """Return the number of blocks to pad to. On a GPU, fewer than two tiles of slots would cause a recompile."""
        return TILE // self._block_size + 1 if batch.states.is_cuda else 1

    def logit_terms(self, batch: Batch, blocks: Blocks) -> list[LogitTerm]:
        """Run the layers on the blocks, and return the hidden states and heads that make each step's logits."""
        hidden, layers = self._prepare_layers(batch, blocks)
        for layer in layers:
            hidden = layer(hidden)
        return [(self._final_norm(hidden), self._head)]

    @property
    def _head(self) -> Tensor:
        return self.teacher.weight if self.own_head is None else self.own_head

    def _prepare_layers(self, batch: Batch, blocks: Blocks) -> tuple[Tensor, list[Callable[[Tensor], Tensor]]]:
        """Return the slots' embeddings, as [blocks, slots, hidden], and a function that runs each layer on them."""
        device = batch.states.device
        slots = self._block_size
        rows = len(batch.input_ids)
        ids = np.full((len(blocks.anchors), slots), self._mask_token)
        ids[:, 0] = batch.input_ids[blocks.anchors]
        positions = np.arange(rows) - (np.cumsum(batch.lengths) - batch.lengths).repeat(batch.lengths)
        context_rotation = self.rope(upload(positions, device))
        slot_rotation = self.rope(upload((positions[blocks.anchors, None] + np.arange(slots)).ravel(), device))
        attentions = {pattern: BlockAttention(blocks, slots, rows, *pattern) for pattern in set(self._patterns)}

        context = self._encode_context(batch.states)
        # If the first layer's input needs a gradient, it compiles like the other layers' inputs.
        hidden = self.embedding[upload(ids, device)].requires_grad_(torch.is_grad_enabled())
        return hidden, [
            partial(layer, attentions[pattern], slot_rotation, context, context_rotation)
            for layer, pattern in zip(self.stack, self._patterns, strict=True)
        ]

    @compiled_on_cuda
    def _encode_context(self, states: Tensor) -> Tensor:
        return self.hidden_norm(self.fc((states[:, :-1] * self.input_scale).flatten(1)))

    @compiled_on_cuda
    def _final_norm(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden[:, self._unused_slots :]).contiguous()

    def export(self) -> dict[str, Tensor]:
        state = self.state_dict()
        state["fc.weight"] = state["fc.weight"] * state.pop("input_scale").flatten()
        for number in range(len(self.stack)):
            mlp = f"stack.{number}.mlp"
            gate_up = state.pop(f"{mlp}.gate_up.weight")
            state[f"{mlp}.gate_proj.weight"], state[f"{mlp}.up_proj.weight"] = gate_up.chunk(2)
        if self.own_head is not None:
            state["lm_head.weight"] = self.own_head
        tensors = {_served_name(name): tensor for name, tensor in state.items()}
        return tensors | vocabulary_tensors(self.vocabulary.cpu(), len(self.embedding))

    def load_export(self, tensors: dict[str, Tensor]) -> None:
        state: dict[str, Any] = {name: tensors.get(_served_name(name)) for name in self.state_dict()}
        for number in range(len(self.stack)):
            halves = [tensors[f"layers.{number}.mlp.{half}_proj.weight"] for half in ("gate", "up")]
            state[f"stack.{number}.mlp.gate_up.weight"] = torch.cat(halves)
        if not self.config.pop("is_neox_style", True):
            state = {name: _as_neox(name, tensor, self._head_dim) for name, tensor in state.items()}
        self.load_state_dict(state | {"input_scale": torch.ones_like(self.input_scale)})

    def normalize_export(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors without their prefix, and adopt the folder's LM head if it has one."""
        tensors = {key.removeprefix("model."): tensor for key, tensor in tensors.items()}
        tensors.pop("mask_embedding", None)  # vLLM takes that only from a file of its own
        head = tensors.get("lm_head.weight")
        if head is not None and head.shape == (len(self.vocabulary), self.embedding.shape[1]):
            self.own_head = head
        return tensors


def _as_neox(name: str, tensor: Tensor, head_dim: int) -> Tensor:
    """Return a tensor that was trained with interleaved RoPE, reordered for RoPE on the two halves of each head."""
    if not {"q_proj", "k_proj", "q_norm", "k_norm"} & set(name.split(".")):
        return tensor
    return tensor.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def _served_name(name: str) -> str:
    """Return the name under which servers load one of our tensors."""
    if not name.startswith("stack."):
        return name
    _, number, rest = name.split(".", 2)
    rest = {"k_norm": "k_norm.weight", "mlp.down.weight": "mlp.down_proj.weight"}.get(rest, rest)
    if rest.startswith(("q_", "k_", "v_", "o_")):
        rest = f"self_attn.{rest}"
    return f"layers.{number}.{rest}"
