"""Pins a target: resolves a model's name to fixed files, and records their fingerprints in the store."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hs_assets.recipe import Recipe
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Record, Store
from hs_assets.target import files
from hs_assets.target.adapter_config import Adapter, hash_adapter, read_adapter
from hs_assets.target.files import ADAPTER_CONFIG, MODEL_FILES, TOKENIZER_FILES, file_names, hash_files, is_url
from hs_assets.target.loading import from_pretrained, load_on_cpu
from hs_assets.target.merge import copy_small_files, save_merged
from hs_assets.target.names import BASE_HINT, NamedModel, locate_base, locate_target
from hs_assets.target.remote_code import other_code_repository
from hs_assets.utils.errors import UserError, first_line

NOT_GENERATING = ("ForMaskedLM", "Classification", "ForQuestionAnswering")
DRAFT_KEYS = ("draft_vocab_size", "dflash_config")  # which a draft's config has, and a target's does not
SHAPE_KEYS = ("vocab_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")


class Pin(Record):
    """What a model's name stood for when it was first used."""

    commit: str | None  # on the hub, or None for a folder or a URL
    tokenizer: str  # a fingerprint
    weights: str  # a fingerprint
    num_layers: int
    hidden_size: int
    positions: int | None = None  # the longest sequence that its config allows
    vocabulary: str | None = None  # a fingerprint of what each token id means. The first release did not record it
    shape: str | None = None  # a fingerprint of its other sizes, which the first release did not record either
    adapter: Adapter | None = None  # if it is one. The fields above then describe it together with its base
    base: str | None = None  # a fingerprint of the files of an adapter's base


@dataclass(frozen=True)
class Target:
    """A pinned model, and access to its files."""

    model: str  # a hub id, an absolute folder or a URL
    trust_remote_code: bool
    pin: Pin
    base: "Target | None" = None  # of an adapter
    listing: str = field(default="", compare=False)  # the fingerprint of the listing of its folder or URL

    def context_length(self, wanted: int) -> int:
        """Return `wanted`, or the number of positions that the target has if that is smaller."""
        return min(wanted, self.pin.positions or wanted)

    def loadable(self, with_weights: bool = True) -> tuple[str, str | None]:
        """Return the folder or hub id, and the revision, from which transformers and vLLM load the whole model.

        A model at a URL is downloaded for that, and an adapter is merged into its base, once on each machine.
        """
        if self.base:
            key = fingerprint(self.pin.weights, self.pin.tokenizer, with_weights)
            return str(files.cached_folder(key, partial(self._merge, self.base, with_weights))), None
        if is_url(self.model):
            return str(files.downloaded(self.model, self.listing, with_weights)), None
        return self.model, self.pin.commit

    def load(self, auto_class: Any, **options: Any) -> Any:
        """Return what the class's `from_pretrained` makes of the pinned files. Raises UserError if that fails."""
        with_weights = auto_class.__name__ not in ("AutoConfig", "AutoTokenizer")
        model, commit = self.loadable(with_weights)
        return from_pretrained(auto_class, model, commit, self.trust_remote_code, self.file, self.model, **options)

    def file(self, name: str) -> Path | None:
        """Return the path of a pinned file, downloaded if need be, or None if the target has no such file."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        model, commit = self.loadable(with_weights=".safetensors" in name)
        if commit is None:
            path = Path(model, name)
            return path if path.exists() else None
        cached = try_to_load_from_cache(model, name, revision=commit)
        if cached:  # a path, or the cache's record that there is no such file
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(model, name, revision=commit))
        except RemoteEntryNotFoundError:
            return None
        except OSError as error:
            raise UserError(f"Cannot download {name} of {self.model}: {first_line(error)}") from None

    def _merge(self, base: "Target", with_weights: bool, out: Path) -> None:
        """Write the files of the whole model that this adapter makes of its base."""
        adapter = files.local_folder(self.model, self.pin.commit, self.listing, with_weights=True)
        has_tokenizer = self.pin.adapter and self.pin.adapter.has_tokenizer
        base_folder = files.local_folder(base.model, base.pin.commit, base.listing, with_weights=False)
        copy_small_files(base_folder, adapter if has_tokenizer else None, out)
        if with_weights:
            save_merged(load_on_cpu(base.load, base.model), adapter, self.model, out)
        # The folder is named after the pin, so files that have changed since must not get into it.
        for target in (self, base):
            if not target.pin.commit and files.listing_fingerprint(target.model) != target.listing:
                raise UserError(f"{target.model} changed while it was in use. Run again.")


def pinned_target(recipe: Recipe, store: Store) -> Target | None:
    """Return the target if a run has pinned it. It reads no weights, and asks the network only to list a bucket."""
    return _pinned(locate_target(recipe), store)


def pin_target(recipe: Recipe, store: Store) -> Target:
    """Return the target, and pin it if no run has.

    A hub model stays at the commit that the first run saw. A folder or a URL is hashed again when it changes.
    """
    target = _pin(locate_target(recipe), store)
    if target.listing or (target.base and target.base.listing):
        store.guards["target"] = partial(_require_unchanged, recipe, store, target)
    return target


def _target(named: NamedModel, pin: Pin, base: Target | None = None) -> Target:
    return Target(named.model, named.recipe.target.trust_remote_code, pin, base, named.listing)


def _require_unchanged(recipe: Recipe, store: Store, target: Target) -> None:
    """Raise UserError if the target's files have changed. It runs before each commit, after the files were read."""
    if _pin(locate_target(recipe), store) != target:
        raise UserError(f"{target.model} changed while it was in use, so nothing more was committed. Run again.")


