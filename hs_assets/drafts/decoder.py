"""The shape of a draft's Llama layer, and the pieces that it is made of."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Shape:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    eps: float
    rope_theta: float
    max_positions: int

    @classmethod
    def like(cls, config: Any) -> "Shape":
        """The target's shape, as far as a Llama layer on every server allows.

        The draft has its own plain RoPE. It is trained with it, so the target's scaling is no concern.
        """
        hidden, wanted = config.hidden_size, getattr(config, "num_attention_heads", None) or 8
        heads = max(count for count in range(1, wanted + 1) if hidden % count == 0)
        size = getattr(config, "head_dim", None) or hidden // heads
        mlp = getattr(config, "intermediate_size", None)
        rope = getattr(config, "rope_parameters", None) or {}
        return cls(
            hidden=hidden,
            heads=heads,
            kv_heads=math.gcd(heads, getattr(config, "num_key_value_heads", None) or heads),
            head_size=min(128, max(32, 1 << (size - 1).bit_length())),
            mlp=mlp if isinstance(mlp, int) and mlp >= 2 * hidden else 3 * hidden,  # else it is one expert's
            eps=getattr(config, "rms_norm_eps", None) or 1e-6,
            rope_theta=float(rope.get("full_attention", rope).get("rope_theta", 1e6)),
            max_positions=getattr(config, "max_position_embeddings", None) or 32768,
        )

    def config(self) -> dict[str, Any]:
        """In transformers' words."""
        return {
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "intermediate_size": self.mlp,
            "hidden_act": "silu",
            "rms_norm_eps": self.eps,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
            "rope_theta": self.rope_theta,
            "max_position_embeddings": self.max_positions,
            "attention_bias": False,
            "tie_word_embeddings": False,
        }

    def rotation(self, positions: Tensor) -> Tensor:
        """[rows, 2, 1, head_size / 2]: cosines and sines, always in float32."""
        exponents = torch.arange(0, self.head_size, 2, device=positions.device) / self.head_size
        angles = positions[:, None, None] * self.rope_theta**-exponents
        return torch.stack([angles.cos(), angles.sin()], 1)


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """RoPE on [rows, heads, head_size]."""
    (first, second), (cos, sin) = heads.float().chunk(2, -1), rotation.unbind(1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs, bias=False, device=torch.get_default_device())
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


class MLP(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_up = linear(shape.hidden, 2 * shape.mlp, 0.5)
        self.down = linear(shape.mlp, shape.hidden, 0.5)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)
