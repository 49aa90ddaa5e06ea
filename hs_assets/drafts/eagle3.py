"""EAGLE3: one Llama layer that drafts a chain of tokens from several of the target's layers.

Training unrolls the chain as a server runs it: each step reads the true next token and the
step before's own output.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LlamaConfig

from hs_assets.drafts.chain_attention import Pair, attend
from hs_assets.drafts.chains import Chains, find_chains
from hs_assets.drafts.decoder import MLP, Rope, decoder_like, linear, rotate
from hs_assets.drafts.losses import distil, distil_in_float8
from hs_assets.drafts.method import Draft, Proposals
from hs_assets.drafts.vocabulary import vocabulary_tensors
from hs_assets.hardware import compiled_on_cuda, upload
from hs_assets.states.shards import Batch
from hs_assets.target.weights import Head, TargetParts

STEP_DECAY = 0.8  # a step counts only when those before it were accepted

SERVED_NAMES = {
    "head": "lm_head",
    "output_norm": "norm",
    "token_norm": "layers.0.input_layernorm",
    "hidden_norm": "layers.0.hidden_norm",
    "mlp_norm": "layers.0.post_attention_layernorm",
    "out": "layers.0.self_attn.o_proj",
    "mlp.down": "layers.0.mlp.down_proj",
}


class Eagle3(Draft):
    embedding: Tensor
    vocabulary: Tensor
    input_scale: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None

    @staticmethod
    def new_config(target: TargetParts, layers: list[int], vocabulary: Tensor) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            **decoder_like(target.config),
            "vocab_size": len(target.embedding),
            "draft_vocab_size": len(vocabulary),
            "norm_before_residual": False,
            "num_aux_hidden_states": len(layers),
            # vLLM counts the embedding as layer 0, and SGLang does not. Each reads its own list.
            "eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in layers],
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": layers, "use_aux_hidden_state": True},
        }

    def __init__(self, target: TargetParts, config: dict[str, Any], vocabulary: Tensor, steps: int) -> None:
        super().__init__()
        self.config, self.steps = config, steps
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

        # Variants that other trainers' drafts use.
        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden, eps) for _ in self.layers if config.get("fc_norm"))
        self.input_norm = nn.RMSNorm(len(self.layers) * hidden, eps) if config.get("norm_before_fc") else nn.Identity()
        self.norm_before_residual = bool(config.get("norm_before_residual"))
        self.norm_output = bool(config.get("norm_output"))

        teacher = target.head.select(vocabulary.cpu(), torch.get_default_device(), torch.float32)
        self.head.weight.data.copy_(teacher.weight * teacher.scale)
        self._teacher_form = teacher.scale, teacher.soft_cap
        self.register_buffer("teacher_weight", teacher.weight, persistent=False)
        self.register_buffer("teacher_bias", teacher.bias, persistent=False)
        self.register_buffer("embedding", target.embedding, persistent=False)
        self.register_buffer("vocabulary", vocabulary, persistent=False)
        self.register_buffer("input_scale", torch.ones(len(self.layers), hidden))

    def calibrate(self, batch: Batch) -> None:
        """Even out the input channels, whose sizes differ a thousandfold. The export folds this into `fc`."""
        size = batch.states[upload(np.flatnonzero(batch.loss_mask), batch.states.device), :-1].float()
        size = size.square().mean(0).sqrt()
        scale = 1 / torch.maximum(size, size.mean(-1, keepdim=True) / 16)
        self.input_scale.copy_(scale.bfloat16())  # so that it is the same number in every precision

    def loss(self, batch: Batch) -> Tensor:
        device = batch.states.device
        chains = find_chains(batch, self.steps, device)
        decay = STEP_DECAY ** np.arange(self.steps)
        weights = chains.valid * decay / decay.sum() / chains.valid.sum(0).clip(1)
        # The teacher of step k is the teacher of step 0, k chains further on.
        teacher_rows = (np.arange(self.steps)[:, None] + np.arange(len(weights))) % len(weights)
        outputs = torch.cat(self.unroll(batch, chains))
        with torch.no_grad():
            teacher = self._teach(batch.states, chains.rows)
        rows, weights = upload(teacher_rows.ravel(), device), upload(weights.T.ravel().astype(np.float32), device)
        return (distil_in_float8 if self.in_float8 else distil)(outputs, self.head.weight, teacher, rows, weights)

    def propose(self, batch: Batch) -> Proposals:
        chains = find_chains(batch, self.steps, batch.states.device)
        choices = torch.stack([self.head(output).argmax(-1) for output in self.unroll(batch, chains)], 1)
        judges = (chains.host_rows[:, None] + 1 + np.arange(self.steps)) * chains.valid
        return Proposals(self.vocabulary[choices], judges, chains.valid)

    def unroll(self, batch: Batch, chains: Chains) -> list[Tensor]:
        """Each step's input to the head, [chains, hidden]."""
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

    @compiled_on_cuda
    def _read(self, states: Tensor, ids: Tensor, rotation: Tensor, rows: Tensor) -> tuple[Pair, Tensor, Tensor, Tensor]:
        """The only work done for every row: step 0's keys and values."""
        aux = self.input_norm((states[:, :-1] * self.input_scale).flatten(1))
        if self.fc_norm:
            aux = torch.cat([norm(x) for norm, x in zip(self.fc_norm, aux.chunk(len(self.fc_norm), 1), strict=True)], 1)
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
        hidden = hidden + self.mlp(self.mlp_norm(hidden), self.in_float8)
        return hidden, self.output_norm(hidden)

    @compiled_on_cuda
    def _teach(self, states: Tensor, rows: Tensor) -> Tensor:
        """The target's distribution, over the draft's vocabulary, of the token that each chain drafts first."""
        last = states[(rows + 1).clamp(max=len(states) - 1), -1]
        return Head(self.teacher_weight, self.teacher_bias, *self._teacher_form)(last).softmax(-1).to(last.dtype)

    def export(self) -> dict[str, Tensor]:
        own = {name.removesuffix(".weight"): tensor for name, tensor in self.state_dict().items()}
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


@compiled_on_cuda
def _advance(token_q: Tensor, token_kv: Tensor) -> tuple[Tensor, Tensor]:
    """The token that chain c reads next is the one that chain c + 1 has just read."""
    return token_q.roll(-1, 0), token_kv.roll(-1, 0)


def _projections(module: str, *names: str) -> list[str]:
    return [f"layers.0.{module}.{name}_proj" for name in names]
