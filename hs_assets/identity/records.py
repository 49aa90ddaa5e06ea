"""What the store records about each name: who owns it, and what `gc` must keep for it."""

import os
from pathlib import Path

from pydantic import Field

from hs_assets.identity.project import RealPath
from hs_assets.store import paths
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Record, Store


class Owner(Record):
    """The recipe file that may make versions under a name."""

    project: str
    file: RealPath
    folder_id: str  # shared by the project's recipes in that folder, and kept when it moves
    set_apart: list[str] = Field(default=[])  # versions that a namesake made before names had owners
    old_claims: list[str] = Field(
        default=[]
    )  # the store paths of legacy gc roots that the name's root has yet to replace


class GcRoot(Record):
    """What a recipe needs of the store, and so what `gc` must keep."""

    file: str  # relative to a store on a disk, so that the two can move together
    needs: list[str]  # the store paths of its snapshots and evaluation prompts, and of its stages' folders
    retired: list[str]  # those that it once needed
    name: str | None = None  # None in a legacy root, from before names had owners
    project: str | None = None

    def location(self, store: Store) -> Path:
        """Return the absolute path of the recipe's file."""
        return Path(os.path.normpath(os.path.join(store.url(""), self.file)))

    def with_needs(self, needs: set[str]) -> "GcRoot":
        """Return the root with these needs, and with all its former ones retired."""
        retired = {*self.retired, *self.needs} - needs
        return self.model_copy(update={"needs": sorted(needs), "retired": sorted(retired)})


def owner_path(name: str) -> str:
    """Return the store path of the record of a name's owner."""
    return paths.owner(name)


def gc_root_path(name: str) -> str:
    """Return the store path of a name's gc root."""
    return paths.gc_root(fingerprint(name))


def all_owners(store: Store) -> list[Owner]:
    """Return the owner of every name in the store."""
    return list(store.read_all(paths.owner, Owner).values())


def all_gc_roots(store: Store) -> dict[str, GcRoot]:
    """Return every recipe's gc root, by its store path."""
    return store.read_all(paths.gc_root, GcRoot)
