"""Choose the files of one config and split, in a folder that is laid out for the hub or written by `save_to_disk`.

The `datasets` library decides which files a config or a split has. It is imported only for a folder that has splits,
since that takes a second. Two things are not left to it:

- A README is parsed by our own YAML parser, which limits what aliases expand to.
- The index files of `save_to_disk` are read here. `load_from_disk` has no way to only list the files: it downloads a
  remote folder whole, decodes every shard, and opens any path that an index names.
"""

import json
import posixpath
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import yaml

from hs_assets.conversations.readers.records import is_readable
from hs_assets.recipe.safe_yaml import parse_yaml
from hs_assets.utils.errors import UserError, first_line, suggestion

ReadFile = Callable[[str], bytes]
Splits = dict[str, list[str]]

METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json", "dummy_data.zip")
FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\n---", re.S)
MAX_FRONT_MATTER = 2 << 20
# A shard that is named after its split. Those of `save_to_disk` are all named "data".
SHARD = re.compile(r"(?:data/)?(?!data-)(\w+)-\d{5}-of-\d{5}[^/]*")


@dataclass(frozen=True)
class Choice:
    files: list[str]  # in the order of reading
    strays: tuple[str, ...] = ()  # data files that lie among the shards of a folder's splits, and belong to none
    is_whole: bool = False  # whether the folder has no splits, and is read whole


def choose_files(names: list[str], read: ReadFile, config: str | None, split: str | None, on_hub: bool) -> Choice:
    """Return the files to read among `names`, which are sorted and relative to the folder.

    A folder that shows no sign of having splits is read whole, unless it is on the hub or the recipe names a config or
    a split.
    """
    try:
        files = _data_files(names, read)
        if configs := _declared_configs(names, read):
            return Choice(_from_card(configs, files, config, split))
        folder = _config_folder(files, config)
        files = [name for name in files if name.startswith(folder)]
        if folder + "dataset_dict.json" in names:
            saved = json.loads(read(folder + "dataset_dict.json"))["splits"]
            splits = {key: [name for name in files if name.startswith(f"{folder}{key}/")] for key in saved}
            return Choice(_pick_split(splits, split))
        if on_hub or config or split:
            return Choice(_from_names(files, folder, split))
        if _has_sharded_splits(files):
            strays = tuple(name for name in files if not SHARD.fullmatch(name))
            return Choice(_from_names(files, "", None), strays)
        return Choice(files, is_whole=not any(name.endswith("dataset_info.json") for name in names))
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"its README.md, dataset_dict.json or state.json does not say which files hold the rows "
            f"({first_line(error)}). Point `path` at the files themselves."
        ) from None


def _data_files(names: list[str], read: ReadFile) -> list[str]:
    """Return the files that hold rows. A saved dataset's caches, and the shards of earlier saves, are left out."""
    saved_shards = {}
    for folder, base in map(posixpath.split, names):
        if base == "state.json" and posixpath.join(folder, "dataset_info.json") in names:
            state = json.loads(read(posixpath.join(folder, base)))
            saved_shards[folder] = {file["filename"] for file in state["_data_files"]}
            if missing := {posixpath.join(folder, file) for file in saved_shards[folder]} - set(names):
                raise UserError(f"{min(missing)} of its saved dataset is missing. Save or copy it again.")
    return [
        posixpath.join(folder, base)
        for folder, base in map(posixpath.split, names)
        if is_readable(base) and base not in METADATA_FILES and base in saved_shards.get(folder, [base])
    ]


def _declared_configs(names: list[str], read: ReadFile) -> dict[str, Any]:
    """Return the configs that the YAML at the top of the README declares, by name."""
    if "README.md" not in names:
        return {}
    found = FRONT_MATTER.match(read("README.md").decode("utf-8-sig", "replace"))
    if not found or "configs:" not in found[1]:
        return {}
    if len(found[1]) > MAX_FRONT_MATTER:
        raise ValueError("the YAML at the top of README.md is over 2 MiB")
    configs = parse_yaml(found[1], unique_keys=False).get("configs") or []
    return {str(config["config_name"]): config for config in configs}


