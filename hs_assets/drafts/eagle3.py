"""EAGLE3: one Llama layer that drafts a chain of tokens from several of the target's layers.

Training unrolls the chain as a server runs it: each step reads the true next token and the
step before's own output.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hs_assets.drafts.chain_attention import Pair, attend
from hs_assets.drafts.chains import Chains, find_chains
from hs_assets.drafts.decoder import MLP, Shape, linear, rotate
from hs_assets.drafts.losses import distil
from hs_assets.drafts.method import Draft, Proposals
from hs_assets.drafts.vocabulary import vocabulary_tensors
from hs_assets.hardware import compiled_on_cuda, upload
from hs_assets.recipe import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.target.weights import Head, TargetParts

STEP_DECAY = 0.8  # a step counts only when those before it were accepted

SERVED_NAMES = {
    "lm_head.weight": "head.weight",
    "norm.weight": "output_norm.weight",
    "layers.0.input_layernorm.weight": "token_norm.weight",
    "layers.0.hidden_norm.weight": "hidden_norm.weight",
    "layers.0.post_attention_layernorm.weight": "mlp_norm.weight",
    "layers.0.self_attn.o_proj.weight": "out.weight",
    "layers.0.mlp.down_proj.weight": "mlp.down.weight",
}


class Eagle3(Draft):
    embedding: Tensor
    vocabulary: Tensor
    input_scale: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None

    def __init__(self, target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> None:
        super().__init__(target, settings, layers, vocabulary)
        self.shape = shape = Shape.like(target.config)
        self.steps, self.layers = settings.steps, layers
        hidden, queries, pairs = shape.hidden, shape.heads * shape.head_size, 2 * shape.kv_heads * shape.head_size
        self.fc = linear(len(layers) * hidden, hidden, 0.5)
        self.token_norm, self.hidden_norm, self.mlp_norm, self.output_norm = (
            nn.RMSNorm(hidden, shape.eps) for _ in range(4)
        )
        # Servers project the token and the state together. Apart, the token's half is computed once for
        # all steps, and prompt rows get no query.
        self.token_q, self.hidden_q = (linear(hidden, queries, 0.35) for _ in range(2))
        self.token_kv, self.hidden_kv = (linear(hidden, pairs, 0.35) for _ in range(2))
        self.out = linear(queries, hidden, 0.5)
        self.mlp = MLP(shape)
        self.head = linear(hidden, len(vocabulary))

        teacher = target.head.select(vocabulary, torch.get_default_device(), torch.float32)
        self.head.weight.data.copy_(teacher.weight * teacher.scale)
        self._teacher_form = teacher.scale, teacher.soft_cap
        self.register_buffer("teacher_weight", teacher.weight, persistent=False)
        self.register_buffer("teacher_bias", teacher.bias, persistent=False)
        self.register_buffer("embedding", target.embedding, persistent=False)
        self.register_buffer("vocabulary", vocabulary, persistent=False)
        self.register_buffer("input_scale", torch.ones(len(layers), hidden))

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
        return distil(outputs, self.head.weight, teacher, rows, weights)

    def propose(self, batch: Batch) -> Proposals:
        chains = find_chains(batch, self.steps, batch.states.device)
        choices = torch.stack([self.head(output).argmax(-1) for output in self.unroll(batch, chains)], 1)
        judges = (chains.host_rows[:, None] + 1 + np.arange(self.steps)) * chains.valid
        return Proposals(self.vocabulary[choices], judges, chains.valid)

    def unroll(self, batch: Batch, chains: Chains) -> list[Tensor]:
        """Each step's input to the head, [chains, hidden]."""
        next_ids = upload(np.roll(batch.input_ids, -1), batch.states.device)
        rotation = self.shape.rotation(chains.positions)
        context, hidden, token_q, token_kv = self._read(batch.states, next_ids, rotation, chains.rows)
        positions, own, outputs = chains.positions[chains.rows], [], []
        for step in range(self.steps):
            rotation = self.shape.rotation(positions + step)
            if step:  # the token that chain c reads now is the one that chain c + 1 read a step ago
                token_q, token_kv = token_q.roll(-1, 0), token_kv.roll(-1, 0)
            query, pair = self._project(hidden, token_q, token_kv if step else None, rotation)
            own += [pair] if pair else []
            hidden, output = self._finish(hidden, attend(query, context, own, chains))
            outputs.append(output)
        return outputs

    @compiled_on_cuda
    def _read(self, states: Tensor, ids: Tensor, rotation: Tensor, rows: Tensor) -> tuple[Pair, Tensor, Tensor, Tensor]:
        """The only work done for every row: step 0's keys and values."""
        hidden = self.fc((states[:, :-1] * self.input_scale).flatten(1))
        token = self.token_norm(self.embedding[ids])
        token_kv = self.token_kv(token)
        context = self._pair(token_kv + self.hidden_kv(self.hidden_norm(hidden)), rotation)
        return context, hidden[rows], self.token_q(token[rows]), token_kv[rows]

    @compiled_on_cuda
    def _project(
        self, hidden: Tensor, token_q: Tensor, token_kv: Tensor | None, rotation: Tensor
    ) -> tuple[Tensor, Pair | None]:
        normed = self.hidden_norm(hidden)
        query = rotate((token_q + self.hidden_q(normed)).unflatten(1, (self.shape.heads, -1)), rotation)
        return query, None if token_kv is None else self._pair(token_kv + self.hidden_kv(normed), rotation)

    def _pair(self, projected: Tensor, rotation: Tensor) -> Pair:
        keys, values = projected.unflatten(1, (2, self.shape.kv_heads, -1)).unbind(1)
        return rotate(keys, rotation), values.contiguous()

    @compiled_on_cuda
    def _finish(self, hidden: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden + self.out(attended.flatten(1))
        hidden = hidden + self.mlp(self.mlp_norm(hidden))
        return hidden, self.output_norm(hidden)

    @compiled_on_cuda
    def _teach(self, states: Tensor, rows: Tensor) -> Tensor:
        """The target's distribution, over the draft's vocabulary, of the token that each chain drafts first."""
        last = states[(rows + 1).clamp(max=len(states) - 1), -1]
        return Head(self.teacher_weight, self.teacher_bias, *self._teacher_form)(last).softmax(-1).to(last.dtype)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        own = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        tensors = {served: own[name] for served, name in SERVED_NAMES.items()}
        tensors["fc.weight"] = own["fc.weight"] * own["input_scale"].flatten()
        attention = [torch.cat([own[f"token_{x}.weight"], own[f"hidden_{x}.weight"]], 1) for x in ("q", "kv")]
        for name, tensor in zip("qkv", [attention[0], *attention[1].chunk(2)], strict=True):
            tensors[f"layers.0.self_attn.{name}_proj.weight"] = tensor
        for name, tensor in zip(("gate", "up"), own["mlp.gate_up.weight"].chunk(2), strict=True):
            tensors[f"layers.0.mlp.{name}_proj.weight"] = tensor
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            **self.shape.config(),
            "vocab_size": len(self.embedding),
            "draft_vocab_size": len(self.vocabulary),
            "norm_before_residual": False,
            "num_aux_hidden_states": len(self.layers),
            # vLLM counts the embedding as layer 0, and SGLang does not. Each reads its own list.
            "eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in self.layers],
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": self.layers, "use_aux_hidden_state": True},
        }
        return config, tensors | vocabulary_tensors(self.vocabulary.cpu(), len(self.embedding))

    def load_export(self, tensors: dict[str, Tensor]) -> None:
        def joined(module: str, *names: str) -> Tensor:
            return torch.cat([tensors[f"layers.0.{module}.{name}_proj.weight"] for name in names])

        own = {name: tensors[served] for served, name in SERVED_NAMES.items()}
        own["token_q.weight"], own["hidden_q.weight"] = joined("self_attn", "q").chunk(2, 1)
        own["token_kv.weight"], own["hidden_kv.weight"] = joined("self_attn", "k", "v").chunk(2, 1)
        own["mlp.gate_up.weight"], own["fc.weight"] = joined("mlp", "gate", "up"), tensors["fc.weight"]
        self.load_state_dict(own | {"input_scale": torch.ones_like(self.input_scale)})
