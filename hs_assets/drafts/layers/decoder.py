"""The config of a draft's Llama-style decoder layer, the modules that it is made of, and their initialization."""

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
    """Return the config keys for a Llama layer that is as close to the target's layers as every server allows.

    The draft gets plain RoPE and is trained with it, so the target's RoPE scaling does not matter.
    """
    if getattr(config, "is_heterogeneous", False):  # as in Gemma 4, where only each layer's config has the sizes
        config = config.per_layer_config[0]
    hidden = config.hidden_size
    intermediate = getattr(config, "intermediate_size", None)
    if not isinstance(intermediate, int) or intermediate < 2 * hidden:  # a small one is that of a single expert
        intermediate = 3 * hidden
    rope = getattr(config, "rope_parameters", None) or {}
    theta = float((rope.get("full_attention") or rope).get("rope_theta", 1e6))
    return {
        "hidden_size": hidden,
        **_attention_like(config),
        "intermediate_size": intermediate,
        "hidden_act": "silu",
        "rms_norm_eps": getattr(config, "rms_norm_eps", None) or 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "rope_theta": theta,
        "max_position_embeddings": getattr(config, "max_position_embeddings", None) or 32768,
        "attention_bias": False,
        "tie_word_embeddings": False,
    }


def _attention_like(config: Any) -> dict[str, int]:
    """Return the config keys for the number and size of the attention heads."""
    target_heads = getattr(config, "num_attention_heads", None) or 8
    divisors = [count for count in range(1, target_heads + 1) if config.hidden_size % count == 0]
    # vLLM splits the heads over the target's GPUs, so their number keeps the target's factors of two.
    heads = max(divisors, key=lambda count: (math.gcd(count, target_heads, 8), count))
    if getattr(config, "kv_lora_rank", None):  # latent attention has a small KV cache, whatever its config counts
        kv_heads = 8
        head_dim = config.hidden_size // heads
    else:
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    next_power_of_two = 1 << (head_dim - 1).bit_length()
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": math.gcd(heads, kv_heads),
        "head_dim": min(128, max(32, next_power_of_two)),
    }


class Rope:
    """Rotary position embeddings. This is not a module, so its frequencies stay float32 when the draft is cast."""

    def __init__(self, config: Any) -> None:
        rotary = LlamaRotaryEmbedding(config)
        self._frequencies: Tensor = rotary.inv_freq
        self._scaling = rotary.attention_scaling

    def __call__(self, positions: Tensor) -> Tensor:
        """Return the cosines and sines for these positions, as [rows, 2, 1, head_dim / 2]."""
        self._frequencies = self._frequencies.to(positions.device)
        angles = positions[:, None, None] * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], 1) * self._scaling


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """Apply a rotation from `Rope` to [rows, heads, head_dim]."""
    first, second = heads.float().chunk(2, -1)
    cos, sin = rotation.unbind(1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


def linear(inputs: int, outputs: int, gain: float = 0.5) -> nn.Linear:
    """Return a linear layer with no bias, and normal weights whose standard deviation is gain / sqrt(inputs)."""
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs, bias=False, device=torch.get_default_device())
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


class MLP(nn.Module):
    """A SwiGLU MLP whose gate and up projections are one matrix."""

    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.gate_up = linear(hidden, 2 * intermediate)
        self.down = linear(intermediate, hidden)
        self.in_float8 = False

    def forward(self, x: Tensor) -> Tensor:
        apply = float8.linear if self.in_float8 else F.linear
        gate, up = apply(x, self.gate_up.weight).chunk(2, -1)
        return apply(F.silu(gate) * up, self.down.weight)


def answer_states(batch: Batch) -> Tensor:
    """Return the hidden states of the batch's answer tokens."""
    return batch.states[upload(np.flatnonzero(batch.loss_mask), batch.states.device)]


def floor_channels(scales: Tensor) -> Tensor:
    """Raise each channel's scale to at least 1/16 of its layer's mean, so that dividing by it amplifies no noise."""
    return torch.maximum(scales, scales.mean(-1, keepdim=True) / 16)


@torch.no_grad()
def set_input_scale(scale: Tensor, fc: nn.Linear, inputs: Tensor, warm: bool) -> None:
    """Set `scale` to normalize each channel of `fc`'s inputs, whose magnitudes differ a thousandfold.

    On a warm start, `fc` is adjusted so that its output does not change. The export folds the scale into `fc`.
    """
    rms = floor_channels(inputs.float().square().mean(0).sqrt())
    scale.copy_((1 / rms).bfloat16())  # rounded, so that it is the same number in every precision
    if warm:
        fc.weight /= scale.flatten()


def final_state_rms(batch: Batch) -> Tensor:
    """Return the RMS of each channel of the answers' final hidden states. A new draft's last norm starts with it."""
    return answer_states(batch)[:, -1].float().square().mean(0).sqrt()
