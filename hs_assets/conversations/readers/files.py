"""List the files that a dataset's path stands for."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from hs_assets.conversations.conversation import MAX_ROW_SIZE
from hs_assets.conversations.readers import hub
from hs_assets.conversations.readers.records import (
    DECOMPRESSORS,
    FORMATS,
    LOGS,
    is_document,
    is_hidden,
    is_log,
    is_readable,
)
from hs_assets.conversations.readers.splits import choose_files
from hs_assets.recipe.data import DatasetSettings
from hs_assets.store.fingerprints import fingerprint
from hs_assets.utils.errors import UserError, first_line

Info = dict[str, Any]

KNOWN_FORMATS = f"{', '.join((*FORMATS, *LOGS))}, plain or as {', '.join(DECOMPRESSORS)}"
CHANGE_MARKERS = ("size", "mtime", "ino", "ETag", "etag", "LastModified", "last_modified", "generation", "created")


class MissingDataset(UserError):
    """A dataset's path does not exist."""


@dataclass(frozen=True)
class DatasetFiles:
    fs: Any
    root: str  # ends with a slash
    infos: dict[str, Info]  # by path under the root, in the order of reading
    is_dump: bool = False  # a ModelOpt dump, which has a `.pt` file for each row
    unread: tuple[str, ...] = ()  # files that may hold rows, but are in an unknown format or in no split
    on_hub: bool = False

    def signature(self) -> str:
        """Return a hash that changes when a file is added, removed or written to."""
        markers = [[name, *(str(info.get(key)) for key in CHANGE_MARKERS)] for name, info in self.infos.items()]
        return fingerprint([*markers, *self.unread])


def list_files(location: str, settings: DatasetSettings) -> DatasetFiles:
    """Return the files to read, or raise UserError with a message that can follow "Dataset 'name': "."""
    on_hub = location.startswith(hub.PREFIX)
    if settings.revision and not on_hub:
        raise UserError(f"`revision` is for a path that starts with {hub.PREFIX}. Remove it.")
    url = hub.at_commit(location, settings.revision) if on_hub else location
    try:
        fs, path = fsspec.url_to_fs(url, skip_instance_cache=True)
        if fs.isfile(path):
            files = _one_file(fs, path, settings)
        else:
            files = _many_files(fs, path.rstrip("/"), settings, on_hub)
        exists = bool(files.infos) or _exists(fs, path)
    except UserError as error:
        raise UserError(f"{location}: {error}") from None
    except Exception as error:  # every file system has errors of its own
        if refusal := hub.refusal(error):
            raise UserError(f"{location} {refusal}") from None
        raise UserError(f"cannot list {location}: {first_line(error)}") from None
    if not files.infos:
        problem = f"holds no file of {KNOWN_FORMATS}" if exists else "does not exist"
        error_type = UserError if exists else MissingDataset
        raise error_type(
            f"{location} {problem}. Fix its `path`, which is relative to the recipe or starts with "
            f"{hub.PREFIX}, or mount its volume."
        )
    return replace(files, on_hub=on_hub)


def _exists(fs: Any, path: str) -> bool:
    """Return whether a path exists. Unlike fsspec's `exists`, this lets out errors such as a refused permission."""
    try:
        return bool(fs.info(path))
    except (FileNotFoundError, NotADirectoryError) as error:
        if hub.refusal(error):
            raise
        return False


def _one_file(fs: Any, path: str, settings: DatasetSettings) -> DatasetFiles:
    if not (is_readable(path) or is_log(path)):
        raise UserError(f"its format is not known. Save it as one of: {KNOWN_FORMATS}.")
    if settings.config or settings.split:
        raise UserError("`config` and `split` choose among the files of a folder, and this is one file. Remove them.")
    folder, _, name = path.rpartition("/")
    return DatasetFiles(fs, folder + "/", {name: fs.info(path)})


def _many_files(fs: Any, path: str, settings: DatasetSettings, on_hub: bool) -> DatasetFiles:
    """Return the files to read in a folder, or among those that a glob matches."""
    is_pattern = glob.has_magic(path) and not fs.isdir(path)
    if is_pattern:
        root = posixpath.dirname(re.split(r"[*?\[]", path)[0]) + "/"
        found = fs.glob(path, detail=True)
    else:
        root = path + "/"
        found = {path: {"type": "directory"}} if fs.isdir(path) else {}
    infos = dict(sorted(_walk(fs, root, found, set()), key=lambda entry: entry[0]))
    if not infos:
        return DatasetFiles(fs, root, {})

    dumps = {name: info for name, info in infos.items() if name.endswith(".pt")}
    if 2 * len(dumps) > len(infos):
        unread = [name for name in infos if not (name in dumps or name.endswith(".json") or is_document(name))]
        return DatasetFiles(fs, root, dumps, is_dump=True, unread=tuple(unread))

    def read(name: str) -> bytes:
        with fs.open(root + name, "rb") as stream:
            return stream.read(MAX_ROW_SIZE)

    choice = choose_files(list(infos), read, settings.config, settings.split, on_hub and not is_pattern)
    chosen = set(choice.files)
    others = [name for name in infos if name not in chosen and not (is_readable(name) or is_document(name))]
    logs = set(filter(is_log, others)) if choice.is_whole else set()
    names = sorted(chosen | logs) if logs else choice.files
    unread = [name for name in others if name not in logs]
    return DatasetFiles(fs, root, {name: infos[name] for name in names}, unread=(*unread, *choice.strays))


def _walk(fs: Any, root: str, found: dict[str, Info], seen: set[str]) -> Iterator[tuple[str, Info]]:
    """Yield the files in and below `found` that are not hidden, by their names under `root`.

    Links are followed. `seen` holds the real paths of the folders so far, so that none is read twice.
    """
    for path, info in found.items():
        name = path.removeprefix(root)
        if is_hidden(name + "/" if info["type"] == "directory" else name) and path + "/" != root:
            continue
        if info.get("islink") and (is_readable(name) or fs.exists(path)):
            info = fs.info(path)  # of the link's target. A data file behind a broken link is an error.
        if info["type"] == "file":
            yield name, info
        elif info["type"] == "directory" and os.path.realpath(path) not in seen:
            seen.add(os.path.realpath(path))
            yield from _walk(fs, root, _list_folder(fs, path), seen)


def _list_folder(fs: Any, folder: str) -> dict[str, Info]:
    if isinstance(fs, LocalFileSystem):  # its `find` takes a folder that cannot be read for an empty one
        return dict(sorted((info["name"], info) for info in fs.ls(folder, detail=True)))
    return fs.find(folder, detail=True)
