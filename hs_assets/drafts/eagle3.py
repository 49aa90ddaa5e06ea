"""EAGLE3: one Llama layer that drafts token after token from the hidden states of several of the target's layers.

Training unrolls the steps as a server runs them (training-time test). Each step reads the true next token and the
output of the step before.
"""

import math
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LlamaConfig, Qwen3Config

from hs_assets.drafts.autoregressive import AutoregressiveDraft
from hs_assets.drafts.base import Config
from hs_assets.drafts.eagle3_config import LLAMA, NORMS, QWEN3, layer_keys, read_eagle3_config
from hs_assets.drafts.formats import layer_config, served_layers
from hs_assets.drafts.layers.decoder import MLP, Rope, answer_states, linear, rotate, set_input_scale
from hs_assets.drafts.layers.rollout import Rollouts
from hs_assets.drafts.layers.rollout_attention import KeysValues, attend
from hs_assets.drafts.sizes import decoder_like
from hs_assets.drafts.sliding_window import sliding_window
from hs_assets.drafts.state_probe import StateProbe
from hs_assets.drafts.vocabulary import vocabulary_tensors
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import compiled_on_cuda, upload

# The default of release 0.1. The settings that it stored name no norms, and must still describe the same draft.
UNNAMED_NORMS = ("norm_before_residual", "norm_output")
SELF_ATTENTION_SCORE = 6.0  # of a position with itself, in a new draft. See `_init_attention_to_self`.

# The names under which servers load our modules.
SERVED_NAMES = {
    "head": "lm_head",
    "output_norm": "norm",
    "token_norm": "layers.0.input_layernorm",
    "hidden_norm": "layers.0.hidden_norm",
    "mlp_norm": "layers.0.post_attention_layernorm",
    "q_norm": "layers.0.self_attn.q_norm",
    "k_norm": "layers.0.self_attn.k_norm",
    "out": "layers.0.self_attn.o_proj",
    "mlp.down": "layers.0.mlp.down_proj",
}


