"""Keeps a checked copy of the released draft in a folder that servers load. It only reads the store.

    DIR/config.json -> .current/config.json, and likewise model.safetensors and release.json
    DIR/.current    -> .v0003-WRITER, a folder that is whole before the link names it

One rename of `.current` swaps all the files. DIR itself is never replaced, so it may be a mount point.
"""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from hs_assets.engines.vllm.live_swap import CURRENT_LINK, RELEASE_FILE
from hs_assets.identity import unowned
from hs_assets.identity.records import Owner, owner_path
from hs_assets.pipeline.drafts import ANOTHER_TARGET, EARLIER_WEIGHTS, UNKNOWN_WEIGHTS, released_for
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.registry.fit import TargetTraits, misfit
from hs_assets.registry.releases import Releases
from hs_assets.registry.versions import list_versions
from hs_assets.registry.warm_start import FILES
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact, FileEntry
from hs_assets.store.fingerprints import checksum_of
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.store.store import Record, Store
from hs_assets.utils.atomic import atomic_file
from hs_assets.utils.errors import UserError, suggestion

LINKED_FILES = (*FILES, RELEASE_FILE)
COPY_NAME = re.compile(r"\.v[0-9]+-[0-9a-f]{16}")
NEXT_LINK = ".next"
PARTIAL_FILE = ".partial"  # always the same name, so that a download overwrites what a killed one left
LOCK_FILE = ".lock"
WEIGHTS_NOTES = {
    EARLIER_WEIGHTS: "The released draft is for earlier weights of the target, so its acceptance length may be lower.",
    ANOTHER_TARGET: "The released draft is for earlier weights of another shape or tokenizer. "
    "It CANNOT be served with the recipe's target.",
    UNKNOWN_WEIGHTS: "No run has seen the target's files as they are now, so the released draft may be for earlier "
    "weights. `hs-assets run` checks them.",
}


class Delivered(Record):
    """What a delivered folder holds. It is the folder's release.json."""

    recipe: str
    version: str
    method: str
    files: dict[str, FileEntry]


def open_releases(recipe: str | Path, warn: Callable[[str], None]) -> Releases:
    """Return the releases of a recipe, given its file or its name. A draft for another target is refused."""
    store = ReadOnlyStore()
    file = Path(recipe)
    if not os.path.isfile(file) and file.name == str(recipe) and file.suffix.lower() not in (".yaml", ".yml"):
        return releases_by_name(store, file.name)
    pipeline = Pipeline(load_recipe(recipe), store)
    weights = released_for(pipeline)
    if weights == ANOTHER_TARGET:
        raise UserError(
            f"{recipe}: {WEIGHTS_NOTES[weights]} Run the recipe to get a draft for its target, or choose a version "
            "that fits with `--set VERSION`. A recipe that names the earlier target still gets the released draft."
        )
    if weights == EARLIER_WEIGHTS:
        warn(WEIGHTS_NOTES[weights])
    return pipeline.releases()


def releases_by_name(store: Store, name: str) -> Releases:
    """Return the releases under a recipe's name, for a machine that has the store and not the recipe's file."""
    names = store.names(paths.version.folder())
    if name not in names:
        hint = suggestion(name, names) if names else "Check HS_ASSETS_STORE."
        raise UserError(f"'{name}' is neither a recipe's file nor the name of a recipe in {store.url('')}. {hint}")
    versions = list_versions(store, name)
    if owner := store.read(owner_path(name), Owner):
        versions = [version for version in versions if version.name not in owner.set_apart]
    elif len(unowned.histories(store, name, versions)) > 1:
        raise UserError(f"Several recipes have made versions under the name '{name}'. Give the recipe's file.")
    return Releases(store, name, versions)


def deliver(releases: Releases, folder: Path) -> Delivered:
    """Make the folder hold the released draft, and return what it holds. A failure leaves the earlier draft there."""
    version = releases.require_released()
    draft = version.inputs.draft(releases.store)
    manifest = draft.manifest()
    files = {name: manifest.files[name] for name in FILES}
    delivered = Delivered(
        recipe=releases.recipe, version=version.name, method=version.inputs.settings.type, files=files
    )
    copy = folder / f".{version.name}-{manifest.writer}"
    with _exclusive(folder):
        if not _is_intact(copy, delivered):
            _download(draft, copy, delivered)
        _switch_to(copy)
    return delivered


