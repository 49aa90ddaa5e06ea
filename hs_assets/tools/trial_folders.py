"""The trials in this project's home. Each has a store and a Dagster instance of its own, with copies of rows."""

import shutil
from pathlib import Path

from hs_assets.store.store import Store, home
from hs_assets.utils.errors import UserError

CONTENTS = (
    "store",
    "dagster",
)  # by which a trial's folder is known


def trials_in_home() -> dict[Path, int]:
    """Return the bytes that each trial takes, by its folder."""
    files = Store(home())
    trials = [f"trials/{name}" for name in files.names("trials") if not (home() / "trials" / name).is_symlink()]
    found = [trial for trial in trials if (names := files.names(trial)) and set(names) & set(CONTENTS)]
    return {home() / trial: sum(files.files(trial).values()) for trial in found}


def remove_trial(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except OSError as error:
        raise UserError(f"Cannot delete the trial in {folder}: {error.strerror}. Fix its permissions.") from None
