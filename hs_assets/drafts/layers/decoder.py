"""The shape of a draft's Llama layer, and the pieces that it is made of."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from hs_assets.drafts.layers import float8
from hs_assets.states.shards import Batch
from hs_assets.utils.device import upload


def decoder_like(config: Any) -> dict[str, Any]:
    """Config keys for a layer of the target's shape, as far as a Llama layer on every server allows.

    The draft has its own plain RoPE. It is trained with it, so the target's scaling is no concern.
    """
    if getattr(config, "is_heterogeneous", False):  # as in Gemma 4: sizes differ by layer, and the whole has none
        config = config.per_layer_config[0]
    hidden, wanted = config.hidden_size, getattr(config, "num_attention_heads", None) or 8
    # vLLM splits the heads over the target's GPUs, so their number keeps the target's factors of two.
    heads = max((n for n in range(1, wanted + 1) if hidden % n == 0), key=lambda n: (math.gcd(n, wanted, 8), n))
    kv_heads, size = getattr(config, "num_key_value_heads", None), getattr(config, "head_dim", None)
    if getattr(config, "kv_lora_rank", None):  # latent attention's cache is small, whatever its config counts
        kv_heads, size = 8, None
    size = size or hidden // heads
    mlp = getattr(config, "intermediate_size", None)
    rope = getattr(config, "rope_parameters", None) or {}
    theta = float((rope.get("full_attention") or rope).get("rope_theta", 1e6))
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": math.gcd(heads, kv_heads or heads),
        "head_dim": min(128, max(32, 1 << (size - 1).bit_length())),
        "intermediate_size": mlp if isinstance(mlp, int) and mlp >= 2 * hidden else 3 * hidden,  # else an expert's
        "hidden_act": "silu",
        "rms_norm_eps": getattr(config, "rms_norm_eps", None) or 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "rope_theta": theta,
        "max_position_embeddings": getattr(config, "max_position_embeddings", None) or 32768,
        "attention_bias": False,
        "tie_word_embeddings": False,
    }


class Rope:
    """Not a module, so that its frequencies stay in float32 whatever the draft is cast to."""

    def __init__(self, config: Any) -> None:
        rotary = LlamaRotaryEmbedding(config)
        self._frequencies: Tensor = rotary.inv_freq
        self._gain = rotary.attention_scaling

    def __call__(self, positions: Tensor) -> Tensor:
        """[rows, 2, 1, head size / 2]: cosines and sines."""
        self._frequencies = self._frequencies.to(positions.device)
        angles = positions[:, None, None] * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], 1) * self._gain


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """RoPE on [rows, heads, head size]."""
    (first, second), (cos, sin) = heads.float().chunk(2, -1), rotation.unbind(1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


def linear(inputs: int, outputs: int, gain: float = 0.5) -> nn.Linear:
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs, bias=False, device=torch.get_default_device())
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


def answer_states(batch: Batch) -> Tensor:
    return batch.states[upload(np.flatnonzero(batch.loss_mask), batch.states.device)]


def floored(sizes: Tensor) -> Tensor:
    """Of each layer's channels, so that dividing by them does not blow up one that is nearly silent."""
    return torch.maximum(sizes, sizes.mean(-1, keepdim=True) / 16)


@torch.no_grad()
def even_out(scale: Tensor, fc: nn.Linear, inputs: Tensor, warm: bool) -> None:
    """Set the scale of the channels of `fc`'s inputs, whose sizes differ a thousandfold. The export folds it in."""
    size = floored(inputs.float().square().mean(0).sqrt())
    scale.copy_((1 / size).bfloat16())  # so that it is the same number in every precision
    if warm:
        fc.weight /= scale.flatten()


def last_state_size(batch: Batch) -> Tensor:
    """Of each channel that the target's head reads, in answers. A draft's last norm starts there."""
    return answer_states(batch)[:, -1].float().square().mean(0).sqrt()


class MLP(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate_up, self.down = linear(hidden, 2 * inner), linear(inner, hidden)

    def forward(self, x: Tensor, in_float8: bool) -> Tensor:
        apply = float8.linear if in_float8 else F.linear
        gate, up = apply(x, self.gate_up.weight).chunk(2, -1)
        return apply(F.silu(gate) * up, self.down.weight)
