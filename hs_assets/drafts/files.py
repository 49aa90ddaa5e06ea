"""Finds the files of a draft's folder that servers read. Importing this loads no torch."""

import json
from collections.abc import Callable

import fsspec

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
PICKLED_WEIGHTS = "pytorch_model.bin"
MASK_EMBEDDING = "mask_embedding.pt"  # a block draft's own embedding of its mask token
INDEX_SUFFIX = ".index.json"  # of the file that lists the shards of the weights


def draft_files(locate: Callable[[str], str | None]) -> list[str]:
    """Return the names of a draft's files, the config first. `locate` returns a file's URL, or None if it is absent."""
    optional = [MASK_EMBEDDING] if locate(MASK_EMBEDDING) else []
    for weights in (WEIGHTS, PICKLED_WEIGHTS):
        if locate(weights):
            return [CONFIG, weights, *optional]
        if index := locate(weights + INDEX_SUFFIX):
            return [CONFIG, weights + INDEX_SUFFIX, *_shard_names(index), *optional]
    raise FileNotFoundError(f"It has no {WEIGHTS}, no {PICKLED_WEIGHTS}, and no index of their shards.")


def files_in(folder: str) -> list[str]:
    """Return the names of the files of the draft in a folder or at a URL."""
    files, root = fsspec.url_to_fs(folder, skip_instance_cache=True)
    return draft_files(lambda name: f"{folder}/{name}" if files.exists(f"{root}/{name}") else None)


def _shard_names(index: str) -> list[str]:
    with fsspec.open(index, expand=False) as stream:
        names = sorted(set(dict(dict(json.load(stream)).get("weight_map") or {}).values()))
    for name in names:
        if not isinstance(name, str) or "/" in name or not name.endswith((".safetensors", ".bin")):
            raise ValueError(f"Its index lists {name!r:.80}, which is not a file of weights in the same folder.")
    return names
