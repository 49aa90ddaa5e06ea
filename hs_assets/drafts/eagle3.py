"""EAGLE3: one Llama layer that drafts a chain of tokens from several of the target's layers.

Training unrolls the chain as a server runs it: each step reads the true next token and the
step before's own output.
"""

import copy
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LlamaConfig

from hs_assets.drafts.autoregressive import ChainDraft
from hs_assets.drafts.base import Config
from hs_assets.drafts.formats import kind_of, require_fit
from hs_assets.drafts.layers.decoder import MLP, Rope, answer_states, decoder_like, even_out, linear, rotate
from hs_assets.drafts.layers.rollout import Chains
from hs_assets.drafts.layers.rollout_attention import Pair, attend
from hs_assets.drafts.sglang import eagle3_layer_list
from hs_assets.drafts.state_probe import StateProbe
from hs_assets.drafts.vocabulary import vocabulary_tensors
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import TargetParts
from hs_assets.utils.device import compiled_on_cuda, upload
from hs_assets.utils.errors import UserError

NORMS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
# Release 0.1's default. Its stored settings and defaults name no norms, and must go on meaning the same draft.
UNNAMED_NORMS = ("norm_before_residual", "norm_output")
OWN_ROW_SCORE = 6.0  # in a new draft: see `_attend_to_own_row`

SERVED_NAMES = {
    "head": "lm_head",
    "output_norm": "norm",
    "token_norm": "layers.0.input_layernorm",
    "hidden_norm": "layers.0.hidden_norm",
    "mlp_norm": "layers.0.post_attention_layernorm",
    "out": "layers.0.self_attn.o_proj",
    "mlp.down": "layers.0.mlp.down_proj",
}


