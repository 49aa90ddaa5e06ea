"""DFlash: a few Qwen3 layers that draft a whole block in one pass, with the target's states as their context."""

import copy
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3Config

from hs_assets.drafts.base import Config, Draft, Proposals
from hs_assets.drafts.distillation import Teacher, Term, choose, distil
from hs_assets.drafts.formats import kind_of, require_fit
from hs_assets.drafts.layers.block_attention import TILE, Sight
from hs_assets.drafts.layers.blocks import Blocks, all_blocks, sample_blocks
from hs_assets.drafts.layers.decoder import (
    MLP,
    Rope,
    answer_states,
    decoder_like,
    even_out,
    last_state_size,
    linear,
    rotate,
)
from hs_assets.drafts.layers.rollout import step_weights
from hs_assets.drafts.losses import Loss, objective
from hs_assets.drafts.vocabulary import vocabulary_tensors
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import compiled_on_cuda, upload
from hs_assets.utils.errors import UserError

DEPTH, ANCHOR_SHARE = 5, 0.25
BLOCKS_AT_ONCE = 2048  # when proposing


class DFlash(Draft):
    method, architecture = "dflash", "DFlashDraftModel"
    full_vocabulary = True
    from_anchor = False  # whether the anchor's own slot drafts a token, where the config does not say
    embedding: Tensor
    own_head: Tensor | None
    input_scale: Tensor

    @classmethod
    def new_config(cls, target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Config:
        depth = settings.depth or DEPTH
        return {
            "architectures": [cls.architecture],
            "model_type": "qwen3",
            "num_hidden_layers": depth,
            "layer_types": ["full_attention"] * depth,
            **decoder_like(target.config),
            "vocab_size": len(target.embedding),
            "draft_vocab_size": len(vocabulary),
            "num_target_layers": target.config.num_hidden_layers,
            "block_size": settings.steps + (not cls.from_anchor),
            # The last row is a spare or a rare one. A row of zeros would give every mask the same query, of zeros.
            **cls._own_keys(layers, int(target.embedding.any(1).nonzero()[-1]), cls.from_anchor),
        }

    @classmethod
    def _own_keys(cls, layers: list[int], mask: int, from_anchor: bool, **more: Any) -> Config:
        own = {"mask_token_id": mask, "target_layer_ids": layers, "sample_from_anchor": from_anchor}
        return {"dflash_config": more | own}

    @classmethod
    def read_config(cls, config: Config, target: TargetParts, name: str) -> Config | None:
        if kind_of(config) not in (cls.method, cls.architecture.lower(), f"{cls.method}draftmodel"):
            return None
        if "transformer_layer_config" in config:
            own = {k: v for k, v in config.items() if not k.startswith(("speculators_", "transformer_", "auto_map"))}
            config = config["transformer_layer_config"] | {"sample_from_anchor": False} | own
            config["dflash_config"] = {
                "target_layer_ids": [index - 1 for index in config.pop("aux_hidden_state_layer_ids", None) or ()],
                **({"causal": not config.get("sliding_window_non_causal", True)} if cls.method == "dflash" else {}),
            }
        more = config.get("dflash_config") or {}
        keys = config | more
        indices, mask = config.get("eagle_aux_hidden_state_layer_ids"), keys.get("mask_token_id")
        layers = [index - 1 for index in indices] if indices else keys.get("target_layer_ids")
        if not layers or layers != sorted(layers) or not isinstance(mask, int) or not 0 <= mask < len(target.embedding):
            raise UserError(
                f"{name} needs ascending target_layer_ids and a mask_token_id of this target in its config."
            )
        odd = ("attention_bias", "attention_sink_bias", "add_swa_attention_sink_bias", "attention_value_scale")
        if unknown := [key for key in (*odd, "use_swa") if keys.get(key)]:
            raise UserError(f"{name} sets {unknown[0]}, which cannot be trained or scored.")
        require_fit(config, layers, target, name)
        rest = {key: value for key, value in more.items() if key in ("causal", "swa_window_size")}
        own = cls._own_keys(layers, mask, keys.get("sample_from_anchor", cls.from_anchor), **rest)
        return config | own | {"architectures": [cls.architecture]}

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__(target, config, vocabulary, settings)
        own = config["dflash_config"]
        self.layers, self._mask = own["target_layer_ids"], own["mask_token_id"]
        self._idle = int(not own["sample_from_anchor"])  # slots that draft nothing
        self.max_steps = config["block_size"] - self._idle if config.get("block_size") else None
        shape: Any = Qwen3Config(**copy.deepcopy({k: v for k, v in config.items() if k != "layer_types"}))
        hidden, eps = shape.hidden_size, shape.rms_norm_eps
        self.rope, self.fc = Rope(shape), linear(len(self.layers) * hidden, hidden)
        self.hidden_norm, self.norm = nn.RMSNorm(hidden, eps), nn.RMSNorm(hidden, eps)
        self.stack = nn.ModuleList(Layer(shape, settings.float8) for _ in range(shape.num_hidden_layers))
        self._views = [_view(config, number) for number in range(len(self.stack))]

        self.objective, self._logit_scale = self._objective(), target.head.scale
        self.teacher = Teacher(target.head, vocabulary, self.objective)
        reduced = len(vocabulary) < len(target.embedding)
        self.register_buffer("own_head", target.head.weight[vocabulary.cpu()] if reduced else None, persistent=False)
        self.register_buffer("embedding", target.embedding, persistent=False)
        self.register_buffer("input_scale", torch.ones(len(self.layers), hidden))

    def _objective(self) -> Loss:
        return objective(self.settings, "dpace")

    def calibrate(self, batch: Batch, warm: bool) -> None:
        even_out(self.input_scale, self.fc, answer_states(batch)[:, :-1], warm)
        self.config["block_size"], self.max_steps = self.steps + self._idle, self.steps
        if not warm:
            self.norm.weight.data.copy_(last_state_size(batch) * self._logit_scale)

    def loss(self, batch: Batch, step: int) -> Tensor:
        device, share = batch.states.device, self.settings.anchor_share or ANCHOR_SHARE
        blocks = sample_blocks(batch, self.steps, share, [self.settings.seed, step], self._least(batch))
        decay = math.exp(-1 / (1 + 3 * (self.steps + 1) / 8))  # e-fold in 4 steps of a block of 8, and in 7 of 16
        weights = upload(step_weights(blocks.valid, decay) * blocks.stands_for[:, None], device)
        rows, places = np.unique(blocks.label_rows, return_inverse=True)
        terms = self.terms(batch, blocks)
        teacher = self.teacher(batch.states, upload(rows, device))
        total, acceptance = distil(terms, teacher, upload(places, device), weights, self.objective)
        return total + self._further_loss(terms, acceptance, weights)

    def _further_loss(self, terms: list[Term], acceptance: Tensor, weights: Tensor) -> Tensor | float:
        return 0.0

    def propose(self, batch: Batch) -> Proposals:
        every = all_blocks(batch, self.steps)
        usable = np.flatnonzero(every.valid[:, 0])
        groups = np.array_split(usable, len(usable) // BLOCKS_AT_ONCE + 1)
        parts = [every.take(group, self._least(batch)) for group in groups]
        tokens = torch.cat([self.vocabulary[choose(self.terms(batch, part))] for part in parts])
        return Proposals(
            tokens, np.vstack([part.label_rows for part in parts]), np.vstack([part.valid for part in parts])
        )

    def _least(self, batch: Batch) -> int:
        """Blocks in a batch. With under two tiles of slots, a GPU would compile again."""
        return TILE // (self.steps + self._idle) + 1 if batch.states.is_cuda else 1

    def terms(self, batch: Batch, blocks: Blocks) -> list[Term]:
        """What each step's logits are made of."""
        device, slots, rows = batch.states.device, self.steps + self._idle, len(batch.input_ids)
        ids = np.full((len(blocks.anchors), slots), self._mask)
        ids[:, 0] = batch.input_ids[blocks.anchors]
        places = np.arange(rows) - (np.cumsum(batch.lengths) - batch.lengths).repeat(batch.lengths)
        rotation = self.rope(upload(places, device))
        own_rotation = self.rope(upload((places[blocks.anchors, None] + np.arange(slots)).ravel(), device))
        sights = {view: Sight(blocks, slots, rows, *view) for view in set(self._views)}
        context, hidden = self._read(batch.states), self.embedding[upload(ids.ravel(), device)]
        layer: Any
        for layer, view in zip(self.stack, self._views, strict=True):
            # As a new tensor that needs a gradient, the first layer's input compiles like the others'.
            hidden = hidden.requires_grad_(torch.is_grad_enabled()) if hidden.is_leaf else hidden
            hidden = layer.finish(hidden, sights[view].attend(*layer.project(hidden, own_rotation, context, rotation)))
        head = self.teacher.weight if self.own_head is None else self.own_head
        return [(self._conclude(hidden.unflatten(0, (-1, slots))), head)]

    @compiled_on_cuda
    def _read(self, states: Tensor) -> Tensor:
        return self.hidden_norm(self.fc((states[:, :-1] * self.input_scale).flatten(1)))

    @compiled_on_cuda
    def _conclude(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden[:, self._idle :]).contiguous()

    def export(self) -> dict[str, Tensor]:
        own = self.state_dict()
        own["fc.weight"] = own["fc.weight"] * own.pop("input_scale").flatten()
        for mlp in (f"stack.{number}.mlp" for number in range(len(self.stack))):
            own[f"{mlp}.gate_proj.weight"], own[f"{mlp}.up_proj.weight"] = own.pop(f"{mlp}.gate_up.weight").chunk(2)
        if self.own_head is not None:
            own["lm_head.weight"] = self.own_head
        tensors = {_served_name(name): tensor for name, tensor in own.items()}
        return tensors | vocabulary_tensors(self.vocabulary.cpu(), len(self.embedding))

    def load_export(self, tensors: dict[str, Tensor]) -> None:
        own = {name: tensors.get(_served_name(name)) for name in self.state_dict()}
        for number in range(len(self.stack)):
            halves = [tensors[f"layers.{number}.mlp.{half}_proj.weight"] for half in ("gate", "up")]
            own[f"stack.{number}.mlp.gate_up.weight"] = torch.cat(halves)
        self.load_state_dict(own | {"input_scale": torch.ones_like(self.input_scale)})

    def usual_names(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors = {key.removeprefix("model."): tensor for key, tensor in tensors.items()}
        head = tensors.get("lm_head.weight")
        if head is not None and head.shape == (len(self.vocabulary), self.embedding.shape[1]):
            self.own_head = head
        return tensors


class Layer(nn.Module):
    k_norm: Tensor

    def __init__(self, shape: Any, in_float8: bool) -> None:
        super().__init__()
        hidden, eps, self._size, self._in_float8 = shape.hidden_size, shape.rms_norm_eps, shape.head_dim, in_float8
        queries, keys = shape.num_attention_heads * self._size, shape.num_key_value_heads * self._size
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(hidden, eps), nn.RMSNorm(hidden, eps)
        self.q_proj, self.k_proj, self.v_proj = linear(hidden, queries), linear(hidden, keys), linear(hidden, keys)
        self.o_proj, self.q_norm = linear(queries, hidden), nn.RMSNorm(self._size, eps)
        self.mlp = MLP(hidden, shape.intermediate_size)
        # Not trained: on a CPU, vLLM applies the first layer's to every layer's context.
        self.register_buffer("k_norm", torch.ones(self._size))

    @compiled_on_cuda
    def project(self, hidden: Tensor, own_rotation: Tensor, context: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
        def heads(tensor: Tensor) -> Tensor:
            return tensor.unflatten(1, (-1, self._size))

        def keys(source: Tensor, turn: Tensor) -> Tensor:
            return rotate(F.rms_norm(heads(self.k_proj(source)), [self._size], self.k_norm, self.q_norm.eps), turn)

        normed = self.input_layernorm(hidden)
        return (
            rotate(self.q_norm(heads(self.q_proj(normed))), own_rotation),
            torch.cat([keys(context, rotation), keys(normed, own_rotation)]),
            heads(torch.cat([self.v_proj(context), self.v_proj(normed)])),
        )

    @compiled_on_cuda
    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.o_proj(attended.flatten(1))
        return hidden + self.mlp(self.post_attention_layernorm(hidden), self._in_float8)


def _view(config: Config, layer: int) -> tuple[int | None, bool]:
    """A layer's window, and whether a slot sees only the slots up to itself."""
    own, kinds = config["dflash_config"], config.get("layer_types") or []
    sliding = kinds[layer : layer + 1] == ["sliding_attention"]
    causal = next(value for value in (config.get("is_causal"), own.get("causal"), sliding) if value is not None)
    return own.get("swa_window_size", config.get("sliding_window")) if sliding else None, bool(causal)


def _served_name(name: str) -> str:
    if not name.startswith("stack."):
        return name
    _, number, rest = name.split(".", 2)
    rest = {"k_norm": "k_norm.weight", "mlp.down.weight": "mlp.down_proj.weight"}.get(rest, rest)
    return f"layers.{number}.{'self_attn.' * rest.startswith(('q_', 'k_', 'v_', 'o_'))}{rest}"
