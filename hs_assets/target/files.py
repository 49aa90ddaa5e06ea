"""A model's files, whether they are in a folder, in a bucket or on the hub, and the cache of their local copies."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import fsspec
from filelock import FileLock

from hs_assets.store import s3
from hs_assets.store.fingerprints import checksum_of, fingerprint
from hs_assets.utils.errors import UserError, first_line, hub_problem

TOKENIZER_FILES = [
    *("token*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template*", "generation_config.json", "*.py"),
    "additional_chat_templates/*.jinja",
]
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODEL_FILES = ["config.json", "*.safetensors", "*.safetensors.index.json", "*.py", ADAPTER_CONFIG]
SMALL_FILES = [*TOKENIZER_FILES, "config.json", ADAPTER_CONFIG, "*processor_config.json", "hf_quant_config.json"]
UNUSED_SECONDS = 24 * 3600  # after which a copy in the cache makes way for a new one


def is_url(model: str) -> bool:
    """Return whether a model's name is an fsspec URL, and neither a folder nor a hub id."""
    return "://" in model


def file_names(folder: Path, patterns: list[str]) -> list[str]:
    """Return the sorted names of the folder's files that match any of the patterns."""
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return sorted({file.relative_to(folder).as_posix() for file in files})


def hash_files(folder: Path, patterns: list[str]) -> str:
    """Return a fingerprint of the names and the contents of the matching files."""
    checksums = {}
    for name in file_names(folder, patterns):
        try:
            with (folder / name).open("rb") as stream:
                checksums[name] = checksum_of(stream)
        except OSError as error:
            raise UserError(f"Cannot read {folder / name}, a file of the target: {error.strerror}.") from None
    return fingerprint(checksums)


def listing_fingerprint(model: str) -> str:
    """Return a fingerprint that changes when a file in a folder or at a URL does, without reading the files."""
    if is_url(model):
        files = _remote_files(model, [*SMALL_FILES, *MODEL_FILES])
        return fingerprint({name: str(sorted(details.items())) for name, details in files.items()})
    listing = {}
    for name in file_names(Path(model), [*TOKENIZER_FILES, *MODEL_FILES]):
        stat = Path(model, name).stat()
        # A copy over a file can keep its size, inode and mtime, but not its ctime.
        listing[name] = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    return fingerprint(listing)


def local_folder(model: str, revision: str | None, listing: str, with_weights: bool) -> Path:
    """Return a local folder with a model's own files. Of the weights on the hub, it gets only an adapter's."""
    if listing:
        return downloaded(model, listing, with_weights) if is_url(model) else Path(model)
    try:
        return _from_hub(model, revision, [*SMALL_FILES, ADAPTER_WEIGHTS])
    except (OSError, ValueError) as error:
        raise UserError(f"'{model}' is no folder, and {hub_problem(error)}") from None


def downloaded(url: str, listing: str, with_weights: bool) -> Path:
    """Return a local copy of the model at a URL, as it was when it had this `listing_fingerprint`."""

    def download(folder: Path) -> None:
        files = _remote_files(url, [*SMALL_FILES, *MODEL_FILES] if with_weights else SMALL_FILES)
        with _reading(url) as (fs, root):
            for name in files:
                (folder / name).parent.mkdir(exist_ok=True)
                fs.get_file(f"{root}/{name}", str(folder / name))
        if listing_fingerprint(url) != listing:
            raise UserError(f"{url} changed while it was in use. Run again once its upload has ended.")

    return cached_folder(fingerprint(listing, with_weights), download)


def _from_hub(model: str, revision: str | None, patterns: list[str]) -> Path:
    """Download the matching files of a hub model, and return their folder, which is named after the commit."""
    from huggingface_hub import snapshot_download

    top_level = [pattern for pattern in patterns if "/" not in pattern]
    folder = Path(snapshot_download(model, revision=revision, allow_patterns=top_level, ignore_patterns="*/*"))
    nested = [pattern for pattern in patterns if "/" in pattern]
    always_there = ["config.json", ADAPTER_CONFIG]  # the hub warns where nothing matches
    return Path(snapshot_download(model, revision=folder.name, allow_patterns=[*nested, *always_there]))


def cached_folder(key: str, fill: Callable[[Path], None]) -> Path:
    """Return the cache's folder for a key. If there is none, one process calls `fill` to write it while others wait."""
    from huggingface_hub import constants

    cache = Path(constants.HF_ASSETS_CACHE, "hs-assets")
    folder = cache / key
    unfinished = cache / f"{key}.unfinished"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{key}.lock"):
            if not folder.exists():
                _delete_unused(cache)
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir()
                fill(unfinished)
                unfinished.rename(folder)
            os.utime(folder)
    except OSError as error:
        raise UserError(
            f"Cannot keep a copy of the target in {cache}: {first_line(error)}. Point HF_ASSETS_CACHE elsewhere."
        ) from None
    return folder


def _delete_unused(cache: Path) -> None:
    for folder in cache.iterdir():
        if folder.is_dir() and time.time() - folder.stat().st_mtime > UNUSED_SECONDS:
            # It is renamed first, so that a folder under its key is always whole.
            shutil.rmtree(folder.rename(folder.with_suffix(".unused")), ignore_errors=True)


def _remote_files(url: str, patterns: list[str]) -> dict[str, dict[str, Any]]:
    """Return the file system's details of each matching file at a URL, by its name."""
    with _reading(url) as (fs, root):
        found = fs.find(root, maxdepth=2, detail=True)
    if not found:
        raise UserError(f"There is no model at {url}. Name the folder that holds its config.json and its weights.")
    files = {path.removeprefix(f"{root}/"): details for path, details in found.items()}
    return {name: details for name, details in files.items() if any(_matches(name, one) for one in patterns)}


def _matches(name: str, pattern: str) -> bool:
    """Return whether a name matches as in `Path.glob`, where `*` stands for no slash."""
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


@contextmanager
def _reading(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the URL's file system and its path there, and report any failure as a UserError."""
    try:
        fs, root = fsspec.url_to_fs(url, **s3.options(url))
        yield fs, root.rstrip("/")
    except Exception as error:  # every file system has errors of its own
        raise UserError(f"Cannot read the model at {url}: {first_line(error)}. Check your credentials.") from None
