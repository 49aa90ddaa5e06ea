"""The Dagster instance under HS_ASSETS_HOME."""

import os
import shutil
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import dagster as dg
from filelock import FileLock
from sqlalchemy.exc import DatabaseError

from hs_assets.store.store import Damaged, home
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


def dagster_home() -> Path:
    folder = home() / "dagster"
    with _writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not (settings := folder / "dagster.yaml").exists():
            (staged := folder / f"{uuid.uuid4().hex}.tmp").write_text(SETTINGS)
            staged.replace(settings)
    return folder


def has_local_database() -> bool:
    """Return whether a run has made Dagster's database in this home, and it can be written."""
    return os.access(home() / "dagster", os.W_OK) and (home() / "dagster/history").is_dir()


def local_instance() -> dg.DagsterInstance:
    folder = dagster_home()
    with FileLock(folder / "tables.lock"):
        if missing := [name for name in DATABASES[:2] if not (folder / name).exists()]:
            _make_databases(folder, missing)
    return dg.DagsterInstance.local_temp(str(folder), overrides={"compute_logs": NO_CAPTURE})


def _make_databases(folder: Path, names: list[str]) -> None:
    """They appear whole. Dagster never finishes one that it was stopped from making."""
    with _writing_to(folder):
        shutil.rmtree(staged := folder / "tables.tmp", ignore_errors=True)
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
def usable_database() -> Iterator[None]:
    try:
        yield
    except (DatabaseError, sqlite3.DatabaseError) as error:
        if damaged := set_aside_damaged():
            raise Damaged(f"{damaged[0]} was damaged. `hs-assets run` rebuilds it from the store.") from None
        raise UserError(
            f"Dagster's database cannot be used: {getattr(error, 'orig', error)}. Make room on its disk, or delete "
            f"{home() / 'dagster'} and run again: it is rebuilt from the store, and nothing is recomputed."
        ) from None


def set_aside_damaged() -> list[str]:
    """Returns the databases that SQLite finds damaged. Each goes with those beside it, which refer to it."""
    damaged = []
    for name in DATABASES:
        if (file := home() / "dagster" / name).exists() and _is_damaged(file):
            damaged.append(str(file))
            folder = home() / "dagster" / name.split("/")[0]
            shutil.rmtree(aside := folder.with_suffix(".damaged"), ignore_errors=True)
            folder.rename(aside)
    return damaged


def _is_damaged(file: Path) -> bool:
    try:
        with closing(sqlite3.connect(file)) as database:
            return database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",)
    except sqlite3.DatabaseError as error:
        return not isinstance(error, sqlite3.OperationalError)  # such as a full disk, or a lock
