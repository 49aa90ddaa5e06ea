"""Join requests and results that are logged apart and share an id, in any order and in any files."""

import json
import posixpath
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.batch import Half, joined

AMBIGUOUS_ID = "id of several calls"
# Every batch may use the same ids. So an id is matched within a file, then within a folder, and then anywhere.
SCOPES: tuple[Callable[[str], str], ...] = (lambda file: file, posixpath.dirname, lambda file: "")


class _Held(NamedTuple):
    number: int  # in the order of reading
    file: str
    is_request: bool


class Joiner:
    """Holds halves of calls in a scratch database until every file has been read."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript("""
            CREATE TABLE halves (id TEXT, file TEXT, is_request INT, record TEXT);
            CREATE TABLE calls (first INTEGER PRIMARY KEY, result INT, is_ambiguous INT);
        """)

    def hold(self, half: Half, file: str, place: str, record: Any) -> None:
        # JSON in ASCII can hold the bad bytes of a name or a row, which SQLite's text cannot.
        values = [json.dumps(half.id), json.dumps(file), half.is_request, json.dumps([place, record], default=str)]
        self._database.execute("INSERT INTO halves VALUES (?, ?, ?, ?)", values)

    def records(self) -> Iterator[tuple[str, str, Any]]:
        """Yield each joined call and each half that has no partner, with its file and place, in the order of reading.

        A call belongs to the file of its request.
        """
        database = self._database
        halves = database.execute("SELECT id, rowid, file, is_request FROM halves ORDER BY id, rowid")
        for _, group in groupby(halves, key=lambda half: half[0]):
            held = [_Held(number, json.loads(file), is_request) for _, number, file, is_request in group]
            database.executemany("INSERT INTO calls VALUES (?, ?, ?)", list(self._calls(held)))
        for first, result, is_ambiguous in database.execute("SELECT * FROM calls ORDER BY first"):
            file, place, record = self._load(first)
            if is_ambiguous:
                record = InvalidRow(AMBIGUOUS_ID, "put the files of each batch in a folder of their own")
            yield file, place, record if result is None else joined(record, self._load(result)[2])

    def _calls(self, halves: list[_Held]) -> Iterator[tuple[int, int | None, bool]]:
        """Yield, for the halves of one id, each call's first half, its result, and whether it is ambiguous."""
        for scope_of in SCOPES:
            scopes = defaultdict(list)
            for half in halves:
                scopes[scope_of(half.file)].append(half)
            halves = []
            for members in scopes.values():
                requests = [half.number for half in members if half.is_request]
                results = [half.number for half in members if not half.is_request]
                if not (requests and results):
                    halves += members
                elif self._are_alike(requests) and self._are_alike(results):  # a file may have been copied
                    yield from ((request, results[0], False) for request in requests)
                else:
                    yield from ((half.number, None, True) for half in members)
        yield from ((half.number, None, False) for half in halves)

    def _are_alike(self, numbers: list[int]) -> bool:
        return all(self._load(other)[2] == self._load(numbers[0])[2] for other in numbers[1:])

    def _load(self, number: int) -> tuple[str, str, Any]:
        file, text = self._database.execute("SELECT file, record FROM halves WHERE rowid = ?", [number]).fetchone()
        place, record = json.loads(text)
        return json.loads(file), place, record
