"""The embedding and the head of a target, read without loading the rest of it."""

import json
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig

from hs_assets.errors import UserError
from hs_assets.target.pin import Target

EMBEDDING_NAMES = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings", "embeddings")
HEAD_NAMES = ("lm_head", "embed_out", "output")
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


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
        bias = None if self.bias is None else self.bias[ids].to(device, dtype)
        return replace(self, weight=self.weight[ids].to(device, dtype), bias=bias)


@dataclass(frozen=True)
class TargetParts:
    """All that a draft needs of its target."""

    config: Any  # the text model's
    embedding: Tensor  # [vocabulary, hidden]
    head: Head


def read_parts(target: Target) -> TargetParts:
    whole = target.load(AutoConfig)
    config = whole.get_text_config()
    files = _weight_files(target)

    def read(key: str) -> Tensor:
        with safe_open(target.file(files[key]), "pt") as tensors:
            tensor = tensors.get_tensor(key)
        if tensor.dtype not in FLOATS:
            raise UserError(f"{target.model} stores {key} quantized, which training cannot read.")
        return tensor

    def find(names: tuple[str, ...]) -> str | None:
        # Towers and extra prediction heads reuse these names, deeper in the tree.
        keys = [key for name in names for key in files if f".{key}".endswith(f".{name}.weight")]
        keys = [key for key in keys if not any(part.isdigit() for part in key.split("."))]
        return min(keys, key=lambda key: ("language_model" not in key, key.count(".")), default=None)

    embedding_key, head_key = find(EMBEDDING_NAMES), find(HEAD_NAMES)
    tied = any(getattr(part, "tie_word_embeddings", False) for part in (whole, config))
    if embedding_key is None or (head_key is None and not tied):
        raise UserError(f"Cannot find the embedding and the head among the weights of {target.model}.")
    embedding = read(embedding_key)
    bias_key = (head_key or "lm_head.weight").removesuffix("weight") + "bias"
    head = Head(
        weight=read(head_key) if head_key else embedding,
        bias=read(bias_key) if bias_key in files else None,
        scale=(getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0),
        soft_cap=getattr(config, "final_logit_softcapping", None),
    )
    return TargetParts(config, embedding, head)


def _weight_files(target: Target) -> dict[str, str]:
    """The file that holds each tensor."""
    if single := target.file("model.safetensors"):
        with safe_open(single, "pt") as tensors:
            return dict.fromkeys(tensors.keys(), "model.safetensors")
    if index := target.file("model.safetensors.index.json"):
        return json.loads(index.read_bytes())["weight_map"]
    raise UserError(f"{target.model} has no model.safetensors, whole or sharded.")
