"""Quantizes hidden states for storage. docs/storage.md gives the format and a NumPy decoder.

A few channels of a real model are thousands of times larger than the rest, so plain scaling wastes
most of its levels. Each channel is centred and rescaled, each group of 64 is rotated by a Hadamard
matrix, and only then is the group scaled and rounded.
"""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hs_assets.utils.device import compiled_on_cuda

GROUP = 64
CALIBRATION_TOKENS = 1024

# The largest mean relative error that a layer may show. Gaussian states show 0.002, 0.006 and 0.1.
ERROR_BOUNDS = {"bf16": 0.006, "int8": 0.015, "int4": 0.15}

Encoded = dict[str, Tensor]  # each [tokens, ...]


@dataclass(frozen=True)
class Codec:
    """Encodes and decodes states of one shape as `bf16`, `int8` or `int4`. `int4` keeps the last state in 8 bits."""

    name: str
    layers: int  # including the last state
    hidden: int

    @property
    def fields(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """Return the dtype of each stored tensor and its shape for one token, in the order stored."""
        if self.name == "bf16":
            return {"states": (torch.bfloat16, (self.layers, self.hidden))}
        groups = math.ceil(self.hidden / GROUP)
        scales = {"scales": (torch.float16, (self.layers, groups))}
        if self.name == "int8":
            return {**scales, "codes": (torch.int8, (self.layers, groups, GROUP))}
        nibbles = (torch.uint8, (self.layers - 1, groups, GROUP // 2))
        return {**scales, "nibbles": nibbles, "codes": (torch.int8, (1, groups, GROUP))}

    @property
    def bytes_per_token(self) -> int:
        return sum(dtype.itemsize * torch.Size(shape).numel() for dtype, shape in self.fields.values())

    def calibrate(self, states: Tensor) -> Tensor:
        """Return each channel's centre and scale, [2, layers, hidden], from a sample of [tokens, layers, hidden]."""
        stride = math.ceil(len(states) / CALIBRATION_TOKENS)
        sample = states[min(1, len(states) - 1) :: stride].float()
        # Order statistics, because the first token of a conversation is a huge outlier.
        centre = sample.sort(0).values[len(sample) // 2]
        spread = (sample - centre).abs().sort(0).values[len(sample) * 9 // 10]
        typical = spread.mean(-1, keepdim=True)
        typical = torch.where(typical > 0, typical, centre.abs().mean(-1, keepdim=True))
        # Dividing by the square root of a channel's spread gives the least total error: not dividing
        # lets wide channels set the step, and dividing in full multiplies their error on the way back.
        return torch.stack([centre, typical * (spread / typical).clamp(min=1 / 16).sqrt()])

    def encode(self, states: Tensor, calibration: Tensor) -> Encoded:
        """Return the tensors to store for states of [tokens, layers, hidden]."""
        if self.name == "bf16":
            return {"states": states.to(torch.bfloat16)}
        return _encode(states, calibration, _hadamard(states.device, torch.float32), self.name == "int4")

    def decode(self, encoded: Encoded, calibrations: Tensor, which: Tensor, dtype: torch.dtype) -> Tensor:
        """Return [tokens, layers, hidden]. Token t was encoded with `calibrations[which[t]]`."""
        if self.name == "bf16":
            return encoded["states"].to(dtype)
        # Sums of 64 codes fit float16 to within a twentieth of the rounding error that they carry.
        rotation = _hadamard(which.device, torch.float16 if which.is_cuda else torch.float32)
        return _decode(encoded, calibrations, which, rotation, dtype)


@functools.cache
def _hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the normalized Hadamard matrix, which is orthogonal and symmetric, and so its own inverse."""
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1)
        while len(matrix) < GROUP:
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
        return torch.nn.Parameter((matrix / GROUP**0.5).to(device, dtype), requires_grad=False)


@compiled_on_cuda
def _encode(states: Tensor, calibration: Tensor, rotation: Tensor, nibbles: bool) -> Encoded:
    normalized = (states.float() - calibration[0]) / calibration[1]
    rotated = F.pad(normalized, (0, -normalized.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP)) @ rotation

    def quantize(groups: Tensor, top: float, offset: float) -> tuple[Tensor, Tensor]:
        scales = (groups.abs().amax(-1) / top).clamp(min=2**-24).half()
        return scales, (groups / scales.float()[..., None]).clamp(-top, top).add(offset).round()

    scales, codes = quantize(rotated[:, -1:] if nibbles else rotated, 127, 0)
    if not nibbles:
        return {"scales": scales, "codes": codes.to(torch.int8)}
    aux_scales, levels = quantize(rotated[:, :-1], 7.5, 7.5)  # 0 to 15
    low, high = levels.chunk(2, -1)
    packed = (low + 16 * high).to(torch.uint8)
    return {"scales": torch.cat([aux_scales, scales], 1), "nibbles": packed, "codes": codes.to(torch.int8)}


@compiled_on_cuda
def _decode(encoded: Encoded, calibrations: Tensor, which: Tensor, rotation: Tensor, dtype: torch.dtype) -> Tensor:
    levels = encoded["codes"].to(rotation.dtype)
    if "nibbles" in encoded:
        aux = torch.cat([encoded["nibbles"] & 15, encoded["nibbles"] >> 4], -1).to(rotation.dtype) - 7.5
        levels = torch.cat([aux, levels], 1)
    normalized = ((levels @ rotation).float() * encoded["scales"].float()[..., None]).flatten(-2)
    return (normalized[..., : calibrations.shape[-1]] * calibrations[which, 1] + calibrations[which, 0]).to(dtype)