class Eagle3(ChainDraft):
    method = "eagle3"
    tables: ClassVar = {"head.weight": 0.5}  # it starts as the target's
    embedding: Tensor
    input_scale: Tensor

    @staticmethod
    def new_config(target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Config:
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            **decoder_like(target.config),
            "vocab_size": len(target.embedding),
            "draft_vocab_size": len(vocabulary),
            **{norm: norm in (UNNAMED_NORMS if settings.norms is None else settings.norms) for norm in NORMS},
            **_layer_keys(layers, target),
        }

    @staticmethod
    def read_config(config: Config, target: TargetParts, name: str) -> Config | None:
        if "eagle3" not in kind_of(config):
            return None
        if "transformer_layer_config" in config:
            own = {key: config.get(key) for key in ("draft_vocab_size", "eagle_aux_hidden_state_layer_ids", *NORMS)}
            own["norm_before_residual"] = config.get("norm_before_residual", True)
            config = config["transformer_layer_config"] | own | {"architectures": ["LlamaForCausalLMEagle3"]}
        if config.get("num_hidden_layers") != 1:
            raise UserError(f"{name} is an EAGLE3 draft of several layers, which cannot be trained or scored.")
        depth = target.config.num_hidden_layers
        indices = config.get("eagle_aux_hidden_state_layer_ids") or [2, depth // 2, depth - 3]
        layers = [index - 1 for index in indices]
        require_fit(config, layers, target, name)
        return config | _layer_keys(layers, target)

    def __init__(self, target: TargetParts, config: Config, vocabulary: Tensor, settings: DraftSettings) -> None:
        super().__init__(target, config, vocabulary, settings)
        self.layers = sorted(index - 1 for index in config["eagle_aux_hidden_state_layer_ids"])
        shape: Any = LlamaConfig(**copy.deepcopy(config))
        self.rope, self.heads, self.kv_heads = Rope(shape), shape.num_attention_heads, shape.num_key_value_heads
        hidden, eps = shape.hidden_size, shape.rms_norm_eps
        self.fc = linear(len(self.layers) * hidden, hidden)
        self.token_norm, self.hidden_norm, self.mlp_norm, self.output_norm = (nn.RMSNorm(hidden, eps) for _ in range(4))
        # Servers project the token and the state together. Apart, the token's half is computed once for
        # all steps, and prompt rows get no query.
        self.token_q, self.hidden_q = (linear(hidden, self.heads * shape.head_dim, 0.35) for _ in range(2))
        self.token_kv, self.hidden_kv = (linear(hidden, 2 * self.kv_heads * shape.head_dim, 0.35) for _ in range(2))
        self.out = linear(self.heads * shape.head_dim, hidden)
        self.mlp = MLP(hidden, shape.intermediate_size)
        self.head = linear(hidden, len(vocabulary))
        self._attend_to_own_row(shape.head_dim)

        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden, eps) for _ in self.layers if config.get("fc_norm"))
        self.input_norm = nn.RMSNorm(len(self.layers) * hidden, eps) if config.get("norm_before_fc") else nn.Identity()
        self.norm_before_residual = bool(config.get("norm_before_residual"))
        self.norm_output = bool(config.get("norm_output"))

        self.head.weight.data.copy_(target.head.weight[vocabulary.cpu()]).mul_(target.head.scale)
        self.register_buffer("embedding", target.embedding, persistent=False)
        self.register_buffer("input_scale", torch.ones(len(self.layers), hidden))

    @torch.no_grad()
    def _attend_to_own_row(self, size: int) -> None:
        """The newest token reaches the residual only through attention, which takes long to learn to look at it.

        So the first head of each group starts with its queries along its keys, and a row scores highest with itself.
        """
        for query, pair in ((self.token_q, self.token_kv), (self.hidden_q, self.hidden_kv)):
            keys = pair.weight.view(2, self.kv_heads, size, -1)[0].mul_(2)  # both halves add up to a variance of 1
            query.weight.view(self.kv_heads, -1, *keys.shape[1:])[:, 0] = keys * OWN_ROW_SCORE / size**0.5

    @torch.no_grad()
    def calibrate(self, batch: Batch, warm: bool) -> None:
        inputs = self._normed_inputs(answer_states(batch).to(self.fc.weight.dtype))
        even_out(self.input_scale, self.fc, inputs, warm)
        if self.settings.state_weight and not warm:  # an untrained probe would shake up what a warm draft knows
            self.probe = StateProbe(batch)

    def head_weight(self) -> Tensor:
        return self.head.weight

    def unroll(self, batch: Batch, chains: Chains) -> list[Tensor]:
        next_ids = upload(np.roll(batch.input_ids, -1), batch.states.device)
        context, hidden, token_q, token_kv = self._read(
            batch.states, next_ids, self.rope(chains.positions), chains.rows
        )
        positions, own, outputs = chains.positions[chains.rows], [], []
        for step in range(self.steps):
            rotation = self.rope(positions + step)
            if step:
                token_q, token_kv = _advance(token_q, token_kv)
            query, normed = self._ask(hidden, token_q, rotation)
            if step:
                own.append(self._remember(normed, token_kv, rotation))
            attended = attend(query, context, own, chains)
            hidden, output = self._finish(normed if self.norm_before_residual else hidden, attended)
            hidden = output if self.norm_output else hidden
            outputs.append(output)
        return outputs

    def _normed_inputs(self, states: Tensor) -> Tensor:
        """Return the auxiliary states, [rows, layers, hidden], after whichever norms come before `fc`."""
        aux = states[:, :-1]
        aux = self.input_norm(aux.flatten(1)).view_as(aux)
        if self.fc_norm:
            aux = torch.stack([norm(state) for norm, state in zip(self.fc_norm, aux.unbind(1), strict=True)], 1)
        return aux

    @compiled_on_cuda
    def _read(self, states: Tensor, ids: Tensor, rotation: Tensor, rows: Tensor) -> tuple[Pair, Tensor, Tensor, Tensor]:
        """The only work done for every row: step 0's keys and values."""
        aux = (self._normed_inputs(states) * self.input_scale).flatten(1)
        hidden, token = self.fc(aux), self.token_norm(self.embedding[ids])
        token_kv = self.token_kv(token)
        context = self._remember(self.hidden_norm(hidden), token_kv, rotation)
        return context, hidden[rows], self.token_q(self.token_norm(self.embedding[ids[rows]])), token_kv[rows]

    @compiled_on_cuda
    def _ask(self, hidden: Tensor, token_q: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(hidden)
        return rotate((token_q + self.hidden_q(normed)).unflatten(1, (self.heads, -1)), rotation), normed

    @compiled_on_cuda
    def _remember(self, normed: Tensor, token_kv: Tensor, rotation: Tensor) -> Pair:
        keys, values = (token_kv + self.hidden_kv(normed)).unflatten(1, (2, self.kv_heads, -1)).unbind(1)
        return rotate(keys, rotation), values.contiguous()

    @compiled_on_cuda
    def _finish(self, hidden: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden + self.out(attended.flatten(1))
        hidden = hidden + self.mlp(self.mlp_norm(hidden), self.settings.float8)
        return hidden, self.output_norm(hidden)

    def export(self) -> dict[str, Tensor]:
        own = {name.removesuffix(".weight"): t for name, t in self.state_dict().items() if "probe." not in name}
        own["fc"] = own["fc"] * own.pop("input_scale").flatten()
        q, kv = (torch.cat([own.pop(f"token_{x}"), own.pop(f"hidden_{x}")], 1) for x in ("q", "kv"))
        own |= dict(zip(_projections("self_attn", "q", "k", "v"), [q, *kv.chunk(2)], strict=True))
        own |= dict(zip(_projections("mlp", "gate", "up"), own.pop("mlp.gate_up").chunk(2), strict=True))
        tensors = {f"{SERVED_NAMES.get(name, name)}.weight": tensor for name, tensor in own.items()}
        return tensors | vocabulary_tensors(self.vocabulary.cpu(), len(self.embedding))

    def load_export(self, tensors: dict[str, Tensor]) -> None:
        def joined(module: str, *names: str) -> Tensor:
            return torch.cat([tensors[f"{name}.weight"] for name in _projections(module, *names)])

        names = [name.removesuffix(".weight") for name, _ in self.named_parameters()]
        own = {name: tensors.get(f"{SERVED_NAMES.get(name, name)}.weight") for name in names}
        own["token_q"], own["hidden_q"] = joined("self_attn", "q").chunk(2, 1)
        own["token_kv"], own["hidden_kv"] = joined("self_attn", "k", "v").chunk(2, 1)
        own["mlp.gate_up"] = joined("mlp", "gate", "up")
        scale = torch.ones_like(self.input_scale)
        self.load_state_dict({f"{name}.weight": tensor for name, tensor in own.items()} | {"input_scale": scale})

    def usual_names(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        lent = {"lm_head.weight": self.head.weight.data} if len(self.vocabulary) == len(self.embedding) else {}
        return lent | {key.removeprefix("model.").replace("midlayer.", "layers.0."): t for key, t in tensors.items()}


def _layer_keys(layers: list[int], target: TargetParts) -> Config:
    """Return the config keys that name the target's layers. vLLM and SGLang count them differently."""
    for_sglang = eagle3_layer_list(layers, target.config.model_type)
    return {
        "num_aux_hidden_states": len(layers),
        "eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in layers],
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": for_sglang, "use_aux_hidden_state": True},
    }


@compiled_on_cuda
def _advance(token_q: Tensor, token_kv: Tensor) -> tuple[Tensor, Tensor]:
    """The token that chain c reads next is the one that chain c + 1 has just read."""
    return token_q.roll(-1, 0), token_kv.roll(-1, 0)


def _projections(module: str, *names: str) -> list[str]:
    return [f"layers.0.{module}.{name}_proj" for name in names]
