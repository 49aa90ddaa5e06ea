"""Pins a target: resolves a model's name to fixed files, and records their fingerprints in the store."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hs_assets.recipe import Recipe
from hs_assets.recipe.data import MODEL_IS_A_URL
from hs_assets.store import paths
from hs_assets.store.fingerprints import checksum_of, fingerprint
from hs_assets.store.store import Record, Store
from hs_assets.target.remote_code import FindFile, needs_remote_code, other_code_repository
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

    commit: str | None  # on the hub, or None for a folder
    tokenizer: str  # a fingerprint
    weights: str  # a fingerprint
    num_layers: int
    hidden_size: int
    positions: int | None = None  # the longest sequence that its config allows
    vocabulary: str | None = None  # a fingerprint of what each token id means. The first release did not record it


@dataclass(frozen=True)
class Target:
    """A pinned model, and access to its files."""

    model: str  # a hub id, or an absolute folder
    trust_remote_code: bool
    pin: Pin

    def context_length(self, wanted: int) -> int:
        """Return `wanted`, or the number of positions that the target has if that is smaller."""
        return min(wanted, self.pin.positions or wanted)

    def load(self, auto_class: Any, **options: Any) -> Any:
        """Return what the class's `from_pretrained` makes of the pinned files. Raises UserError if that fails."""
        return _load(auto_class, self.model, self.pin.commit, self.trust_remote_code, self.file, **options)

    def file(self, name: str) -> Path | None:
        """Return the path of a pinned file, downloaded if need be, or None if the target has no such file."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        if self.pin.commit is None:
            path = Path(self.model, name)
            return path if path.exists() else None
        cached = try_to_load_from_cache(self.model, name, revision=self.pin.commit)
        if cached:  # a path, or the cache's record that there is no such file
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.model, name, revision=self.pin.commit))
        except RemoteEntryNotFoundError:
            return None
        except OSError as error:
            raise UserError(f"Cannot download {name} of {self.model}: {first_line(error)}") from None


def pinned_target(recipe: Recipe, store: Store) -> Target | None:
    """Return the target if a run has pinned it. It reads no weights and uses no network."""
    model, path = _locate(recipe)
    pin = store.read(path, Pin)
    return Target(model, recipe.target.trust_remote_code, pin) if pin else None


def pin_target(recipe: Recipe, store: Store) -> Target:
    """Return the target, and pin it if no run has.

    A hub model stays at the commit that the first run saw. A folder is hashed again when it changes.
    """
    target = pinned_target(recipe, store) or _pin(recipe, store)
    if not target.pin.commit:
        store.guards["target"] = partial(_require_unchanged, recipe, store, target)
    return target


def _require_unchanged(recipe: Recipe, store: Store, target: Target) -> None:
    """Raise UserError if the target's folder has changed. It runs before each commit, after the files were read."""
    if (pinned_target(recipe, store) or _pin(recipe, store)) != target:
        raise UserError(f"{target.model} changed while it was in use, so nothing more was committed. Run again.")


def _pin(recipe: Recipe, store: Store) -> Target:
    """Check that the recipe names a usable model, and publish its pin."""
    from transformers import AutoConfig

    model, path = _locate(recipe)
    trusted = recipe.target.trust_remote_code
    is_local = os.path.isabs(model)
    folder = Path(model) if is_local else _download_small_files(recipe)
    commit = None if is_local else folder.name
    if problem := _why_no_model(folder, has_weights=is_local):
        raise UserError(f"{recipe.file}: target.model ({model}) {problem}")
    if commit and trusted and recipe.target.revision:
        _require_pinnable_code(recipe, folder)
    config = _text_config(recipe, _load(AutoConfig, model, commit, trusted, folder.joinpath))
    pin = Pin(
        commit=commit,
        tokenizer=_hash_files(folder, [*TOKENIZER_FILES, NAMED_TEMPLATES]),
        weights=fingerprint(commit) if commit else _hash_files(folder, MODEL_FILES),
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        positions=getattr(config, "max_position_embeddings", None),
        vocabulary=_hash_vocabulary(folder),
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


def _require_pinnable_code(recipe: Recipe, folder: Path) -> None:
    if other := other_code_repository(folder.joinpath):
        raise UserError(
            f"{recipe.file}: target.model ({recipe.target.model}) takes its code from {other:.100}, which "
            "target.revision cannot pin. Download the model and that code into one folder, remove that name from "
            "`auto_map` in its config.json and tokenizer_config.json, and name the folder in target.model."
        )


def _text_config(recipe: Recipe, whole: Any) -> Any:
    """Return the text model's config. Raises UserError unless it is a decoder-only model that generates text."""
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
    """Return the model's hub id or folder, and the path of its pin in the store."""
    name = recipe.target.model
    if "://" in name:  # the URL is not shown, since it may hold a password
        raise UserError(f"{recipe.file}: target.model {MODEL_IS_A_URL}")
    folder = Path(recipe.locate(name))
    if folder.is_dir():
        if recipe.target.revision:
            raise UserError(f"{recipe.file}: target.model is a folder, which has no revisions. Remove target.revision.")
        return str(folder), paths.target_pin(_listing_fingerprint(folder))
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"{recipe.file}: target.model names the folder {folder}, which does not exist.")
    return name, paths.target_pin(fingerprint(name, recipe.target.revision))


def _listing_fingerprint(folder: Path) -> str:
    """Return a fingerprint that changes when a file of the model does, without reading the files."""
    listing = {}
    for name in _names(folder, [*TOKENIZER_FILES, NAMED_TEMPLATES, *MODEL_FILES]):
        stat = (folder / name).stat()
        # A copy over a file can keep its size, inode and mtime, but not its ctime.
        listing[name] = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    return fingerprint(listing)


def _download_small_files(recipe: Recipe) -> Path:
    """Download a hub model's config and tokenizer, and return their folder, which is named after the commit."""
    from huggingface_hub import snapshot_download

    model = recipe.target.model
    revision = recipe.target.revision
    try:
        patterns = [*TOKENIZER_FILES, "config.json", ADAPTER_CONFIG]
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
        patterns = [NAMED_TEMPLATES, "config.json", ADAPTER_CONFIG]  # the hub warns where nothing matches
        return Path(snapshot_download(model, revision=folder.name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise UserError(f"{recipe.file}: target.model '{model}' is no folder, and {hub_problem(error)}") from None


def _hash_vocabulary(folder: Path) -> str | None:
    """Return a fingerprint of the tokens and their ids, which a fine-tune keeps though it rewrites the files."""
    from tokenizers import Tokenizer

    try:
        vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    except Exception:  # its only error type. A missing or damaged tokenizer is reported by the stage that needs it
        return None
    return fingerprint(sorted(vocabulary.items()))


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


def _load(auto_class: Any, model: str, commit: str | None, trusted: bool, file: FindFile, **options: Any) -> Any:
    if not trusted and needs_remote_code(auto_class, file):
        raise UserError(f"{model} runs code of its own. If you trust it, set target.trust_remote_code: true.")
    try:
        return auto_class.from_pretrained(model, revision=commit, trust_remote_code=trusted, **options)
    except Exception as error:  # damaged files and full GPUs may raise any type
        raise UserError(f"transformers cannot load {model}: {first_line(error)}") from None
