"""The Dagster instance on this machine. Each function takes the home that holds it, by default HS_ASSETS_HOME."""

import os
import shutil
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import dagster as dg
from sqlalchemy.exc import DatabaseError

from hs_assets.store import store
from hs_assets.store.locks import database_lock
from hs_assets.store.store import Damaged
from hs_assets.utils.errors import UserError

SETTINGS = """\
telemetry: {enabled: false}
nux: {enabled: false}  # a dialog that asks for an email address
concurrency:
  runs: {max_concurrent_runs: 4}
  pools: {granularity: run, default_limit: 1}  # runs on one machine would share its GPUs
"""

# Capturing a step's output would take the terminal away from the progress display.
NO_CAPTURE = {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
DATABASES = ("history/runs.db", "history/runs/index.db", "schedules/schedules.db")


def dagster_home(home: Path | None = None) -> Path:
    """Return the instance's folder, after making it and its dagster.yaml if need be."""
    folder = _folder(home)
    with _writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        settings = folder / "dagster.yaml"
        if not settings.exists():
            staged = folder / f"{uuid.uuid4().hex}.tmp"
            staged.write_text(SETTINGS)
            staged.replace(settings)
    return folder


def has_local_database(home: Path | None = None) -> bool:
    """Return whether a run has made Dagster's database in this home, and it can be written."""
    return os.access(_folder(home), os.W_OK) and (_folder(home) / "history").is_dir()


def local_instance(home: Path | None = None) -> dg.DagsterInstance:
    """Return the instance, after making its databases if need be."""
    folder = dagster_home(home)
    with database_lock(folder):
        if missing := [name for name in DATABASES[:2] if not (folder / name).exists()]:
            _make_databases(folder, missing)
    return dg.DagsterInstance.local_temp(str(folder), overrides={"compute_logs": NO_CAPTURE})


def _folder(home: Path | None) -> Path:
    return (home or store.home()) / "dagster"


def _make_databases(folder: Path, names: list[str]) -> None:
    """Make the databases elsewhere and move them in whole, since Dagster never finishes one that was interrupted."""
    with _writing_to(folder):
        staged = folder / "tables.tmp"
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        with dg.DagsterInstance.local_temp(str(staged), overrides={"telemetry": {"enabled": False}}) as instance:
            _ = instance.run_storage, instance.event_log_storage
        for name in names:
            with closing(sqlite3.connect(staged / name)) as database:
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            for journal in ("wal", "shm"):  # of the one that was lost
                (folder / f"{name}-{journal}").unlink(missing_ok=True)
            (staged / name).rename(folder / name)
        shutil.rmtree(staged)


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Point HS_ASSETS_HOME elsewhere.") from None


@contextmanager
def usable_database(home: Path | None = None) -> Iterator[None]:
    """Turn a database error into `Damaged` if a file was damaged and is now set aside, and else into `UserError`."""
    try:
        yield
    except (DatabaseError, sqlite3.DatabaseError) as error:
        if damaged := set_aside_damaged(home):
            raise Damaged(f"{damaged[0]} was damaged. `hs-assets run` rebuilds it from the store.") from None
        raise UserError(
            f"Dagster's database cannot be used: {getattr(error, 'orig', error)}. Make room on its disk, or delete "
            f"{_folder(home)} and run again: it is rebuilt from the store, and nothing is recomputed."
        ) from None


def set_aside_damaged(home: Path | None = None) -> list[str]:
    """Rename the folder of each database that SQLite finds damaged, and return those databases.

    The whole folder goes, because the other databases in it refer to the damaged one.
    """
    damaged = []
    for name in DATABASES:
        file = _folder(home) / name
        if file.exists() and _is_damaged(file):
            damaged.append(str(file))
            folder = _folder(home) / name.split("/")[0]
            aside = folder.with_suffix(".damaged")
            shutil.rmtree(aside, ignore_errors=True)
            folder.rename(aside)
    return damaged


def _is_damaged(file: Path) -> bool:
    try:
        with closing(sqlite3.connect(file)) as database:
            return database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",)
    except sqlite3.DatabaseError as error:
        return not isinstance(error, sqlite3.OperationalError)  # such as a full disk, or a lock
