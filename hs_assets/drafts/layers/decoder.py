"""The modules that a draft's Llama-style decoder layer is made of, and their initialization."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from hs_assets.drafts.layers import float8
from hs_assets.states.shards import Batch
from hs_assets.utils.device import upload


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
