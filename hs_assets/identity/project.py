"""A project's id, and where a recipe lies in its project."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from hs_assets.errors import UserError
from hs_assets.store.store import Record, Store, home

PROJECT_FILE = "project.json"


class Project(Record):
    id: str


class Location(BaseModel):
    """A real path in two forms: the first survives a move of the whole project, and the second one of its home."""

    relative: str  # to the home
    absolute: str

    @classmethod
    def of(cls, file: Path) -> "Location":
        real = real_path(file)
        return cls(relative=os.path.relpath(real, os.path.realpath(home())), absolute=str(real))

    @property
    def folder(self) -> "Location":
        return Location(relative=os.path.dirname(self.relative), absolute=os.path.dirname(self.absolute))

    def matches(self, other: "Location") -> bool:
        return self.relative == other.relative or self.absolute == other.absolute


def real_path(file: Path) -> Path:
    """Return a recipe's path with the links in its folder resolved.

    A link in place of the file itself stays. A recipe's paths start at the folder that holds the link, and Kubernetes
    mounts each file of a ConfigMap as a link to a place that changes with every update.
    """
    return Path(os.path.realpath(file.parent), file.name)


def project_id() -> str | None:
    """Return the id of this project, if it has one."""
    if given := os.environ.get("HS_ASSETS_PROJECT", "").strip():
        return given
    project = Store(home()).read(PROJECT_FILE, Project)
    return project.id if project else None


def make_project_id() -> str | None:
    """Return the id of this project, which is made if need be. Returns None if the home cannot be written."""
    if not project_id():
        with suppress(OSError, UserError), FileLock(home() / "project.lock"):
            if not project_id():
                Store(home()).replace(PROJECT_FILE, Project(id=uuid.uuid4().hex[:16]))
    return project_id()
