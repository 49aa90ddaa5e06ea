"""The table of draft methods, and the folder that servers load."""

import json
from dataclasses import replace
from typing import Any

import fsspec
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from hs_assets.drafts.eagle3 import Eagle3
from hs_assets.drafts.method import Draft
from hs_assets.drafts.vocabulary import vocabulary_of
from hs_assets.errors import UserError, first_line
from hs_assets.recipe.draft import DraftSettings
from hs_assets.store.artifacts import Writer
from hs_assets.store.tensors import write_tensors
from hs_assets.target.weights import TargetParts

METHODS = {"eagle3": Eagle3}

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def new_draft(target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Draft:
    method = METHODS[settings.type]
    return method(target, method.new_config(target, layers, vocabulary), vocabulary, settings.steps)


def save_draft(writer: Writer, draft: Draft, target: TargetParts, dtype: torch.dtype) -> None:
    """Servers load a draft that lacks tensors without a word, so it is read back before it is written."""
    config = draft.config | {"dtype": str(dtype).removeprefix("torch.")}
    tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in draft.export().items()}
    with next(draft.parameters()).device:
        _from_export(config, tensors, target, "the exported draft")
    writer.write(CONFIG, json.dumps(config, indent=2).encode())
    write_tensors(writer, WEIGHTS, tensors)


def load_draft(folder: str, target: TargetParts) -> Draft:
    """Anyone's EAGLE3 draft, in vLLM's or speculators' format, as vLLM reads it. It drafts 3 steps until told more."""
    try:
        with fsspec.open(f"{folder}/{CONFIG}", expand=False) as stream:
            config = dict(json.load(stream))
        with fsspec.open(f"{folder}/{WEIGHTS}", expand=False) as stream:
            tensors = safetensors.torch.load(stream.read())
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise UserError(f"{folder} is not a draft with a {CONFIG} and a {WEIGHTS}: {first_line(error)}") from None
    return _from_export(config, tensors, target, folder)


def _from_export(config: dict[str, Any], tensors: dict[str, Tensor], target: TargetParts, name: str) -> Draft:
    config, size = _native_config(config, target, name), len(target.embedding)
    tensors = {key.removeprefix("model.").replace("midlayer.", "layers.0."): t for key, t in tensors.items()}
    if (config.get("draft_vocab_size") or size) != size and "d2t" not in tensors:
        raise UserError(f"{name} has a reduced vocabulary but lacks the tensor d2t, which maps it. Export it again.")
    vocabulary = vocabulary_of(tensors, size)
    if vocabulary.min() < 0 or vocabulary.max() >= size:
        raise UserError(f"The tensor d2t of {name} points outside the vocabulary. It must hold offsets, not ids.")
    if len(vocabulary) == size:  # a server then lends it the target's
        tensors.setdefault("lm_head.weight", target.head.weight)
    draft = Eagle3(
        replace(target, embedding=tensors.pop("embed_tokens.weight", target.embedding)), config, vocabulary, 3
    )
    wanted, found = (
        {k: tuple(t.shape) for k, t in own.items() if k not in ("t2d", "d2t")} for own in (draft.export(), tensors)
    )
    for key in sorted(wanted | found):
        if key not in found:
            raise UserError(f"{name} lacks the tensor {key}, and vLLM would serve it regardless. Export it again.")
        if wanted.get(key) != found[key] and not key.startswith("verifier"):
            expected = f"shape {wanted[key]}" if key in wanted else "no such tensor"
            raise UserError(f"{name} holds {key} of shape {found[key]}, but its {CONFIG} calls for {expected}.")
    draft.load_export(tensors)
    return draft


def _native_config(config: dict[str, Any], target: TargetParts, name: str) -> dict[str, Any]:
    """With vLLM's defaults filled in."""
    kind = str(config.get("speculators_model_type") or config.get("architectures"))
    if "transformer_layer_config" in config:
        options = ("draft_vocab_size", "eagle_aux_hidden_state_layer_ids", "norm_before_fc", "fc_norm", "norm_output")
        own = {key: config.get(key) for key in options}
        own["norm_before_residual"] = config.get("norm_before_residual", True)
        config = config["transformer_layer_config"] | own
    rope = {**config, **(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    plain = rope.get("partial_rotary_factor", 1) == 1 and config.get("hidden_act", "silu") == "silu"
    if "eagle3" not in kind.lower() or config.get("num_hidden_layers") != 1 or not plain:
        raise UserError(f"{name} is not an EAGLE3 draft with one plain Llama layer, the only kind that can be scored.")
    depth, hidden = target.config.num_hidden_layers, target.embedding.shape[1]
    indices = config.get("eagle_aux_hidden_state_layer_ids") or [2, depth // 2, depth - 3]
    if config.get("hidden_size") != hidden or not all(1 <= index <= depth for index in indices):
        raise UserError(
            f"{name} was made for another target: it takes layers {indices} of width {config.get('hidden_size')}, "
            f"and this one has {depth} of width {hidden}."
        )
    return config | {"eagle_aux_hidden_state_layer_ids": indices}
