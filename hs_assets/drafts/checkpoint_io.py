"""The table of draft methods, and the folder that servers load."""

import json
from dataclasses import replace

import fsspec
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from hs_assets.drafts.base import Config, Draft
from hs_assets.drafts.dflash import DFlash
from hs_assets.drafts.dspark import DSpark
from hs_assets.drafts.eagle3 import Eagle3
from hs_assets.drafts.mtp.model import Mtp
from hs_assets.drafts.vocabulary import vocabulary_of
from hs_assets.recipe.draft import DraftSettings
from hs_assets.store.artifacts import Writer
from hs_assets.store.tensors import write_tensors
from hs_assets.target.weights import TargetParts
from hs_assets.utils.errors import UserError, first_line

METHODS: dict[str, type[Draft]] = {kind.method: kind for kind in (Eagle3, DFlash, DSpark, Mtp)}

CONFIG, WEIGHTS = "config.json", "model.safetensors"
EMBEDDING = "embed_tokens.weight"


def new_draft(target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor) -> Draft:
    method = METHODS[settings.type]
    return method(target, method.new_config(target, settings, layers, vocabulary), vocabulary, settings)


def save_draft(writer: Writer, draft: Draft, target: TargetParts, dtype: torch.dtype) -> None:
    """Servers load a draft that lacks tensors without a word, so it is read back before it is written."""
    config = draft.config | {"dtype": str(dtype).removeprefix("torch.")}
    tensors = {
        name: t.to(dtype) if t.is_floating_point() else t for name, t in (draft.export() | draft.carried).items()
    }
    with next(draft.parameters()).device:
        from_export(config, tensors, target, "the exported draft", draft.settings)
    writer.write(CONFIG, json.dumps(config, indent=2).encode())
    write_tensors(writer, WEIGHTS, tensors)


def load_draft(folder: str, target: TargetParts, settings: DraftSettings | None = None) -> Draft:
    """Anyone's draft, in vLLM's or speculators' format, as vLLM reads it. Its shape is the folder's."""
    try:
        with fsspec.open(f"{folder}/{CONFIG}", expand=False) as stream:
            config = dict(json.load(stream))
        with fsspec.open(f"{folder}/{WEIGHTS}", expand=False) as stream:
            tensors = safetensors.torch.load(stream.read())
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise UserError(f"{folder} is not a draft with a {CONFIG} and a {WEIGHTS}: {first_line(error)}") from None
    return from_export(config, tensors, target, folder, settings)


def read_config(config: Config, target: TargetParts, name: str) -> tuple[type[Draft], Config]:
    for method in METHODS.values():
        if native := method.read_config(config, target, name):
            return method, native
    raise UserError(f"{name} is not a draft of a known method ({', '.join(METHODS)}). Check its {CONFIG}.")


def from_export(
    config: Config, tensors: dict[str, Tensor], target: TargetParts, name: str, settings: DraftSettings | None
) -> Draft:
    (method, config), size = read_config(config, target, name), len(target.embedding)
    tensors = {
        key.removeprefix("model.") if key.endswith(("d2t", "t2d", EMBEDDING)) else key: t for key, t in tensors.items()
    }
    if (config.get("draft_vocab_size") or size) != size and "d2t" not in tensors:
        raise UserError(f"{name} has a reduced vocabulary but lacks the tensor d2t, which maps it. Export it again.")
    vocabulary = vocabulary_of(tensors, size)
    if vocabulary.min() < 0 or vocabulary.max() >= size:
        raise UserError(f"The tensor d2t of {name} points outside the vocabulary. It must hold offsets, not ids.")
    embedding = tensors.pop(EMBEDDING, target.embedding)
    if embedding.shape != target.embedding.shape:
        raise UserError(f"{name} was made for another target: its embedding has the shape {tuple(embedding.shape)}.")
    settings = settings or DraftSettings.model_validate({"type": method.method})
    draft = method(replace(target, embedding=embedding), config, vocabulary, settings)
    if embedding is not target.embedding and not embedding.bfloat16().equal(target.embedding.bfloat16()):
        draft.carried[EMBEDDING] = embedding
    tensors = draft.usual_names(tensors)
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
