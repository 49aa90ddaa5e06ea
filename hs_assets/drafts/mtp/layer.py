"""An MTP head's decoder layer: transformers' class for the target's family, with the rollouts' attention plugged in."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModel

ATTENTION_NAME = "hs_assets_rollout"
MAX_TRAINED_EXPERT_WEIGHTS = 2 * 10**9  # in a layer's routed experts. Training takes 16 bytes for each.
# transformers stacks the experts under these names. Checkpoints hold these projections for each expert.
EXPERT_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # takes queries, keys and values, each [rows, heads, head_dim]


class ModelFamily:
    """Builds and runs a family's layers. This is not a module, so RoPE stays in float32 when the draft is cast."""

    def __init__(self, config: dict[str, Any]) -> None:
        text = AutoConfig.for_model(**copy.deepcopy(config)).get_text_config()
        # A head comes after the target's last layer, but is built here as layer 0.
        text.first_k_dense_replace = getattr(text, "first_k_dense_replace", 0) - text.num_hidden_layers
        text.num_hidden_layers = 1
        text.layer_types = ["full_attention"]
        text.attention_dropout = 0.0
        text.pad_token_id = None
        with torch.device("meta"):
            model = AutoModel.from_config(text)
        self.config = model.config
        self.config._attn_implementation = ATTENTION_NAME
        self.config._experts_implementation = "grouped_mm"
        self._layer_class = type(model.layers[0])
        self._norm_class = type(model.norm)
        self._rope = type(model.rotary_emb)(self.config)

    def norm(self) -> nn.Module:
        """Return a new RMS norm of the family's class."""
        return self._norm_class(self.config.hidden_size, self.config.rms_norm_eps)

    def layer(self) -> nn.Module:
        """Return a new decoder layer. Routed experts that are too large to train become frozen buffers."""
        layer = self._layer_class(self.config, 0)
        experts = getattr(layer.mlp, "experts", nn.Module())
        if sum(weight.numel() for weight in experts.parameters()) > MAX_TRAINED_EXPERT_WEIGHTS:
            for name, weight in list(experts.named_parameters()):
                delattr(experts, name)
                experts.register_buffer(name, weight.detach().bfloat16(), persistent=False)
        return layer

    def run(self, layer: Any, x: Tensor, positions: Tensor, attention: Attention, rows: Tensor | None) -> Tensor:
        """Return the layer's output, only for `rows` if they are given."""
        axes = (3, 1, -1) if hasattr(self._rope, "mrope_section") else (1, -1)  # for text, M-RoPE's three axes agree
        batched = x[None]
        rotation = self._rope.to(x.device)(x, positions.expand(axes))
        x = batched + layer.self_attn(layer.input_layernorm(batched), rotation, None, hs_attention=attention)[0]
        if rows is not None:
            x = x[:, rows]
        return (x + layer.mlp(layer.post_attention_layernorm(x)))[0]


def unstack_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with each stack of experts replaced by a view for each expert, as checkpoints name them."""
    result = {}
    for name, tensor in tensors.items():
        module, _, stack = name.rpartition(".")
        if not module.endswith(".experts") or stack not in EXPERT_PROJECTIONS or tensor.dim() != 3:
            result[name] = tensor
            continue
        projections = EXPERT_PROJECTIONS[stack]
        for number, expert in enumerate(tensor):
            for projection, weight in zip(projections, expert.chunk(len(projections)), strict=True):
                result[f"{module}.{number}.{projection}.weight"] = weight
    return result


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Call the attention that `ModelFamily.run` was given, from transformers' attention interface.

    Ours assumes one head size for queries and values, and the standard scale. Latent attention has neither, so the
    heads are padded and the queries rescaled.
    """
    size = max(query.shape[-1], value.shape[-1])
    query = query * (options["scaling"] * size**0.5)
    q, k, v = (F.pad(x[0].transpose(0, 1), (0, size - x.shape[-1])).contiguous() for x in (query, key, value))
    return options["hs_attention"](q, k, v)[None, ..., : value.shape[-1]], None


AttentionInterface.register(ATTENTION_NAME, _attention)