def _pinned(named: NamedModel, store: Store) -> Target | None:
    """Return the model if it is pinned. An adapter's pin holds only while its base is unchanged."""
    pin = store.read(named.pin_path, Pin)
    if not pin or not pin.adapter:
        return _target(named, pin) if pin else None
    named_base = locate_base(named, pin.adapter)
    base_pin = store.read(named_base.pin_path, Pin)
    is_current = base_pin and pin.base == fingerprint(base_pin.weights, base_pin.tokenizer)
    return _target(named, pin, _target(named_base, base_pin)) if base_pin and is_current else None


def _pin(named: NamedModel, store: Store, is_base: bool = False) -> Target:
    """Return the pinned model. If it has no pin, check that it is usable, and publish one."""
    target = _pinned(named, store)
    if target and not (is_base and target.base):
        return target
    stale = store.read(named.pin_path, Pin)  # that of an adapter whose base has changed
    try:
        revision = stale.commit if stale else named.revision
        folder = files.local_folder(named.model, revision, named.listing, with_weights=True)
    except UserError as error:
        hint = f" {BASE_HINT}" if is_base and not named.recipe.target.base else ""
        raise UserError(f"{named.recipe.file}: {named.key} {error}{hint}") from None
    commit = None if named.listing else folder.name
    if (folder / ADAPTER_CONFIG).exists():
        if is_base:
            raise named.error("is an adapter too. Set target.base to a whole model.")
        return _pin_adapter(named, store, folder, commit)
    if named.recipe.target.base and not is_base:
        raise named.error("is a whole model, and only an adapter has a base. Remove target.base.")
    return _target(named, store.publish(named.pin_path, _describe_model(named, folder, commit)))