def _from_card(configs: dict[str, Any], files: list[str], config: str | None, split: str | None) -> list[str]:
    """Return the files of a split of one of the configs that the README declares."""
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs

    from hs_assets.conversations.readers.folder_listing import FolderListing

    declared = configs[_require("config", config or MetadataConfigs(configs).get_default_config_name(), configs)]
    folder = posixpath.normpath(declared.get("data_dir") or ".") + "/"
    if not declared.get("data_files"):
        folder = folder.removeprefix("./")
        return _from_names([name for name in files if name.startswith(folder)], folder, split)
    patterns: Any = sanitize_patterns(declared["data_files"])
    return FolderListing(files).matching(folder + pattern for pattern in _pick_split(patterns, split))


def _config_folder(files: list[str], config: str | None) -> str:
    """Return the subfolder that stands for a config where the README declares none, with its slash."""
    if not config or config == "default":
        return ""
    folders = dict.fromkeys(name.partition("/")[0] for name in files if "/" in name)
    return _require("config", config, folders) + "/"


def _has_sharded_splits(files: list[str]) -> bool:
    """Return whether the names of a folder's shards are splits. Its other files have no say in that.

    Shards such as `monday-00000-of-00002` and `tuesday-00000-of-00002` are not splits.
    """
    prefixes = {shard[1] for shard in map(SHARD.fullmatch, files) if shard}
    return len(prefixes) > 1 and ("train" in prefixes or any(map(_is_held_out, prefixes)))


def _from_names(files: list[str], folder: str, split: str | None) -> list[str]:
    """Return the files of a split, where only the names of the files under `folder` say which split each is in."""
    if not files:
        return []
    relative = [name.removeprefix(folder) for name in files]
    splits = _splits_by_shard(relative) or _splits_by_keyword(relative, split)
    if split is None and len(splits) == 1:
        ((only, members),) = splits.items()
        # One stray file in a folder named `test` makes that the only split, although the training data lies beside it.
        if len(members) < len(files) and _is_held_out(only):
            outside = min(set(relative) - set(members))
            raise UserError(
                f"its only split is '{only}', but it also holds files such as {outside}. Add `split: {only}` to read "
                "that split, or point `path` at the files that you mean."
            )
    return [folder + name for name in _pick_split(splits, split)]


def _splits_by_shard(files: list[str]) -> Splits:
    """Return the splits of shards such as `data/train-00000-of-00004.parquet`, which may also lie outside `data/`."""
    shown = {name: "data/" + posixpath.basename(name) for name in files if SHARD.fullmatch(name)}
    return _library_splits(shown, None) if shown else {}


def _splits_by_keyword(files: list[str], wanted: str | None) -> Splits:
    """Return the splits that a word in the name of a folder or file gives, in any letter case."""
    # Outside `data/`, the library takes no name for that of a shard.
    return _library_splits({name: "files/" + name.lower() for name in files}, wanted)


def _library_splits(shown: dict[str, str], wanted: str | None) -> Splits:
    """Return the files in each split. `shown` maps each file to the name that the library is shown for it."""
    from hs_assets.conversations.readers.folder_listing import FolderListing

    splits = {split: set(names) for split, names in FolderListing(shown.values()).default_splits(wanted).items()}
    return {split: [file for file, name in shown.items() if name in names] for split, names in splits.items()}


def _is_held_out(split: str) -> bool:
    """Return whether the library takes a name such as `test_sft` or `dev` for a test or validation split."""
    return "train" not in _splits_by_keyword([f"{split}.json"], None)


def _pick_split(splits: Splits, wanted: str | None) -> list[str]:
    """Return the wanted split. The default is the only one, or else `train`."""
    if wanted is None and len(splits) == 1:
        wanted = next(iter(splits))
    if wanted is None and "train" in splits:
        wanted = "train"
    return splits[_require("split", wanted, splits)]


def _require(key: str, wanted: str | None, offered: Collection[str]) -> str:
    """Return `wanted` if the dataset has a config or split of that name, and otherwise raise UserError."""
    if wanted is None:
        raise UserError(f"it has the {key}s {', '.join(offered):.400}. Add `{key}: {next(iter(offered), '...')}`.")
    if wanted not in offered:
        raise UserError(f"it has no {key} '{wanted}'. {suggestion(wanted, offered) if offered else 'Remove it.':.400}")
    return wanted
