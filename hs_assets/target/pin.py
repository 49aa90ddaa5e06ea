"""Turn a model's name into fixed files and their fingerprints."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hs_assets.recipe import Recipe
from hs_assets.recipe.data import MODEL_IS_A_URL
from hs_assets.store.fingerprints import checksum_of, fingerprint
from hs_assets.store.store import Record, Store
from hs_assets.utils.errors import UserError, first_line, hub_problem

TOKENIZER_FILES = [
    *("token*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template*", "generation_config.json", "*.py"),
]
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
MODEL_FILES = ["config.json", "*.safetensors", "*.safetensors.index.json", "*.py"]
ADAPTER_CONFIG = "adapter_config.json"
NOT_GENERATING = ("ForMaskedLM", "Classification", "ForQuestionAnswering")


class Pin(Record):
    """What a model's name stood for when it was first used."""

    commit: str | None
    tokenizer: str
    weights: str
    num_layers: int
    hidden_size: int
    positions: int | None = None  # the longest sequence that its config allows


@dataclass(frozen=True)
class Target:
    model: str  # a hub id, or an absolute folder
    trust_remote_code: bool
    pin: Pin

    def context_length(self, wanted: int) -> int:
        """`wanted`, or as many positions as the target has."""
        return min(wanted, self.pin.positions or wanted)

    def load(self, auto_class: Any, **options: Any) -> Any:
        """`from_pretrained` on the pinned files."""
        return _load(auto_class, self.model, self.pin.commit, self.trust_remote_code, **options)

    def file(self, name: str) -> Path | None:
        """One of the pinned files, downloaded if need be."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        if self.pin.commit is None:
            return path if (path := Path(self.model, name)).exists() else None
        if known := try_to_load_from_cache(self.model, name, revision=self.pin.commit):  # to be there, or not to be
            return Path(known) if isinstance(known, str) else None
        try:
            return Path(hf_hub_download(self.model, name, revision=self.pin.commit))
        except RemoteEntryNotFoundError:
            return None
        except OSError as error:
            raise UserError(f"Cannot download {name} of {self.model}: {first_line(error)}") from None


def pinned_target(recipe: Recipe, store: Store) -> Target | None:
    """The target, if a run has pinned it. Reads no weights and uses no network."""
    model, path = _locate(recipe)
    pin = store.read(path, Pin)
    return Target(model, recipe.target.trust_remote_code, pin) if pin else None


def pin_target(recipe: Recipe, store: Store) -> Target:
    """A hub model stays at the commit that the first run saw. A folder is hashed again when it changes."""
    target = pinned_target(recipe, store) or _pin(recipe, store)
    if not target.pin.commit:
        store.guards["target"] = partial(_require_unchanged, recipe, store, target)
    return target


def _require_unchanged(recipe: Recipe, store: Store, target: Target) -> None:
    """Asked before each commit, since a folder's files may have been replaced before or while they were read."""
    if (pinned_target(recipe, store) or _pin(recipe, store)) != target:
        raise UserError(f"{target.model} changed while it was in use, so nothing more was committed. Run again.")


def _pin(recipe: Recipe, store: Store) -> Target:
    from transformers import AutoConfig

    (model, path), trusted = _locate(recipe), recipe.target.trust_remote_code
    folder = Path(model) if os.path.isabs(model) else _download_small_files(recipe)
    commit = None if os.path.isabs(model) else folder.name
    if problem := _why_no_model(folder, has_weights=commit is None):
        raise UserError(f"{recipe.file}: target.model ({model}) {problem}")
    if commit and trusted and recipe.target.revision and (other := _code_elsewhere(folder)):
        raise UserError(
            f"{recipe.file}: target.model ({model}) takes its code from {other:.100}, which target.revision cannot "
            "pin. Download the model and that code into one folder, remove that name from `auto_map` in its "
            "config.json and tokenizer_config.json, and name the folder in target.model."
        )
    config = _text_config(recipe, _load(AutoConfig, model, commit, trusted))
    pin = Pin(
        commit=commit,
        tokenizer=_hash_files(folder, [*TOKENIZER_FILES, NAMED_TEMPLATES]),
        weights=fingerprint(commit) if commit else _hash_files(folder, MODEL_FILES),
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        positions=getattr(config, "max_position_embeddings", None),
    )
    return Target(model, trusted, store.publish(path, pin))