class Eagle3(AutoregressiveDraft):
    """The EAGLE3 draft, with its own LM head over a reduced vocabulary."""

    method = "eagle3"
    architecture = LLAMA
    can_widen_attention = True
    embedding_lr_multipliers: ClassVar = {"head.weight": 0.08}  # the head starts as a copy of the target's
    embedding: Tensor
    input_scale: Tensor

    @staticmethod
    def new_config(target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Config:
        norms = UNNAMED_NORMS if settings.norms is None else settings.norms
        has_qk_norms = "qk_norm" in norms
        return {
            "architectures": [QWEN3 if has_qk_norms else LLAMA],
            "model_type": "qwen3" if has_qk_norms else "llama",
            "num_hidden_layers": 1,
            **decoder_like(target.config),
            "vocab_size": len(target.embedding),
            "draft_vocab_size": len(vocabulary),
            **{norm: norm in norms for norm in NORMS},
            **layer_keys(layers, target),
        }

    @staticmethod
    def read_config(config: Config, target: TargetParts, name: str) -> Config | None:
        return read_eagle3_config(config, target, name)

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__(target, config, vocabulary, settings)
        self.layers = sorted(served_layers(config))  # with none, it reads the final hidden state
        has_qk_norms = config["architectures"] == [QWEN3]
        llama = layer_config(Qwen3Config if config.get("model_type") == "qwen3" else LlamaConfig, config)
        hidden = llama.hidden_size
        target_width = target.head.weight.shape[1]
        eps = llama.rms_norm_eps
        self.rope = Rope(llama)
        self.window = sliding_window(config)
        self.heads = llama.num_attention_heads
        self.kv_heads = llama.num_key_value_heads
        query_size = self.heads * llama.head_dim
        kv_size = 2 * self.kv_heads * llama.head_dim

        self.fc = linear(len(self.layers) * target_width, hidden) if self.layers else None
        self.token_norm = nn.RMSNorm(hidden, eps)
        self.hidden_norm = nn.RMSNorm(hidden, eps)
        self.mlp_norm = nn.RMSNorm(hidden, eps)
        self.output_norm = nn.RMSNorm(hidden, eps)
        # Servers project the token and the hidden state with one matrix. With two, the token's half is computed once
        # for all steps, and the prompt's rows need no query.
        self.token_q = linear(hidden, query_size, gain=0.35)
        self.hidden_q = linear(hidden, query_size, gain=0.35)
        self.token_kv = linear(hidden, kv_size, gain=0.35)
        self.hidden_kv = linear(hidden, kv_size, gain=0.35)
        self.q_norm = nn.RMSNorm(llama.head_dim, eps) if has_qk_norms else nn.Identity()
        self.k_norm = nn.RMSNorm(llama.head_dim, eps) if has_qk_norms else nn.Identity()
        self.out = linear(query_size, hidden)
        self.mlp = MLP(hidden, llama.intermediate_size)
        self.head = linear(hidden, len(vocabulary))
        self._init_attention_to_self(llama.head_dim)

        fc_norm_count = len(self.layers) if config.get("fc_norm") else 0
        self.fc_norm = nn.ModuleList(nn.RMSNorm(target_width, eps) for _ in range(fc_norm_count))
        has_input_norm = self.layers and config.get("norm_before_fc")
        self.input_norm = nn.RMSNorm(len(self.layers) * target_width, eps) if has_input_norm else nn.Identity()
        self.norm_before_residual = bool(config.get("norm_before_residual"))
        self.norm_output = bool(config.get("norm_output"))

        if hidden == target_width:
            self.head.weight.data.copy_(target.head.weight[vocabulary.cpu()]).mul_(target.head.scale)
        self.register_buffer("embedding", target.embedding, persistent=False)
        self.register_buffer("input_scale", torch.ones(len(self.layers), target_width))

    @torch.no_grad()
    def _init_attention_to_self(self, head_dim: int) -> None:
        """Align the queries of some heads with their keys, so that there a position attends most to itself.

        These are the first heads of their groups, and at most a third of all heads.
        The newest token reaches the residual stream only through attention, which is slow to learn this by itself.
        """
        groups = min(self.kv_heads, math.ceil(self.heads / 3))
        for query, kv in ((self.token_q, self.token_kv), (self.hidden_q, self.hidden_kv)):
            keys = kv.weight.view(2, self.kv_heads, head_dim, -1)[0].mul_(2)  # the two halves' variances add up to 1
            queries = query.weight.view(self.kv_heads, -1, *keys.shape[1:])
            queries[:groups, 0] = keys[:groups] * SELF_ATTENTION_SCORE / head_dim**0.5

    @torch.no_grad()
    def calibrate(self, batch: Batch, warm: bool) -> None:
        if self.fc is not None:
            inputs = self._normed_inputs(answer_states(batch).to(self.fc.weight.dtype))
            set_input_scale(self.input_scale, self.fc, inputs, warm)
        if self.settings.state_weight and not warm:  # an untrained probe would disturb a trained draft
            self.probe = StateProbe(batch)

    def head_weight(self) -> Tensor:
        return self.head.weight

    def unroll(self, batch: Batch, rollouts: Rollouts) -> list[Tensor]:
        next_ids = upload(np.roll(batch.input_ids, -1), batch.states.device)
        context, hidden, token_q, token_kv = self._prefill(
            batch.states, next_ids, self.rope(rollouts.positions), rollouts.rows
        )
        positions = rollouts.positions[rollouts.rows]
        drafted: list[KeysValues] = []  # of the steps after the first, whose keys and values are in the context
        outputs = []
        for step in range(self.steps):
            rotation = self.rope(positions + step)
            if step > 0:
                token_q, token_kv = _next_tokens(token_q, token_kv)
            query, normed = self._query(hidden, token_q, rotation)
            if step > 0:
                drafted.append(self._keys_values(normed, token_kv, rotation))
            attended = attend(query, context, drafted, rollouts, self.window)
            hidden, output = self._after_attention(normed if self.norm_before_residual else hidden, attended)
            if self.norm_output:
                hidden = output
            outputs.append(output)
        return outputs

    def _normed_inputs(self, states: Tensor) -> Tensor:
        """Return the auxiliary hidden states, [rows, layers, hidden], after whichever norms come before `fc`."""
        aux = states[:, :-1]
        aux = self.input_norm(aux.flatten(1)).view_as(aux)
        if self.fc_norm:
            aux = torch.stack([norm(state) for norm, state in zip(self.fc_norm, aux.unbind(1), strict=True)], 1)
        return aux

    @compiled_on_cuda
    def _prefill(
        self, states: Tensor, ids: Tensor, rotation: Tensor, rows: Tensor
    ) -> tuple[KeysValues, Tensor, Tensor, Tensor]:
        """Return step 0's keys and values for all rows, and for `rows` the hidden state and the token's projections.

        This is the only work that is done for every row of the batch.
        """
        hidden = states[:, -1]
        if self.fc is not None:
            hidden = self.fc((self._normed_inputs(states) * self.input_scale).flatten(1))
        token = self.token_norm(self.embedding[ids])
        token_kv = self.token_kv(token)
        context = self._keys_values(self.hidden_norm(hidden), token_kv, rotation)
        return context, hidden[rows], self.token_q(self.token_norm(self.embedding[ids[rows]])), token_kv[rows]

    @compiled_on_cuda
    def _query(self, hidden: Tensor, token_q: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        """Return a step's queries and its normed hidden state."""
        normed = self.hidden_norm(hidden)
        queries = (token_q + self.hidden_q(normed)).unflatten(1, (self.heads, -1))
        return rotate(self.q_norm(queries), rotation), normed

    @compiled_on_cuda
    def _keys_values(self, normed: Tensor, token_kv: Tensor, rotation: Tensor) -> KeysValues:
        keys, values = (token_kv + self.hidden_kv(normed)).unflatten(1, (2, self.kv_heads, -1)).unbind(1)
        return rotate(self.k_norm(keys), rotation), values.contiguous()

    @compiled_on_cuda
    def _after_attention(self, hidden: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the output projection and the MLP. Return the layer's output before and after the final norm."""
        hidden = hidden + self.out(attended.flatten(1))
        hidden = hidden + self.mlp(self.mlp_norm(hidden))
        return hidden, self.output_norm(hidden)

    def export(self) -> dict[str, Tensor]:
        weights = {
            name.removesuffix(".weight"): tensor for name, tensor in self.state_dict().items() if "probe." not in name
        }
        input_scale = weights.pop("input_scale").flatten()
        if self.fc is not None:
            weights["fc"] = weights["fc"] * input_scale
        q = torch.cat([weights.pop("token_q"), weights.pop("hidden_q")], 1)
        kv = torch.cat([weights.pop("token_kv"), weights.pop("hidden_kv")], 1)
        weights.update(zip(_projections("self_attn", "q", "k", "v"), [q, *kv.chunk(2)], strict=True))
        weights.update(zip(_projections("mlp", "gate", "up"), weights.pop("mlp.gate_up").chunk(2), strict=True))
        tensors = {_served_name(name): tensor for name, tensor in weights.items()}
        return tensors | vocabulary_tensors(self.vocabulary.cpu(), len(self.embedding))

    def load_export(self, tensors: dict[str, Tensor]) -> None:
        def joined(module: str, *names: str) -> Tensor:
            return torch.cat([tensors[f"{name}.weight"] for name in _projections(module, *names)])

        names = [name.removesuffix(".weight") for name, _ in self.named_parameters()]
        weights = {name: tensors.get(_served_name(name)) for name in names}
        weights["token_q"], weights["hidden_q"] = joined("self_attn", "q").chunk(2, 1)
        weights["token_kv"], weights["hidden_kv"] = joined("self_attn", "k", "v").chunk(2, 1)
        weights["mlp.gate_up"] = joined("mlp", "gate", "up")
        state = {f"{name}.weight": tensor for name, tensor in weights.items()}
        self.load_state_dict(state | {"input_scale": torch.ones_like(self.input_scale)})

    def normalize_export(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors = {
            key.removeprefix("model.").replace("midlayer.", "layers.0."): tensor for key, tensor in tensors.items()
        }
        if self.fc is None:
            tensors.pop("fc.weight", None)
        if self.head.weight.shape == (len(self.embedding), self.input_scale.shape[1]):
            tensors.setdefault("lm_head.weight", self.head.weight.data)  # a server then uses the target's head
        return tensors


@compiled_on_cuda
def _next_tokens(token_q: Tensor, token_kv: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next step's token projections. Rollout r next reads the token that rollout r + 1 has just read."""
    return token_q.roll(-1, 0), token_kv.roll(-1, 0)


def _served_name(module: str) -> str:
    return f"{SERVED_NAMES.get(module, module)}.weight"


def _projections(module: str, *names: str) -> list[str]:
    return [f"layers.0.{module}.{name}_proj" for name in names]
