"""Read the rows of one of a dataset's files, and refuse the file if it is overwritten meanwhile."""

import io
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

from hs_assets.conversations.conversation import Rows
from hs_assets.conversations.formats.records import assemble
from hs_assets.conversations.readers.changes import RecordedStream
from hs_assets.conversations.readers.expansion import ExpansionLimit
from hs_assets.conversations.readers.files import CHANGE_MARKERS, DatasetFiles
from hs_assets.conversations.readers.hints import RowHints
from hs_assets.conversations.readers.modelopt import dump_row
from hs_assets.conversations.readers.records import FileReader, is_csv
from hs_assets.utils.errors import UserError, first_line

# Parquet's columns are read in turn. A remote file's default cache holds one range, and would fetch each many times.
CACHE_OPTIONS = {"cache_type": "background", "block_size": 4 << 20}


class _StopReading(Exception):
    """The caller wants no more rows."""


@contextmanager
def read_file(files: DatasetFiles, name: str, hints: RowHints, skip_file: Callable[[str], None]) -> Iterator[Rows]:
    """Yield an iterator over the rows of one of the files. `skip_file` is told of what is passed over.

    Raises UserError if the file was overwritten meanwhile, also where the caller stops before the last row.
    """
    with closing(_rows(files, name, hints, skip_file)) as rows:
        yield rows
        with suppress(_StopReading):
            rows.throw(_StopReading())  # this checks the file, if it is still open


def _rows(
    files: DatasetFiles, name: str, hints: RowHints, skip_file: Callable[[str], None]
) -> Generator[tuple[str, Any], None, None]:
    path = files.root + name
    if files.is_dump:
        yield path, dump_row(files.fs, path)
        return
    limit = ExpansionLimit(files.infos[name].get("size"))
    reader = FileReader(hints, limit, skip_file, isinstance(files.fs, LocalFileSystem))
    with _open_checked(files, name) as stream:
        for row in assemble(reader.rows(stream, path)):  # noqa: UP028 (`yield from` would pass _StopReading inside)
            yield row


@contextmanager
def _open_checked(files: DatasetFiles, name: str) -> Iterator[IO[bytes]]:
    """Open a file, and raise UserError afterwards if what was read of it is no longer there. It may have grown."""
    path = files.root + name
    with _open(files.fs, path) as stream:
        recorded = RecordedStream(stream)
        try:
            yield io.BufferedReader(recorded)
        except (_StopReading, UserError):  # a change may make a file look damaged
            _refuse_change(files, name, recorded, stream)
            raise
        _refuse_change(files, name, recorded, stream)


def _refuse_change(files: DatasetFiles, name: str, recorded: RecordedStream, stream: IO[bytes]) -> None:
    path = files.root + name
    if is_as_listed(files, name):
        return
    if isinstance(files.fs, LocalFileSystem):
        # The open file is still the one that was read, even if another now has its name.
        same = recorded.matches(stream)
    else:
        with _open(files.fs, path) as reopened:
            same = recorded.matches(reopened)
    # Half a line of JSON is counted as a bad row. Half a line of CSV would pass for a whole one.
    if not same or (recorded.ended_mid_line and is_csv(name)):
        raise UserError(
            f"{path} was written to while it was read, so no row was stored. Run again when it is complete. "
            "A program that replaces the file should write it under a hidden name first, and then rename it."
        )


def is_as_listed(files: DatasetFiles, name: str) -> bool:
    """Return whether the file's size, time and other markers are still those that the listing gave."""
    if files.on_hub:  # it is read at one commit
        return True
    path = files.root + name
    listed = files.infos[name]
    try:
        files.fs.invalidate_cache(path)
        now = files.fs.info(path)
    except Exception:  # every file system has errors of its own
        return False
    # A listing and a request for one file need not give the same markers.
    return all(listed[key] == now[key] for key in CHANGE_MARKERS if key in listed and key in now)


def _open(fs: Any, path: str) -> IO[bytes]:
    try:
        return fs.open(path, "rb", **CACHE_OPTIONS)
    except Exception as error:  # every file system has errors of its own
        raise UserError(f"cannot open {path}: {first_line(error)}") from None
