"""The file locks by which the processes of one project take turns. They all lie under its home.

Data in a store is guarded by leases instead (see leases.py), since a store may be shared and may be remote.
"""

from pathlib import Path

from filelock import FileLock

from hs_assets.store.store import home as project_home
from hs_assets.utils.errors import UserError


def run_lock(name: str, home: Path | None = None) -> FileLock:
    """Return the lock that `hs-assets run` holds for a recipe. This creates nothing, since the sensor only looks."""
    return FileLock((home or project_home()) / "dagster" / f"{name}.lock")


def trial_lock(name: str) -> FileLock:
    """Return the lock that `hs-assets run --trial` holds for a recipe."""
    return _lock_in(project_home() / "dagster", f"{name}.trial.lock")


def ingest_lock() -> FileLock:
    """Return the lock under which the first task of a job array reads the datasets for all the tasks."""
    return _lock_in(project_home() / "dagster", "shards.lock")


def database_lock(dagster_folder: Path) -> FileLock:
    """Return the lock under which Dagster's SQLite databases are created."""
    return _lock_in(dagster_folder, "tables.lock")


def project_lock() -> FileLock:
    """Return the lock under which the project's id is recorded."""
    return _lock_in(project_home(), "project.lock")


def _lock_in(folder: Path, name: str) -> FileLock:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Point HS_ASSETS_HOME elsewhere.") from None
    return FileLock(folder / name)
