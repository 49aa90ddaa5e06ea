"""Exported drafts run as a server runs them.

They read only the exported config and tensors, and share no code with the trainer.
"""

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, Qwen3Config
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb


class ServedEagle3:
    def __init__(self, config, tensors, embedding):
        self.config, self.tensors, self.embedding = LlamaConfig(**config), tensors, embedding
        self.rope = LlamaRotaryEmbedding(self.config)

    def draft(self, aux, ids, row, steps):
        """The logits of each step after the target has seen tokens 0 to `row`, given the true tokens."""
        cache = [], []
        for position in range(row + 1):
            hidden = self._step(ids[position + 1], self._enter(aux[position]), position, cache)
        logits = [self._linear("lm_head", self._norm("norm", hidden))]
        for step in range(1, steps):
            hidden = self._norm("norm", hidden) if getattr(self.config, "norm_output", False) else hidden
            hidden = self._step(ids[row + 1 + step], hidden, row + step, cache)
            logits.append(self._linear("lm_head", self._norm("norm", hidden)))
        return logits

    def _enter(self, aux):
        if "fc.weight" not in self.tensors:
            return aux[0]
        if getattr(self.config, "norm_before_fc", False):
            aux = self._norm("input_norm", aux.flatten()).view_as(aux)
        if getattr(self.config, "fc_norm", False):
            aux = torch.stack([self._norm(f"fc_norm.{n}", state) for n, state in enumerate(aux)])
        return self._linear("fc", aux.flatten())

    def _step(self, token, hidden, position, cache):
        embedded = self._norm("layers.0.input_layernorm", self.embedding[token])
        joined = torch.cat([embedded, self._norm("layers.0.hidden_norm", hidden)])
        hidden = joined[len(embedded) :] if self.config.norm_before_residual else hidden
        q, k, v = (
            self._linear(f"layers.0.self_attn.{x}_proj", joined).view(1, -1, 1, self.config.head_dim) for x in "qkv"
        )
        if "layers.0.self_attn.q_norm.weight" in self.tensors:
            q, k = self._norm("layers.0.self_attn.q_norm", q), self._norm("layers.0.self_attn.k_norm", k)
        q, k = apply_rotary_pos_emb(q, k, *self.rope(q, torch.tensor([[position]])))
        cache[0].append(k)
        cache[1].append(v)
        keys, values = (torch.cat(seen[-getattr(self.config, "sliding_window", 0) :], 2) for seen in cache)
        attended = F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)
        hidden = hidden + self._linear("layers.0.self_attn.o_proj", attended.flatten())
        normed = self._norm("layers.0.post_attention_layernorm", hidden)
        inner = F.silu(self._linear("layers.0.mlp.gate_proj", normed)) * self._linear("layers.0.mlp.up_proj", normed)
        return hidden + self._linear("layers.0.mlp.down_proj", inner)

    def _linear(self, name, x):
        return self.tensors[f"{name}.weight"].float() @ x

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"].float(), self.config.rms_norm_eps)


class ServedBlock:
    """DFlash and DSpark: one block at a time, over the states before its anchor."""

    def __init__(self, config, tensors, target):
        self.config, self.tensors, self.target = config, tensors, target
        self.rope = LlamaRotaryEmbedding(Qwen3Config(**config))

    def draft(self, aux, ids, anchor, steps):
        section, size = self.config["dflash_config"], self.config["head_dim"]
        slots = steps + (not section["sample_from_anchor"])
        context = self._norm("hidden_norm", self._linear("fc", aux[:anchor].flatten(1)))
        hidden = self.target.embedding[[int(ids[anchor])] + [section["mask_token_id"]] * (slots - 1)]
        places = torch.arange(anchor + slots)
        for number, kind in enumerate(self.config["layer_types"]):
            at = f"layers.{number}."
            both = torch.cat([context, self._norm(at + "input_layernorm", hidden)])
            q, k, v = (self._linear(f"{at}self_attn.{x}_proj", both).view(1, len(both), -1, size) for x in "qkv")
            q, k = self._norm(at + "self_attn.q_norm", q), self._norm(at + "self_attn.k_norm", k)
            q, k = apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), *self.rope(q, places[None]))
            back = places[:, None] - places
            mask = (back >= 0) & (back < self.config["sliding_window"]) if kind == "sliding_attention" else None
            attended = F.scaled_dot_product_attention(q, k, v.transpose(1, 2), mask, enable_gqa=True)
            hidden = hidden + self._linear(at + "self_attn.o_proj", attended[0].transpose(0, 1).flatten(1)[anchor:])
            normed = self._norm(at + "post_attention_layernorm", hidden)
            inner = F.silu(self._linear(at + "mlp.gate_proj", normed)) * self._linear(at + "mlp.up_proj", normed)
            hidden = hidden + self._linear(at + "mlp.down_proj", inner)
        logits = self._norm("norm", hidden)[-steps:] @ self.tensors.get("lm_head.weight", self.target.head.weight).T
        for step, before in enumerate(ids[anchor : anchor + steps] if "markov_rank" in self.config else ()):
            logits[step] += self._linear("markov_head.markov_w2", self.tensors["markov_head.markov_w1.weight"][before])
        return logits

    def _linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], self.config["rms_norm_eps"])