def _why_no_model(folder: Path, has_weights: bool) -> str | None:
    """Return what keeps the folder from being a model, and the fix. A hub model's weights are not in it yet."""
    has_config = (folder / "config.json").exists()
    weights = [name for name in _names(folder, ["*.safetensors"]) if not name.startswith("adapter_")]
    if has_config and (weights or not has_weights):
        return None
    if (folder / ADAPTER_CONFIG).exists():
        return (
            "is a LoRA or other PEFT adapter, not a whole model. Merge it into its base model with PEFT's "
            "`merge_and_unload`, save that and its tokenizer with `save_pretrained`, and name the new folder."
        )
    if _names(folder, ["*.gguf"]):
        return "holds GGUF weights, which are not read. Name the model that they were converted from."
    if not weights and _names(folder, ["pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt"]):
        return "has pickled weights, which are never loaded. Convert them to .safetensors with `save_pretrained`."
    missing = "weights in .safetensors files" if has_config else "config.json"
    return f"has no {missing}. Name a whole model, as `save_pretrained` writes it."


def _code_elsewhere(folder: Path) -> str | None:
    """Return another repository whose code an `auto_map` names, as in `owner/name--module.Class`."""
    for name in _names(folder, ["config.json", "tokenizer_config.json"]):
        with suppress(ValueError, AttributeError):  # transformers reports a damaged file
            auto_map = json.loads((folder / name).read_bytes()).get("auto_map")
            if found := re.search(r'"([^"]+?)--', json.dumps(auto_map)):
                return found[1]
    return None


def _text_config(recipe: Recipe, whole: Any) -> Any:
    """Refuses, before any work is done, a model that is no stack of layers generating text."""
    from transformers.models.auto import modeling_auto as auto

    config = whole.get_text_config()
    kinds = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    if (
        not (whole.model_type in kinds or hasattr(whole, "auto_map"))
        or any(getattr(part, "is_encoder_decoder", False) for part in (whole, config))
        or any(name.endswith(NOT_GENERATING) for name in whole.architectures or ())
        or not all(isinstance(getattr(config, key, None), int) for key in ("num_hidden_layers", "hidden_size"))
    ):
        kind = (whole.architectures or [whole.model_type])[0]
        raise UserError(
            f"{recipe.file}: target.model ({recipe.target.model}) is a {kind}. "
            "A target must be a decoder-only model that generates text."
        )
    return config


def _locate(recipe: Recipe) -> tuple[str, str]:
    """The model's hub id or folder, and the store path of its pin."""
    name = recipe.target.model
    if "://" in name:  # which is not shown, since it may hold a password
        raise UserError(f"{recipe.file}: target.model {MODEL_IS_A_URL}")
    folder = Path(recipe.locate(name))
    if folder.is_dir():
        if recipe.target.revision:
            raise UserError(f"{recipe.file}: target.model is a folder, which has no revisions. Remove target.revision.")
        stats = {
            name: (folder / name).stat() for name in _names(folder, [*TOKENIZER_FILES, NAMED_TEMPLATES, *MODEL_FILES])
        }
        # A copy over a file can keep its size, inode and mtime, but not its ctime.
        listing = {name: (s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats.items()}
        return str(folder), f"targets/{fingerprint(listing)}.json"
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"{recipe.file}: target.model names the folder {folder}, which does not exist.")
    return name, f"targets/{fingerprint(name, recipe.target.revision)}.json"


def _download_small_files(recipe: Recipe) -> Path:
    from huggingface_hub import snapshot_download

    model, revision = recipe.target.model, recipe.target.revision
    try:
        patterns = [*TOKENIZER_FILES, "config.json", ADAPTER_CONFIG]
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
        patterns = [NAMED_TEMPLATES, "config.json", ADAPTER_CONFIG]  # the hub warns where nothing matches
        return Path(snapshot_download(model, revision=folder.name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise UserError(f"{recipe.file}: target.model '{model}' is no folder, and {hub_problem(error)}") from None


def _hash_files(folder: Path, patterns: list[str]) -> str:
    checksums = {}
    for name in _names(folder, patterns):
        try:
            with (folder / name).open("rb") as stream:
                checksums[name] = checksum_of(stream)
        except OSError as error:
            raise UserError(f"Cannot read {folder / name}, a file of the target: {error.strerror}.") from None
    return fingerprint(checksums)


def _names(folder: Path, patterns: list[str]) -> list[str]:
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return sorted({file.relative_to(folder).as_posix() for file in files})


def _load(auto_class: Any, model: str, commit: str | None, trusted: bool, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(model, revision=commit, trust_remote_code=trusted, **options)
    except Exception as error:  # damaged files and full GPUs raise anything
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{model} runs code of its own. If you trust it, set target.trust_remote_code: true."
            ) from None
        raise UserError(f"transformers cannot load {model}: {first_line(error)}") from None
