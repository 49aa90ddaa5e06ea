"""Reads the embedding and the head of a target without loading the rest of it."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig

from hs_assets.target.logits import scale_and_cap
from hs_assets.target.model import load_model
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError, first_line

EMBEDDING_NAMES = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings", "embeddings")
HEAD_NAMES = ("lm_head", "embed_out", "output")
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
EIGHT_BIT_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # despite its name, the second multiplies too


@dataclass(eq=False)
class Head:
    """Turns the stored last state into the target's logits."""

    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None

    def __call__(self, last: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(last, self.weight, self.bias).float() * self.scale
        return torch.tanh(logits / self.soft_cap) * self.soft_cap if self.soft_cap else logits

    def select(self, ids: Tensor | slice, device: torch.device, dtype: torch.dtype) -> "Head":
        """Return the head for these token ids only, on this device."""
        bias = None if self.bias is None else self.bias[ids].to(device, dtype)
        return replace(self, weight=self.weight[ids].to(device, dtype), bias=bias)


@dataclass(frozen=True)
class TargetParts:
    """All that a draft needs of its target."""

    config: Any  # the text model's
    embedding: Tensor  # [vocabulary, hidden]
    head: Head
    files: "Weights | None" = None  # for a draft that starts from weights which the target ships


def read_parts(target: Target) -> TargetParts:
    """Return the target's config, embedding and head. It loads the whole model only if those two are packed."""
    whole = target.load(AutoConfig)
    config = whole.get_text_config()
    weights = Weights(target)
    embedding_name = weights.find(EMBEDDING_NAMES)
    head_name = weights.find(HEAD_NAMES)
    tied = any(getattr(part, "tie_word_embeddings", False) for part in (whole, config))
    name = f"{target.model} ({whole.model_type})"
    if embedding_name is None or (head_name is None and not tied):
        raise UserError(f"Cannot find the embedding and the head among the weights of {name}. Choose another target.")
    embedding = weights.matrix(embedding_name)
    head = weights.matrix(head_name) if head_name else embedding
    if embedding is None or head is None:
        embedding, head = _from_loaded_model(target, name)
    bias = weights.read(f"{head_name or 'lm_head'}.bias")
    if not embedding.shape[1] == head.shape[1] == config.hidden_size:
        raise UserError(f"The embedding or head of {name} is not as wide as its layers. Choose another target.")
    # Any rows of the embedding beyond the head's stand for images, and are never predicted.
    return TargetParts(config, embedding[: len(head)], Head(head, bias, *scale_and_cap(target, whole)), weights)


def stored_bytes(target: Target) -> int:
    """Return the size of the target's weights as its files hold them."""
    if single := target.file("model.safetensors"):
        return single.stat().st_size
    index = target.file("model.safetensors.index.json")
    listing = json.loads(index.read_bytes()) if index else {}
    if size := listing.get("metadata", {}).get("total_size"):  # so that no shard is downloaded for this
        return int(size)
    names = set(listing.get("weight_map", {}).values())
    return sum(file.stat().st_size for name in names if (file := target.file(name)))


class Weights:
    """A target's tensors by name, each read only when asked for."""

    def __init__(self, target: Target) -> None:
        self._target = target
        try:
            if single := target.file("model.safetensors"):
                with safe_open(single, "pt") as tensors:
                    self._files = dict.fromkeys(tensors.keys(), "model.safetensors")
            elif index := target.file("model.safetensors.index.json"):
                self._files = json.loads(index.read_bytes())["weight_map"]
            else:
                raise UserError(f"{target.model} has no model.safetensors, whole or sharded.")
        except (SafetensorError, ValueError, KeyError) as error:
            raise self._damaged(first_line(error)) from None

    @property
    def names(self) -> list[str]:
        return list(self._files)

    def config(self) -> dict[str, Any]:
        """Return config.json as it is written, which is how a server reads it."""
        return dict(json.loads((self._target.file("config.json") or Path()).read_bytes()))

    def find(self, names: tuple[str, ...]) -> str | None:
        """Return the shallowest module with one of these names. Towers and MTP heads reuse them further down."""
        paths = (key.split(".") for key in self._files)
        modules = [path[:-1] for path in paths if "weight" in path[-1] and set(path[-2:-1]) & set(names)]
        modules = [path for path in modules if not any(part.isdigit() for part in path)]
        best = min(modules, key=lambda p: ("language_model" not in p, len(p), names.index(p[-1])), default=None)
        return ".".join(best) if best else None

    def read(self, key: str) -> Tensor | None:
        """Return the tensor of this name, or None if the target has none."""
        if key not in self._files:
            return None
        if not (file := self._target.file(self._files[key])):
            raise self._damaged(f"{self._files[key]} is missing")
        try:
            with safe_open(file, "pt") as tensors:
                return tensors.get_tensor(key)
        except SafetensorError as error:
            raise self._damaged(f"{self._files[key]}: {first_line(error)}") from None

    def matrix(self, module: str) -> Tensor | None:
        """Return the module's weight in floats, or None if it is quantized in any way but 8 bits with scales."""
        weight = self.read(f"{module}.weight")
        scales = [scale for name in SCALE_NAMES if (scale := self.read(f"{module}.{name}")) is not None]
        if weight is None or (weight.dtype in FLOAT_DTYPES and not scales):
            return weight
        if weight.dtype not in EIGHT_BIT_DTYPES or len(scales) != 1 or not scales[0].is_floating_point():
            return None
        return _dequantized(weight, scales[0], self.read(f"{module}.weight_zero_point"))

    def _damaged(self, problem: str) -> UserError:
        return UserError(f"The weights of {self._target.model} are damaged ({problem}). Download them again.")


def _dequantized(weight: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """Return the weight in bfloat16, given one scale for the whole matrix, for each row, or for each block."""
    scale = scale.float().reshape(len(scale) if scale.dim() else 1, -1)
    zero = torch.zeros_like(scale) if zero is None else zero.float().reshape(scale.shape)
    rows = _block_indices(weight.shape[0], scale.shape[0])
    columns = _block_indices(weight.shape[1], scale.shape[1])
    result = torch.empty(weight.shape, dtype=torch.bfloat16)
    for out, codes, blocks in zip(result.split(4096), weight.split(4096), rows.split(4096), strict=True):
        out[:] = (codes.float() - zero[blocks][:, columns]) * scale[blocks][:, columns]
    return result


def _block_indices(size: int, blocks: int) -> Tensor:
    """Return the block of each of `size` indices. A block's side is a power of two, and the last may be partial."""
    side = 1 << (math.ceil(size / blocks) - 1).bit_length()
    return torch.arange(size) // side


@torch.no_grad()
def _from_loaded_model(target: Target, name: str) -> tuple[Tensor, Tensor]:
    """Return the embedding and the head in floats, by running the modules of a format that only its library reads.

    However a head is stored, it maps the identity matrix to its weight.
    """
    try:
        model = load_model(target)
    except UserError as error:
        raise UserError(f"{name} has a packed head or embedding, which needs the whole model loaded. {error}") from None
    embed = model.get_input_embeddings()
    head = model.get_output_embeddings()
    identity = torch.eye(embed.embedding_dim + 1, embed.embedding_dim, dtype=model.dtype, device=model.device)
    products = head(identity).cpu()  # its last row is the bias
    if embed.weight.dtype in FLOAT_DTYPES:  # read directly, since the module may also scale
        embedding = embed.weight.data
    else:
        embedding = embed(torch.arange(embed.num_embeddings, device=model.device))
    return embedding.cpu(), (products[:-1] - products[-1]).T.contiguous()
