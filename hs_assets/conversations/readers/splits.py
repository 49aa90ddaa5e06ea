"""Pick the files of one config and split from a folder laid out for the hub, or by `save_to_disk`."""

import json
import posixpath
import re
from collections.abc import Callable
from typing import Any

import yaml
from fsspec.utils import glob_translate

from hs_assets.conversations.readers.records import is_readable
from hs_assets.recipe.safe_yaml import parse_yaml
from hs_assets.utils.errors import UserError, first_line, suggestion

Read = Callable[[str], bytes]
Splits = dict[str, list[str]]

BOOKKEEPING = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json", "dummy_data.zip")
FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\n---", re.S)
MAX_FRONT_MATTER = 2 << 20
SHARD = re.compile(r"(?:data/)?(?!data-)(\w+)-\d{5}-of-\d{5}[^/]*")
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


def choose_files(names: list[str], read: Read, config: str | None, split: str | None, on_hub: bool) -> list[str]:
    """`names` are relative to the folder. One that does not say it has splits is read whole, unless one is named."""
    try:
        files, configs = _data_files(names, read), _configs(read("README.md")) if "README.md" in names else {}
        if configs:
            splits = _declared(configs[_pick("config", config, configs)], files)
        else:
            folders = {name.partition("/")[0]: name for name in files if "/" in name}
            folder = _pick("config", config, folders) + "/" if config and config != "default" else ""
            files = [name for name in files if name.startswith(folder)]
            if folder + "dataset_dict.json" in names:
                saved = json.loads(read(folder + "dataset_dict.json"))["splits"]
                splits = {key: [name for name in files if name.startswith(f"{folder}{key}/")] for key in saved}
            else:
                splits = _by_name(files, folder, split)
                sharded = "train" in splits and all(SHARD.fullmatch(name.removeprefix(folder)) for name in files)
                if not (on_hub or config or split or sharded):
                    return files
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"its README.md, dataset_dict.json or state.json does not say which files hold the rows "
            f"({first_line(error)}). Point `path` at the files themselves."
        ) from None
    return splits[_pick("split", split, splits)]


def _pick(key: str, wanted: str | None, offered: dict[str, Any]) -> str:
    if wanted is None:
        marked = [name for name, value in offered.items() if isinstance(value, dict) and value.get("default")]
        usual = "train" if key == "split" else "default"
        wanted = next(iter(marked or offered)) if marked or len(offered) == 1 else usual
        if wanted not in offered:
            raise UserError(f"it has the {key}s {', '.join(offered):.400}. Add `{key}: {next(iter(offered))}`.")
    if wanted not in offered:
        raise UserError(f"it has no {key} '{wanted}'. {suggestion(wanted, offered) if offered else 'Remove it.':.400}")
    return wanted


def _data_files(names: list[str], read: Read) -> list[str]:
    """Beside a saved dataset lie its caches and the shards of earlier saves."""
    saved = {}
    for folder, base in map(posixpath.split, names):
        if base == "state.json" and posixpath.join(folder, "dataset_info.json") in names:
            saved[folder] = {file["filename"] for file in json.loads(read(posixpath.join(folder, base)))["_data_files"]}
            if missing := {posixpath.join(folder, file) for file in saved[folder]} - set(names):
                raise UserError(f"{min(missing)} of its saved dataset is missing. Save or copy it again.")
    return [
        posixpath.join(folder, base)
        for folder, base in map(posixpath.split, names)
        if is_readable(base) and base not in BOOKKEEPING and base in saved.get(folder, [base])
    ]


def _configs(card: bytes) -> dict[str, Any]:
    found = FRONT_MATTER.match(card.decode("utf-8-sig", "replace"))
    if not found or "configs:" not in found[1]:
        return {}
    if len(found[1]) > MAX_FRONT_MATTER:
        raise ValueError("the YAML at the top of README.md is over 2 MiB")
    configs = parse_yaml(found[1], unique_keys=False).get("configs") or []
    return {str(config["config_name"]): config for config in configs}


def _declared(config: dict[str, Any], files: list[str]) -> Splits:
    folder = posixpath.normpath(config.get("data_dir") or ".") + "/"
    if not (entries := config.get("data_files")):
        folder = folder.removeprefix("./")
        return _by_name([name for name in files if name.startswith(folder)], folder, None)
    splits: Splits = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        for path in paths if isinstance(paths, list) else [paths]:
            pattern = re.compile(glob_translate(posixpath.normpath(folder + path)))
            splits.setdefault(str(split), []).extend(filter(pattern.match, files))
    return splits


def _by_name(files: list[str], folder: str, wanted: str | None) -> Splits:
    """The hub's rules: shards named after their split, else a word in a folder's name, else one in the file's."""
    splits: Splits = {}
    for name in files:
        if shard := SHARD.fullmatch(name.removeprefix(folder)):
            splits.setdefault(shard[1], []).append(name)
    words = SPLIT_WORDS | ({wanted: re.escape(wanted)} if wanted and wanted not in SPLIT_WORDS else {})
    for part in (posixpath.dirname, posixpath.basename) if not splits else ():
        for split, word in words.items():
            pattern = re.compile(rf"(^|[-._ 0-9/])({word})($|[-._ 0-9/])", re.I)
            if found := [name for name in files if pattern.search(part(name.removeprefix(folder)))]:
                splits[split] = found
        if splits:
            break
    return splits or {"train": files}
