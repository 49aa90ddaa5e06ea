"""Creates drafts, and saves and loads the folder that servers read."""

import io
import json
import pickle
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import fsspec
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from hs_assets.drafts.base import Config, Draft
from hs_assets.drafts.files import CONFIG, INDEX_SUFFIX, MASK_EMBEDDING, WEIGHTS, files_in
from hs_assets.drafts.formats import FIXES, declared_type
from hs_assets.drafts.sizes import wider_attention
from hs_assets.drafts.sliding_window import window_keys
from hs_assets.drafts.vocabulary import VOCABULARY_MAPS, vocabulary_of
from hs_assets.recipe.draft import DraftSettings
from hs_assets.recipe.methods import METHODS
from hs_assets.store.artifacts import Writer
from hs_assets.store.tensors import write_tensors
from hs_assets.target.weights import TargetParts
from hs_assets.utils.errors import UserError, first_line

EMBEDDING = "embed_tokens.weight"


def draft_class(method: str) -> type[Draft]:
    """Import and return the class that the table of methods gives for this name."""
    return resolve_name(METHODS[method].draft_class)


def new_draft(
    target: TargetParts, settings: DraftSettings, layers: list[int], vocabulary: Tensor, widens_attention: bool = True
) -> Draft:
    """Return a randomly initialized draft of the method that the settings name.

    With `widens_attention`, the draft of a narrow target gets `wider_attention`, if its method chooses its own sizes.
    """
    cls = draft_class(settings.type)
    config = cls.new_config(target, settings, layers, vocabulary)
    if widens_attention and cls.can_widen_attention:
        config |= wider_attention(target.config)
    if settings.sliding_window:
        config |= window_keys(config, settings.sliding_window)
    return cls(target, config, vocabulary, settings)


def with_window(draft: Draft, target: TargetParts, window: int) -> Draft:
    """Return a draft with the same weights, and with this sliding window in place of its own. 0 means none."""
    config = draft.config | window_keys(draft.config, window)
    return from_export(config, draft.export() | draft.extra_tensors, target, "the starting draft", draft.settings)


def save_draft(writer: Writer, draft: Draft, target: TargetParts, dtype: torch.dtype) -> None:
    """Write the draft's folder. The export is loaded back first, because servers do not report missing tensors."""
    config = draft.config | {"dtype": str(dtype).removeprefix("torch.")}
    tensors = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor
        for name, tensor in (draft.export() | draft.extra_tensors).items()
    }
    with next(draft.parameters()).device:
        from_export(config, tensors, target, "the exported draft", draft.settings)
    writer.write(CONFIG, json.dumps(config, indent=2).encode())
    write_tensors(writer, WEIGHTS, tensors)


def load_draft(folder: str, target: TargetParts, settings: DraftSettings | None = None, name: str = "") -> Draft:
    """Load a draft in vLLM's or speculators' format, as vLLM reads it. The folder decides its architecture.

    Messages call the draft `name`, or by its folder if no name is given.
    """
    name = name or folder
    try:
        files = {file: _read_file(folder, file) for file in files_in(folder) if not file.endswith(INDEX_SUFFIX)}
        config = dict(files.pop(CONFIG))
        mask_file = files.pop(MASK_EMBEDDING, None)
        tensors = {key: tensor for shard in files.values() for key, tensor in dict(shard).items()}
        if not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
            raise ValueError("Its weights hold other things than named tensors.")
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise UserError(f"{name} is not a draft with a {CONFIG} and weights: {first_line(error)}") from None
    return from_export(config, tensors, target, name, settings, mask_file)