def _describe_model(named: NamedModel, folder: Path, commit: str | None) -> Pin:
    """Return the pin of a whole model. A hub model's weights are not in its folder yet."""
    from transformers import AutoConfig

    trusted = named.recipe.target.trust_remote_code
    if problem := _why_no_model(folder, has_weights=not commit):
        raise named.error(problem)
    if commit and trusted and named.revision:
        _require_pinnable_code(named, folder)
    source = named.model if commit else str(folder)
    config = _text_config(named, from_pretrained(AutoConfig, source, commit, trusted, folder.joinpath, named.model))
    return Pin(
        commit=commit,
        tokenizer=hash_files(folder, TOKENIZER_FILES),
        weights=fingerprint(commit) if commit else hash_files(folder, MODEL_FILES),
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        positions=getattr(config, "max_position_embeddings", None),
        vocabulary=_hash_vocabulary(folder),
        shape=fingerprint([getattr(config, key, None) for key in SHAPE_KEYS]),
    )


def _pin_adapter(named: NamedModel, store: Store, folder: Path, commit: str | None) -> Target:
    """Pin the adapter in a folder, and its base."""
    try:
        adapter = read_adapter(folder)
    except ValueError as error:
        raise named.error(str(error)) from None
    base = _pin(locate_base(named, adapter), store, is_base=True)
    changes = {
        "commit": commit,
        "weights": fingerprint(base.pin.weights, hash_adapter(folder)),
        "adapter": adapter,
        "base": fingerprint(base.pin.weights, base.pin.tokenizer),
    }
    if adapter.has_tokenizer:
        changes["tokenizer"] = fingerprint(base.pin.tokenizer, hash_files(folder, TOKENIZER_FILES))
        changes["vocabulary"] = _hash_vocabulary(folder)
    pin = base.pin.model_copy(update=changes)
    store.replace(named.pin_path, pin)
    return _target(named, pin, base)


def _why_no_model(folder: Path, has_weights: bool) -> str | None:
    """Return what keeps the folder from being a model, and the fix."""
    has_config = (folder / "config.json").exists()
    weights = [name for name in file_names(folder, ["*.safetensors"]) if not name.startswith("adapter_")]
    if has_config and (weights or not has_weights):
        return None
    if file_names(folder, ["*.gguf"]):
        return "holds GGUF weights, which are not read. Name the model that they were converted from."
    if not weights and file_names(folder, ["pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt"]):
        return "has pickled weights, which are never loaded. Convert them to .safetensors with `save_pretrained`."
    missing = "weights in .safetensors files" if has_config else "config.json"
    return f"has no {missing}. Name a whole model or a PEFT adapter, as `save_pretrained` writes it."


def _require_pinnable_code(named: NamedModel, folder: Path) -> None:
    if other := other_code_repository(folder.joinpath):
        raise named.error(
            f"takes its code from {other:.100}, which target.revision cannot pin. Download the model and that code "
            "into one folder, remove that name from `auto_map` in its config.json and tokenizer_config.json, and "
            f"name the folder in {named.key}."
        )


def _text_config(named: NamedModel, whole: Any) -> Any:
    """Return the text model's config. Raises UserError unless it is a decoder-only model that generates text."""
    from transformers.models.auto import modeling_auto as auto

    if any(hasattr(whole, key) for key in DRAFT_KEYS):
        raise named.error("is a draft. Name the model that it drafts for, and give the draft as draft.start.")
    config = whole.get_text_config()
    kinds = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    if (
        not (whole.model_type in kinds or hasattr(whole, "auto_map"))
        or any(getattr(part, "is_encoder_decoder", False) for part in (whole, config))
        or any(name.endswith(NOT_GENERATING) for name in whole.architectures or ())
        or not all(isinstance(getattr(config, key, None), int) for key in ("num_hidden_layers", "hidden_size"))
    ):
        kind = (whole.architectures or [whole.model_type])[0]
        raise named.error(f"is a {kind}. A target must be a decoder-only model that generates text.")
    return config


def _hash_vocabulary(folder: Path) -> str | None:
    """Return a fingerprint of the tokens and their ids, which a fine-tune keeps though it rewrites the files."""
    from tokenizers import Tokenizer

    try:
        vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    except Exception:  # its only error type. A missing or damaged tokenizer is reported by the stage that needs it
        return None
    return fingerprint(sorted(vocabulary.items()))