def follow(read_releases: Callable[[], Releases], folder: Path, interval: float) -> Iterator[Delivered | UserError]:
    """Deliver each release and rollback, for ever. After each look, yield what the folder holds, or the error.

    While nothing is decided, a look costs one listing of the store.
    """
    releases = None
    handled = None
    delivered = None
    while True:
        try:
            releases = releases or read_releases()
            decisions = releases.store.names(paths.decision.folder(releases.recipe))
            is_whole = held_in(folder) == delivered and all(os.path.exists(folder / name) for name in FILES)
            if not delivered or decisions != handled or not is_whole:
                releases = read_releases()
                _require_same_target(releases, folder)
                delivered = deliver(releases, folder)
                handled = decisions
            yield delivered
        except UserError as error:
            yield error
        time.sleep(interval)


def held_in(folder: Path) -> Delivered | None:
    """Return what was delivered to a folder, or None if nothing was."""
    with suppress(OSError, ValueError):
        return Delivered.model_validate_json((folder / RELEASE_FILE).read_bytes())
    return None


def _require_same_target(releases: Releases, folder: Path) -> None:
    """Refuse a draft with which the server that loads this folder could not start again."""
    held = held_in(folder)
    if not held:
        return
    if held.recipe != releases.recipe:
        raise UserError(
            f"{folder} holds a draft of {held.recipe}, and not of {releases.recipe}. Give each recipe its own --out, "
            "or deliver once without --watch to replace it."
        )
    version = releases.require_released()
    why = None
    if version.inputs.settings.type != held.method:
        why = f"its method is {version.inputs.settings.type}, and not {held.method}"
    elif earlier := releases.versions.get(held.version):
        why = misfit(releases.store, version.inputs, TargetTraits.of_inputs(earlier.inputs))
    if why:
        raise UserError(
            f"{version.name} cannot be served with the command that serves the draft in {folder}: {why}. Change the "
            "server's command, and deliver it once without --watch."
        )


def prepare_folder(folder: Path) -> None:
    """Make the folder, and raise UserError if a draft cannot be delivered there."""
    with _exclusive(folder):
        pass


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, so that replicas can share a volume. A folder with a model of the user's is refused."""
    try:
        for file in (*(folder / name for name in LINKED_FILES), *folder.glob("*.safetensors")):
            is_ours = file.is_symlink() and file.readlink() == Path(CURRENT_LINK, file.name)
            if os.path.lexists(file) and not is_ours:
                raise UserError(f"{file} was not put there by `release --out`. Give --out a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / LOCK_FILE):
            yield
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Fix that, or give another --out.") from None


def _is_intact(copy: Path, delivered: Delivered) -> bool:
    if held_in(copy) != delivered:
        return False
    for name, entry in delivered.files.items():
        if not (copy / name).is_file():
            return False
        with open(copy / name, "rb") as stream:
            if checksum_of(stream) != entry.xxh3_128:
                return False
    return True


def _download(draft: Artifact, copy: Path, delivered: Delivered) -> None:
    """Write the draft's checked files, and then the record. Each appears whole, since a damaged copy may be in use."""
    copy.mkdir(exist_ok=True)
    for name in FILES:
        with draft.open(name) as stored, atomic_file(copy / name, PARTIAL_FILE) as file:
            shutil.copyfileobj(stored, file)
    with atomic_file(copy / RELEASE_FILE, PARTIAL_FILE) as file:
        file.write(delivered.model_dump_json(indent=1).encode())


def _switch_to(copy: Path) -> None:
    """Point the folder's links at a copy. Only the one before it stays, for a server that is loading it."""
    folder = copy.parent
    current = folder / CURRENT_LINK
    for name in LINKED_FILES:
        with suppress(FileExistsError):
            (folder / name).symlink_to(Path(CURRENT_LINK, name))
    previous = current.readlink().name if current.is_symlink() else None
    if previous == copy.name:
        return
    (folder / NEXT_LINK).unlink(missing_ok=True)
    (folder / NEXT_LINK).symlink_to(copy.name)
    (folder / NEXT_LINK).replace(current)
    for other in folder.iterdir():
        if COPY_NAME.fullmatch(other.name) and other.name not in (copy.name, previous):
            shutil.rmtree(other, ignore_errors=True)
