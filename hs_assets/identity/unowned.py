"""Read what was stored before names had owners, when a recipe was known by its file's path from the home.

Recipes of one name shared its folders of versions and releases, and a recipe that moved continued under a new path.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from hs_assets.identity.project import real_path
from hs_assets.identity.records import GcRoot, all_gc_roots
from hs_assets.registry.releases import Releases
from hs_assets.registry.versions import Version
from hs_assets.store import paths
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Store, home


@dataclass(frozen=True)
class History:
    """The versions of one recipe, under all the paths that it had."""

    versions: list[Version]

    @property
    def files(self) -> set[Path]:
        """The files that those paths lead to from this home."""
        return {file_of(version) for version in self.versions}

    def includes(self, file: Path) -> bool:
        """Return whether the recipe has lain at this path."""
        return real_path(file) in map(real_path, self.files)


def file_of(version: Version) -> Path:
    """Return the recipe file that made a version, as seen from this home."""
    return Path(os.path.normpath(home() / version.inputs.recipe_file))


def histories(store: Store, name: str, versions: list[Version]) -> list[History]:
    """Return the versions grouped by recipe, the group with the oldest first.

    Two paths were one recipe if a version of one was refreshed from the other's, or followed it as the release.
    """
    recipe_files = {version.name: version.inputs.recipe_file for version in versions if version.inputs.recipe_file}
    groups = [{path} for path in dict.fromkeys(recipe_files.values())]
    if len(groups) > 1:
        links = [[version.name, version.parent] for version in versions]
        links += [[decision.version, *decision.history] for decision in Releases(store, name, versions).decisions]
        for link in links:
            linked = {recipe_files[version] for version in link if version in recipe_files}
            joined = [group for group in groups if group & linked]
            for group in joined[1:]:
                groups.remove(group)
                joined[0] |= group
    return [History([version for version in versions if version.inputs.recipe_file in group]) for group in groups]


def history_of(file: Path, among: list[History]) -> History | None:
    """Return the history that the file belongs to, if any."""
    return next((history for history in among if history.includes(file)), None)


def legacy_roots(store: Store) -> dict[str, GcRoot]:
    """Return the gc roots of the recipes that have not run since names have had owners, by their store paths."""
    return {path: root for path, root in all_gc_roots(store).items() if root.name is None}


def is_root_from(path: str, root: GcRoot, file: Path) -> bool:
    """Return whether the recipe of the root at `path` lay where `file` does, each relative to its home."""
    return path == paths.gc_root(fingerprint(root.file, os.path.relpath(file, home())))


def old_place(location: str) -> str:
    """Return what a source's records were filed under."""
    return location if "://" in location else os.path.relpath(location, home())