def _read_file(folder: str, name: str) -> Any:
    """Return the content of one of a draft's files. Of a pickle, only tensors and plain containers are read."""
    with fsspec.open(f"{folder}/{name}", expand=False) as stream:
        content = stream.read()
    if name == CONFIG:
        return json.loads(content)
    if name.endswith(".safetensors"):
        return safetensors.torch.load(content)
    try:
        return torch.load(io.BytesIO(content), "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError):
        raise ValueError(f"Its {name} is damaged, or holds more than tensors. Save it as safetensors.") from None


def read_config(config: Config, target: TargetParts, name: str) -> tuple[type[Draft], Config]:
    """Return the class of the first method that recognizes a folder's config, and the config in that method's form."""
    for method in METHODS:
        cls = draft_class(method)
        normalized = cls.read_config(config, target, name)
        if normalized:
            return cls, normalized
    known = {method: draft_class(method).architecture for method in METHODS}
    choices = ", ".join(f"{architecture} for {method}" for method, architecture in known.items() if architecture)
    raise UserError(
        f"{name} is not a draft of a known method: its {CONFIG} names {declared_type(config):.80}. If that is another "
        f"name for the same computation, set architectures to a list of one of these: {choices}."
    )


def from_export(
    config: Config,
    tensors: dict[str, Tensor],
    target: TargetParts,
    name: str,
    settings: DraftSettings | None,
    mask_file: Any = None,
) -> Draft:
    """Build a draft from a folder's config and tensors. Raise `UserError` if they are incomplete or do not fit."""
    cls, config = read_config(config, target, name)
    fixes = config.pop(FIXES, None)
    tensors = {
        key.removeprefix("model.") if key.endswith((*VOCABULARY_MAPS, EMBEDDING)) else key: tensor
        for key, tensor in tensors.items()
    }
    vocabulary = _read_vocabulary(config, tensors, len(target.embedding), name)
    embedding = _read_embedding(config, tensors.pop(EMBEDDING, None), target, name)
    if mask_file is not None and cls.reads_mask_file:
        embedding = _with_mask_embedding(embedding, config["dflash_config"]["mask_token_id"], mask_file, name)

    settings = settings or DraftSettings.model_validate({"type": cls.method})
    draft = cls(replace(target, embedding=embedding), config, vocabulary, settings)
    if embedding is not target.embedding and not embedding.bfloat16().equal(target.embedding.bfloat16()):
        draft.extra_tensors[EMBEDDING] = embedding
    tensors = draft.normalize_export(tensors)
    _require_shapes(_shapes(draft.export()), _shapes(tensors), name)
    draft.load_export(tensors)
    if fixes:
        draft.vllm_problem = f"vLLM would misread this draft. In its {CONFIG}, set {json.dumps(fixes)[1:-1]}."
    return draft


def _read_embedding(config: Config, in_folder: Tensor | None, target: TargetParts, name: str) -> Tensor:
    """Return the folder's embedding, or else the target's."""
    rows, target_width = target.embedding.shape
    width = config["hidden_size"] if config.get("target_hidden_size") else target_width
    if in_folder is None and width != target_width:
        raise UserError(f"{name} is not as wide as its target, and lacks the tensor {EMBEDDING}. Export it again.")
    if in_folder is not None and in_folder.shape != (rows, width):
        raise UserError(f"{name} was made for another target: its embedding has the shape {tuple(in_folder.shape)}.")
    return target.embedding if in_folder is None else in_folder


def _with_mask_embedding(embedding: Tensor, mask_token: int, mask_file: Any, name: str) -> Tensor:
    """Return a copy of the embedding, with the mask token's row taken from the content of a mask_embedding.pt."""
    content = mask_file if isinstance(mask_file, dict) else {"embedding": mask_file}
    row = content.get("embedding")
    is_row = isinstance(row, Tensor) and row.numel() == embedding.shape[1]
    if row is None or not is_row or content.get("mask_token_id", mask_token) != mask_token:
        raise UserError(f"The {MASK_EMBEDDING} of {name} does not hold one embedding for mask_token_id {mask_token}.")
    embedding = embedding.clone()
    embedding[mask_token] = row.detach().flatten()
    return embedding


def _read_vocabulary(config: Config, tensors: dict[str, Tensor], target_size: int, name: str) -> Tensor:
    is_reduced = (config.get("draft_vocab_size") or target_size) != target_size
    if is_reduced and "d2t" not in tensors:
        raise UserError(f"{name} has a reduced vocabulary but lacks the tensor d2t, which maps it. Export it again.")
    vocabulary = vocabulary_of(tensors, target_size)
    if vocabulary.min() < 0 or vocabulary.max() >= target_size:
        raise UserError(f"The tensor d2t of {name} points outside the vocabulary. It must hold offsets, not ids.")
    return vocabulary


def _shapes(tensors: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in tensors.items() if key not in VOCABULARY_MAPS}


def _require_shapes(wanted: dict[str, tuple[int, ...]], found: dict[str, tuple[int, ...]], name: str) -> None:
    for key in sorted(wanted | found):
        if key not in found:
            raise UserError(f"{name} lacks the tensor {key}, and vLLM would serve it regardless. Export it again.")
        if wanted.get(key) != found[key] and not key.startswith("verifier"):
            expected = f"shape {wanted[key]}" if key in wanted else "no such tensor"
            raise UserError(f"{name} holds {key} of shape {found[key]}, but its {CONFIG} calls for {expected}.")
