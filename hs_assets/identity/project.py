"""A project's id, and where a recipe lies in its project."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from hs_assets.store.locks import project_lock
from hs_assets.store.store import Record, Store, home
from hs_assets.utils.errors import UserError

PROJECT_FILE = "project.json"


class Home(BaseModel):
    """A project's home, known by its path and its inode.

    It keeps its path when it is restored from a backup, and its inode when it is moved. A copy keeps neither.
    """

    id: str  # of its project
    path: str
    inode: int


class Project(Record):
    """The record in a home that holds its project's id."""

    homes: list[Home]  # this one, and those that it was copied from


class RealPath(BaseModel):
    """A real path in two forms: the first survives a move of the whole project, and the second one of its home."""

    relative: str  # to the home
    absolute: str

    @classmethod
    def of(cls, file: Path) -> "RealPath":
        """Return the location of a file, as seen from the current home."""
        real = real_path(file)
        return cls(relative=os.path.relpath(real, os.path.realpath(home())), absolute=str(real))

    @property
    def folder(self) -> "RealPath":
        return RealPath(relative=os.path.dirname(self.relative), absolute=os.path.dirname(self.absolute))

    def matches(self, other: "RealPath") -> bool:
        """Return whether either form is the same in both."""
        return self.relative == other.relative or self.absolute == other.absolute


def real_path(file: Path) -> Path:
    """Return a recipe's path with the links in its folder resolved.

    A link in place of the file itself stays. A recipe's paths start at the folder that holds the link, and Kubernetes
    mounts each file of a ConfigMap as a link to a place that changes with every update.
    """
    return Path(os.path.realpath(file.parent), file.name)


def project_id(store: Store) -> str | None:
    """Return the id of this project. A query makes none, and neither does a home that cannot be written."""
    if given := os.environ.get("HS_ASSETS_PROJECT", "").strip():
        return given
    if not store.read_only:
        with suppress(OSError, UserError):
            _record_home(store)
    recorded = _this_home(_recorded_homes(), store)
    return recorded.id if recorded else None


def _record_home(store: Store) -> None:
    """Give this home an id if it has none, and note where it is now."""
    home().mkdir(parents=True, exist_ok=True)
    recorded = _this_home(_recorded_homes(), store)
    if recorded and recorded == _current_home(recorded.id):
        return
    with project_lock():
        homes = _recorded_homes()
        recorded = _this_home(homes, store)
        others = [other for other in homes if other is not recorded]
        current = _current_home(recorded.id if recorded else uuid.uuid4().hex[:16])
        Store(home()).replace(PROJECT_FILE, Project(homes=[*others, current]))


def _recorded_homes() -> list[Home]:
    project = Store(home()).read(PROJECT_FILE, Project)
    return project.homes if project else []


def _this_home(homes: list[Home], store: Store) -> Home | None:
    """Return this home's entry. A copy has none, or it would write over its original's records in a shared store."""
    if not homes:
        return None
    here = _current_home("")
    found = [entry for entry in homes if entry.inode == here.inode]
    found += [entry for entry in homes if entry.path == here.path]
    if store.is_local and Path(os.path.realpath(store.url(""))).is_relative_to(here.path):
        found.append(homes[-1])  # the store was copied too, so nothing is shared
    return found[0] if found else None


def _current_home(project: str) -> Home:
    return Home(id=project, path=os.path.realpath(home()), inode=home().stat().st_ino)
