"""What the store records about each name: who owns it, and what `gc` must keep for it."""

import os
import re
from pathlib import Path

from pydantic import Field

from hs_assets.identity.project import Location
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Record, Store


class Owner(Record):
    """The recipe file that may make versions under a name."""

    project: str
    file: Location
    folder_id: str  # shared by the project's recipes in that folder, and kept when it moves
    set_apart: list[str] = Field(default=[])  # versions that a namesake made before names had owners
    old_claims: list[str] = Field(default=[])  # the store paths of claims that the name's claim has yet to replace


class GcRoot(Record):
    """What a recipe needs of the store. It is a root for `gc`."""

    file: str  # relative to a store on a disk, so that the two can move together
    needs: list[str]  # the store paths of its snapshots and evaluation prompts, and of its stages' folders
    retired: list[str]  # those that it once needed
    name: str | None = None  # None in a claim from before names had owners, which went by its file
    project: str | None = None

    def location(self, store: Store) -> Path:
        return Path(os.path.normpath(os.path.join(store.url(""), self.file)))

    def with_needs(self, needs: set[str]) -> "GcRoot":
        """Return the claim with these needs, and with all its former ones retired."""
        retired = {*self.retired, *self.needs} - needs
        return self.model_copy(update={"needs": sorted(needs), "retired": sorted(retired)})


def owner_path(name: str) -> str:
    return f"owners/{name}.json"


def gc_root_path(name: str) -> str:
    return f"recipes/{fingerprint(name)}.json"


def all_owners(store: Store) -> list[Owner]:
    names = [name for name in store.names("owners") if name.endswith(".json")]
    return list(filter(None, store.each(lambda name: store.read(f"owners/{name}", Owner), names)))


def all_gc_roots(store: Store) -> dict[str, GcRoot]:
    """Return every recipe's claim, by its store path."""
    paths = [f"recipes/{name}" for name in store.names("recipes") if re.fullmatch(r"[0-9a-f]{20}\.json", name)]
    claims = store.each(lambda path: store.read(path, GcRoot), paths)
    return {path: claim for path, claim in zip(paths, claims, strict=True) if claim}
