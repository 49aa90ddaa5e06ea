"""A temporary database on disk, for indexes that grow with the number of rows."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from hs_assets.utils.errors import UserError

CACHE_KIB = 64 << 10


@contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """Yield an unnamed database. It spills to the temporary folder, and leaves nothing behind even after a kill."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(f"PRAGMA cache_size = -{CACHE_KIB}; PRAGMA journal_mode = OFF;")
            yield database
    except sqlite3.OperationalError as error:
        raise UserError(
            f"Cannot keep the index of rows in the temporary folder: {error}. "
            "Point TMPDIR at a disk with room for the dataset's new text, and run again."
        ) from None
