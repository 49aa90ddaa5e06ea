"""Turn `draft.start` into files in the store. Importing this loads no torch."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import fsspec

from hs_assets.conversations.readers.files import CHANGE_MARKERS
from hs_assets.recipe import Recipe
from hs_assets.recipe.draft import DraftSettings
from hs_assets.registry.versions import Version
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.fingerprints import checksum_of, fingerprint
from hs_assets.store.store import Record, Store
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError, first_line, has_secret

FILES = ("config.json", "model.safetensors")
VERSION = re.compile(r"v[0-9]{1,9}")
HUB_ID = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")


class Start(Record):
    """What a name stood for when it was first used."""

    path: str
    commit: str | None = None  # on a hub
    fits: list[str] = []  # noqa: RUF012  the fingerprints of the targets and settings that it was checked against


def find_version(name: str, versions: list[Version]) -> Version:
    """`v3` and `3` are `v0003`."""
    for version in versions:
        if version.name.lstrip("v0") == name.strip().lower().lstrip("v0"):
            return version
    known = f"Its versions are {versions[0].name} to {versions[-1].name}" if versions else "It has none yet"
    raise UserError(f"The recipe has no version '{name:.40}'. {known}.")


def pin_warm_start(
    recipe: Recipe, store: Store, versions: list[Version], target: Target, settings: DraftSettings, layers: list[int]
) -> str | None:
    """Return the draft's store path. A hub's stays at the commit first seen; a folder is read again when it changes.

    A query copies nothing, and gets None for a draft that no run has pinned.
    """
    name, fit = settings.start or "", fingerprint(target.pin.weights, layers, settings.type, settings.steps)
    try:
        if has_secret(name):
            raise UserError("Write it without a password or a signature, and give credentials in the environment.")
        location, hub = recipe.locate(name).rstrip("/"), HUB_ID.fullmatch(name)
        if VERSION.fullmatch(name) and not os.path.isdir(location):
            own = find_version(name, versions).inputs.draft(store)
            if not own.committed():
                raise UserError(f"The store holds no draft of {name}. Name another version.")
            path = f"starts/{fingerprint(own.path)}.json"
            start = store.read(path, Start) or Start(path=own.path)
        else:
            hub = None if os.path.isdir(location) else hub
            path = f"starts/{fingerprint(name if hub else _listing(location))}.json"
            known = store.read(path, Start)
            if known and Artifact(store, known.path).committed():
                start = known
            elif store.read_only:
                return None
            elif hub:
                start = _from_hub(store, hub[1], known.commit if known else hub[2])
            else:
                start = Start(path=_copy(store, location))
        if fit not in start.fits and not store.read_only:
            _require_fit(Artifact(store, start.path), name, target, settings, layers)
            store.replace(path, start.model_copy(update={"fits": [*start.fits, fit]}))
        return start.path
    except UserError as error:
        raise UserError(f"{recipe.file}: draft.start: {str(error).removeprefix('draft.start: ')}") from None


@contextmanager
def local_copy(draft: Artifact) -> Iterator[Path]:
    """The files that servers load, checked, in a folder of this machine."""
    with TemporaryDirectory() as folder:
        for name in FILES:
            with draft.open(name) as stored, open(Path(folder, name), "wb") as copy:
                shutil.copyfileobj(stored, copy)
        yield Path(folder)


@contextmanager
def _reading(location: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # every file system has errors of its own
        raise UserError(
            f"Cannot read {' and '.join(FILES)} from {location} ({first_line(error)}). Give a version such as v0003, "
            "a folder beside the recipe, a URL or a hub id. Pickled weights are never loaded."
        ) from None


def _listing(location: str) -> list[object]:
    with _reading(location):
        fs, root = fsspec.url_to_fs(location, skip_instance_cache=True)
        infos = [fs.info(f"{root}/{name}") for name in FILES]
    return [location, *([str(info.get(mark)) for mark in CHANGE_MARKERS] for info in infos)]


def _from_hub(store: Store, repository: str, revision: str | None) -> Start:
    from huggingface_hub import HfApi

    with _reading(f"the hub's {repository}, as there is no such folder"):
        folder = Path(HfApi().hf_hub_download(repository, FILES[0], revision=revision)).parent
        HfApi().hf_hub_download(repository, FILES[1], revision=folder.name)
    return Start(path=_copy(store, str(folder)), commit=folder.name)


def _copy(store: Store, location: str) -> str:
    """Named by content. The copy is checked against that name, in case the files change meanwhile."""
    with _reading(location):
        fs, root = fsspec.url_to_fs(location, skip_instance_cache=True)
        checksums = {}
        for name in FILES:
            with fs.open(f"{root}/{name}", "rb") as stream:
                checksums[name] = checksum_of(stream)
        if not (artifact := Artifact(store, f"starts/{fingerprint(checksums)}")).committed():
            with Writer(artifact) as writer:
                for name in FILES:
                    with fs.open(f"{root}/{name}", "rb") as stream, writer.create(name) as copy:
                        shutil.copyfileobj(stream, copy)
                    if copy.checksum.hexdigest() != checksums[name]:
                        raise UserError(f"{location}/{name} changed while it was read. Run again.")
                writer.commit()
    return artifact.path


def _require_fit(stored: Artifact, name: str, target: Target, settings: DraftSettings, layers: list[int]) -> None:
    from hs_assets.drafts.checkpoint_io import load_draft
    from hs_assets.target.weights import read_parts

    folder = stored.store.url(stored.folder())
    try:
        draft = load_draft(folder, read_parts(target))
    except UserError as error:
        raise UserError(str(error).replace(folder, name)) from None
    require_match(draft.method, draft.layers, draft.max_steps, settings, layers, name)


def require_match(
    method: str, taken: list[int], longest: int | None, settings: DraftSettings, layers: list[int], name: str
) -> None:
    if method != settings.type:
        raise UserError(f"draft.start: {name} is a {method} draft. Set draft.type: {method}.")
    if taken and taken != layers:
        raise UserError(f"draft.start: {name} takes the layers {taken}, not {layers}. Set states.layers: {taken}.")
    if longest and settings.steps > longest:
        raise UserError(f"draft.start: {name} drafts {longest} tokens at most. Set draft.steps: {longest}.")
