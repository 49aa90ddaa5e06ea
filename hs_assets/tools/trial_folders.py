"""Finds the trials in this project's home. Each has a Dagster instance and may have a store, with copies of rows."""

import shutil
from pathlib import Path

from hs_assets.store import paths
from hs_assets.store.store import Store, home
from hs_assets.utils.errors import UserError

CONTENTS = {"store", "dagster"}  # a folder that holds neither is not a trial


def trials_in_home() -> dict[Path, int]:
    """Return the bytes that each trial takes, by its folder."""
    files = Store(home())
    sizes = {}
    for name in files.names(paths.trial.folder()):
        trial = paths.trial(name)
        if not (home() / trial).is_symlink() and CONTENTS.intersection(files.names(trial)):
            sizes[home() / trial] = sum(files.files(trial).values())
    return sizes


def remove_trial(folder: Path) -> None:
    """Delete a trial's folder."""
    try:
        shutil.rmtree(folder)
    except OSError as error:
        raise UserError(f"Cannot delete the trial in {folder}: {error.strerror}. Fix its permissions.") from None
