"""Find the time of a row, and which rows lie in a dataset's `window`."""

import dataclasses
import json
import math
import sqlite3
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import numpy as np

from hs_assets.conversations.conversation import Conversation, DropStats
from hs_assets.conversations.record_fields import nested_fields
from hs_assets.recipe.data import SECONDS_IN

TOO_OLD = "older than `window`"
# Plain names, in the order of preference.
TIME_FIELDS = (
    *("timestamp", "@timestamp", "created_at", "createdat", "created", "create_time", "createtime"),
    *("start_time", "starttime", "started_at", "start_time_unix_nano", "starttimeunixnano", "timeunixnano"),
    *("request_time", "time", "ts", "datetime", "asctime", "date"),
)
FILE_TIMES = ("mtime", "LastModified", "last_modified", "updated", "created")
EARLIEST = datetime(2000, 1, 1, tzinfo=UTC).timestamp()  # a smaller number is a duration, or a placeholder


class Row(NamedTuple):
    """A usable row. It may yet turn out to be a duplicate, or to lie outside the window."""

    file: str  # its name in the listing
    place: str  # redacted, and so fit to be stored
    conversation: Conversation
    time: float  # NaN if the record states none, or the dataset has no window


def record_time(record: Any) -> float:
    """Return the time that a record states, in seconds since 1970, or NaN.

    A time over a day ahead does not count, since one wrong clock would push every other row out of the window.
    """
    latest = time.time() + SECONDS_IN["d"]
    for fields in nested_fields(record):
        for name in TIME_FIELDS:
            if name in fields and EARLIEST <= (seconds := _to_seconds(fields[name])) <= latest:
                return seconds
    return math.nan


def fill_times(times: np.ndarray, file_info: dict[str, Any]) -> np.ndarray:
    """Return the times of a file's rows. A row without one gets the newest in its file, or else the file's own."""
    is_missing = np.isnan(times)
    if not is_missing.all():
        return np.where(is_missing, np.nanmax(times), times)
    modified = (_to_seconds(file_info.get(name)) for name in FILE_TIMES)
    return np.full(len(times), next((seconds for seconds in modified if not math.isnan(seconds)), 0.0))


def in_window(times: np.ndarray, window: int | str | None) -> np.ndarray:
    """Return a mask of the rows in the window. Of rows with the same time, the one that was read later is the newer.

    An age counts back from the newest row and not from now, so that the same files always give the same rows.
    """
    if isinstance(window, str) and len(times):
        return times >= times.max() - float(window[:-1]) * SECONDS_IN[window[-1]]
    mask = np.ones(len(times), bool)
    if isinstance(window, int) and window < len(times):
        mask[np.argsort(times, kind="stable")[:-window]] = False
    return mask


def rows_in_window(
    rows: Iterable[Row], window: int | str, infos: dict[str, Any], database: sqlite3.Connection, stats: DropStats
) -> Iterator[Row]:
    """Yield the rows in the window, and count the others. All are first read into the scratch database."""
    database.execute("CREATE TABLE timed (file INT, row TEXT)")
    numbers = {name: number for number, name in enumerate(infos)}
    times = {name: array("d") for name in infos}
    for row in rows:
        times[row.file].append(row.time)
        conversation = [getattr(row.conversation, field.name) for field in dataclasses.fields(Conversation)]
        values = [numbers[row.file], json.dumps([row.file, row.place, conversation])]
        database.execute("INSERT INTO timed VALUES (?, ?)", values)
    filled = np.concatenate([fill_times(np.array(times[name]), info) for name, info in infos.items()])
    stored = database.execute("SELECT row FROM timed ORDER BY file, rowid")
    for (text,), seconds, is_inside in zip(stored, filled, in_window(filled, window), strict=True):
        file, place, conversation = json.loads(text)
        if is_inside:
            yield Row(file, place, Conversation(*conversation), seconds)
        else:
            stats.drop(TOO_OLD, place)


def _to_seconds(value: Any) -> float:
    """Return a date, an ISO 8601 text or a Unix time in any unit as seconds, or NaN. The default zone is UTC."""
    if isinstance(value, str | date):
        with suppress(ValueError, OverflowError):
            text = str(value).removesuffix(" UTC")
            if len(text) <= len("YYYYMMDD") or not text.isdigit():
                moment = datetime.fromisoformat(text)
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    with suppress(ValueError, TypeError, OverflowError):
        number = float(value)
        for per_second in (1, 1e3, 1e6, 1e9):
            if number / per_second < 1e11:
                return number / per_second
    return math.nan
