"""A head's decoder layer: transformers' own class for the family, with a chain's attention plugged in."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModel

ATTENTION = "hs_assets_chain"
MOST_TRAINED = 2 * 10**9  # weights in a layer's routed experts. Training takes 16 bytes for each.
PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # of queries, keys and values, each [rows, heads, size]


class Family:
    """Not a module, so that RoPE's frequencies stay in float32 whatever the draft is cast to."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = own = AutoConfig.for_model(**copy.deepcopy(config)).get_text_config()
        own.first_k_dense_replace = getattr(own, "first_k_dense_replace", 0) - own.num_hidden_layers  # heads come last
        own.num_hidden_layers, own.layer_types = 1, ["full_attention"]
        own.attention_dropout, own.pad_token_id = 0.0, None
        with torch.device("meta"):
            outline = AutoModel.from_config(own)
        self.config = outline.config
        self.config._attn_implementation, self.config._experts_implementation = ATTENTION, "grouped_mm"
        self._layer, self._norm = type(outline.layers[0]), type(outline.norm)
        self._rope = type(outline.rotary_emb)(self.config)

    def norm(self) -> nn.Module:
        return self._norm(self.config.hidden_size, self.config.rms_norm_eps)

    def layer(self) -> nn.Module:
        """Routed experts that are too many to train are buffers, and stay as they were shipped."""
        layer = self._layer(self.config, 0)
        experts = getattr(layer.mlp, "experts", nn.Module())
        if sum(weight.numel() for weight in experts.parameters()) > MOST_TRAINED:
            for name, weight in list(experts.named_parameters()):
                delattr(experts, name)
                experts.register_buffer(name, weight.detach().bfloat16(), persistent=False)
        return layer

    def run(self, layer: Any, x: Tensor, positions: Tensor, attention: Attention, rows: Tensor | None) -> Tensor:
        """The layer's output, for `rows` alone if they are given."""
        axes = (3, 1, -1) if hasattr(self._rope, "mrope_section") else (1, -1)  # text is alike on M-RoPE's three
        x, rotation = x[None], self._rope.to(x.device)(x, positions.expand(axes))
        x = x + layer.self_attn(layer.input_layernorm(x), rotation, None, hs_attention=attention)[0]
        x = x if rows is None else x[:, rows]
        return (x + layer.mlp(layer.post_attention_layernorm(x)))[0]


def apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With stacked experts named one by one, as checkpoints hold them. Each is a view of the stack."""
    result = {}
    for name, tensor in tensors.items():
        module, _, stack = name.rpartition(".")
        if not module.endswith(".experts") or stack not in PROJECTIONS or tensor.dim() != 3:
            result[name] = tensor
            continue
        for number, expert in enumerate(tensor):
            for part, weight in zip(PROJECTIONS[stack], expert.chunk(len(PROJECTIONS[stack])), strict=True):
                result[f"{module}.{number}.{part}.weight"] = weight
    return result


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Ours takes one size for queries and values, and the usual scale. Latent attention has neither."""
    size = max(query.shape[-1], value.shape[-1])
    query = query * (options["scaling"] * size**0.5)
    q, k, v = (F.pad(x[0].transpose(0, 1), (0, size - x.shape[-1])).contiguous() for x in (query, key, value))
    return options["hs_attention"](q, k, v)[None, ..., : value.shape[-1]], None


AttentionInterface.register(ATTENTION, _attention)
