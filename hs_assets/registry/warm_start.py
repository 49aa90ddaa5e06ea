"""Resolve `draft.start`, the draft that training warm-starts from, to files in the store."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import fsspec

from hs_assets.conversations.readers.files import CHANGE_MARKERS
from hs_assets.drafts.files import CONFIG, draft_files, files_in
from hs_assets.recipe import Recipe
from hs_assets.recipe.draft import DraftSettings
from hs_assets.registry.versions import Version, is_named
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.fingerprints import checksum_of, fingerprint
from hs_assets.store.store import Record, Store
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError, first_line, has_secret

FILES = ("config.json", "model.safetensors")  # of a draft, as servers load it
VERSION = re.compile(r"v[0-9]{1,9}")
HUB_ID = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")


class WarmStartMismatch(UserError):
    """The draft that `draft.start` names does not match the recipe. The message begins with that key."""


class WarmStartPin(Record):
    """What a value of `draft.start` stood for when it was first used."""

    path: str  # in the store
    commit: str | None = None  # on a hub
    fits: list[str] = []  # noqa: RUF012  the fingerprints of the targets and settings that it was checked against


def find_version(name: str, versions: list[Version]) -> Version:
    """Return the version that a user named, as `v0003`, `v3` or `3`."""
    for version in versions:
        if is_named(version.name, name.strip().lower()):
            return version
    known = f"Its versions are {versions[0].name} to {versions[-1].name}" if versions else "It has none yet"
    raise UserError(f"The recipe has no version '{name:.40}'. {known}.")


def pin_warm_start(
    recipe: Recipe, store: Store, versions: list[Version], target: Target, settings: DraftSettings, layers: list[int]
) -> str | None:
    """Return the store path of the draft that `draft.start` names, after checking that it fits.

    A hub's draft stays at the commit first seen, and a folder is read again when it changes. A query copies nothing,
    and gets None for a draft that no run has pinned.
    """
    name = settings.start or ""
    fit = fingerprint(target.pin.weights, layers, settings.type, settings.steps)
    try:
        record, pin = _resolve(name, recipe, store, versions)
        if pin and fit not in pin.fits and not store.read_only:
            _require_fit(Artifact(store, pin.path), name, target, settings, layers)
            store.replace(record, pin.model_copy(update={"fits": [*pin.fits, fit]}))
    except WarmStartMismatch as error:
        raise UserError(f"{recipe.file}: {error}") from None
    except UserError as error:
        raise UserError(f"{recipe.file}: draft.start: {error}") from None
    return pin.path if pin else None


def require_match(
    method: str, taken: list[int], max_steps: int | None, settings: DraftSettings, layers: list[int], name: str
) -> None:
    """Refuse a starting draft whose method, layers (`taken`) or number of steps does not suit the recipe."""
    if method != settings.type:
        problem = f"is a {method} draft. Set draft.type: {method}."
    elif taken and taken != layers:
        problem = f"takes the layers {taken}, not {layers}. Set states.layers: {taken}."
    elif max_steps and settings.steps > max_steps:
        problem = f"drafts {max_steps} tokens at most. Set draft.steps: {max_steps}."
    else:
        return
    raise WarmStartMismatch(f"draft.start: {name} {problem}")


@contextmanager
def local_copy(draft: Artifact) -> Iterator[Path]:
    """Yield a temporary local folder with checked copies of the files that servers load."""
    with TemporaryDirectory() as folder:
        for name in FILES:
            with draft.open(name) as stored, open(Path(folder, name), "wb") as copy:
                shutil.copyfileobj(stored, copy)
        yield Path(folder)


def _resolve(name: str, recipe: Recipe, store: Store, versions: list[Version]) -> tuple[str, WarmStartPin | None]:
    """Return the store path of the name's pin, and the pin. A draft from outside is copied into the store."""
    if has_secret(name):
        raise UserError("Write it without a password or a signature, and give credentials in the environment.")
    location = recipe.locate(name).rstrip("/")
    is_folder = os.path.isdir(location)
    if VERSION.fullmatch(name) and not is_folder:
        draft = find_version(name, versions).inputs.draft(store)
        if not draft.committed():
            raise UserError(f"The store holds no draft of {name}. Name another version.")
        record = paths.warm_start_pin(fingerprint(draft.path))
        return record, store.read(record, WarmStartPin) or WarmStartPin(path=draft.path)

    hub = None if is_folder else HUB_ID.fullmatch(name)
    record = paths.warm_start_pin(fingerprint(name if hub else _listing(location)))
    pin = store.read(record, WarmStartPin)
    if pin and Artifact(store, pin.path).committed():
        return record, pin
    if store.read_only:
        return record, None
    if hub:
        repository, revision = hub.groups()
        return record, _download(store, repository, pin.commit if pin else revision)
    return record, WarmStartPin(path=_copy_into_store(store, location))


@contextmanager
def _reading(location: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # every file system has errors of its own
        raise UserError(
            f"Cannot read a draft from {location} ({first_line(error)}). Give a version such as v0003, "
            "a folder beside the recipe, a URL or a hub id."
        ) from None


def _listing(location: str) -> list[object]:
    """Return a value that changes when a folder's draft does, without reading its files."""
    with _reading(location):
        fs, root = fsspec.url_to_fs(location, skip_instance_cache=True)
        infos = [fs.info(f"{root}/{name}") for name in files_in(location)]
    return [location, *([str(info.get(marker)) for marker in CHANGE_MARKERS] for info in infos)]


def _download(store: Store, repository: str, revision: str | None) -> WarmStartPin:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import EntryNotFoundError

    def download_if_present(name: str) -> str | None:
        try:
            return str(HfApi().hf_hub_download(repository, name, revision=commit))
        except EntryNotFoundError:
            return None

    with _reading(f"the hub's {repository}, as there is no such folder"):
        folder = Path(HfApi().hf_hub_download(repository, CONFIG, revision=revision)).parent
        commit = folder.name
        for name in draft_files(download_if_present):
            HfApi().hf_hub_download(repository, name, revision=commit)
    return WarmStartPin(path=_copy_into_store(store, str(folder)), commit=commit)


def _copy_into_store(store: Store, location: str) -> str:
    """Copy a draft to a store path that is named after its content, and return that path.

    The copy is checked against the name, in case the files change meanwhile.
    """
    with _reading(location):
        fs, root = fsspec.url_to_fs(location, skip_instance_cache=True)
        checksums = {}
        for name in files_in(location):
            with fs.open(f"{root}/{name}", "rb") as stream:
                checksums[name] = checksum_of(stream)
        artifact = Artifact(store, paths.warm_start(fingerprint(checksums)))
        if artifact.committed():
            return artifact.path
        with Writer(artifact) as writer:
            for name in checksums:
                with fs.open(f"{root}/{name}", "rb") as stream, writer.create(name) as copy:
                    shutil.copyfileobj(stream, copy)
                if copy.checksum.hexdigest() != checksums[name]:
                    raise UserError(f"{location}/{name} changed while it was read. Run again.")
            writer.commit()
    return artifact.path


def _require_fit(stored: Artifact, name: str, target: Target, settings: DraftSettings, layers: list[int]) -> None:
    """Load the draft to check it. Only a run does so, once for each target, so torch is imported here."""
    from hs_assets.drafts.checkpoint_io import load_draft
    from hs_assets.target.weights import read_parts

    draft = load_draft(stored.store.url(stored.folder()), read_parts(target), name=name)
    require_match(draft.method, draft.layers, draft.max_steps, settings, layers, name)
