"""Writes a chunk of answers: a chunk of conversations, row for row, with the answers that the target generates."""

import sqlite3
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from hs_assets.answers.turns import Rewriter, Turns
from hs_assets.conversations.chunks import FILE, SCHEMA, TOMBSTONE, is_tombstone, read_conversations, to_row
from hs_assets.conversations.conversation import Conversation, InvalidRow, Message
from hs_assets.engines.generation import GenerationEngine
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.store.store import Record
from hs_assets.store.tables import write_table
from hs_assets.utils.progress import Progress

SAVE_SECONDS = 5.0
SAVE_BYTES = 16 << 20


class _FinishedRow(BaseModel):
    """A rewritten conversation, or the reason why it was dropped."""

    messages: list[Message] = []
    tokens: int = 0
    truncated: bool = False
    drop: dict[str, str] | None = None


class _SavedRows(Record):
    """Finished rows of a chunk that is not committed yet. They lie in its folder, which its commit clears."""

    rows: dict[int, _FinishedRow]


def regenerate(
    conversations: Artifact,
    out: Artifact,
    rewriter: Rewriter,
    engine: Callable[[], GenerationEngine],
    progress: Progress,
) -> Manifest:
    """Have the target answer a chunk of conversations, and commit the result. It resumes from rows that were saved.

    `engine` is called only when there is something to ask, and then every time, so it must cache its result.
    """
    with Writer(out) as writer, closing(sqlite3.connect("")) as table:
        journal = _Journal(out, table)
        in_flight = _RowsInFlight(engine, journal, progress)
        try:
            for number, row in enumerate(read_conversations(conversations)):
                if is_tombstone(row) or journal.get(number):
                    progress.advance(1)
                else:
                    in_flight.start(number, row, rewriter.rewrite(row))
                    in_flight.wait_for_room()
            in_flight.wait_for_all()
        finally:
            journal.save()
        return _commit(writer, conversations, journal)


def read_answers(artifact: Artifact) -> Iterator[Conversation | None]:
    """Yield each conversation of a chunk of answers, or None for a row that was dropped."""
    return (None if is_tombstone(row) else row for row in read_conversations(artifact))


class _RowsInFlight:
    """The conversations that the engine is answering, each with one request at a time, by their row numbers."""

    def __init__(self, engine: Callable[[], GenerationEngine], journal: "_Journal", progress: Progress) -> None:
        self._engine = engine
        self._journal = journal
        self._progress = progress
        self._rows: dict[int, tuple[Conversation, Turns]] = {}

    def start(self, number: int, row: Conversation, turns: Turns) -> None:
        self._rows[number] = row, turns
        self._advance(number, None)

    def wait_for_room(self) -> None:
        while self._rows and len(self._rows) >= self._engine().concurrency:
            self._collect()

    def wait_for_all(self) -> None:
        while self._rows:
            self._collect()

    def _collect(self) -> None:
        for number, reply in self._engine().collect():
            self._advance(number, reply)
        self._journal.save_if_due()

    def _advance(self, number: int, reply: Any) -> None:
        """Give a row its reply, or None at the start. Then submit its next request, or record it as finished."""
        row, turns = self._rows[number]
        try:
            request = turns.send(reply)
        except StopIteration as end:
            self._finish(number, _FinishedRow(**vars(end.value)))
        except InvalidRow as problem:
            example = problem.at(f"id {row.id:.80}")
            self._finish(number, _FinishedRow(drop={"reason": problem.reason, "example": example}))
        else:
            self._engine().submit(number, request)

    def _finish(self, number: int, row: _FinishedRow) -> None:
        self._journal.add(number, row)
        del self._rows[number]
        self._progress.advance(1)


def _commit(writer: Writer, conversations: Artifact, journal: "_Journal") -> Manifest:
    """Write the journal's rows in order, and publish the manifest with their counts."""
    facts: dict[str, Any] = {"rows": 0, "tokens": 0, "drops": [], "truncated": [], "cut": []}

    def rows() -> Iterator[dict[str, Any]]:
        for number, row in enumerate(read_conversations(conversations)):
            if is_tombstone(row):
                yield TOMBSTONE
                continue
            finished = journal.get(number)
            assert finished
            _count(facts, number, finished)
            yield to_row(replace(row, messages=finished.messages))

    write_table(writer, FILE, SCHEMA, rows())
    return writer.commit(**facts, resumed_tokens=journal.resumed_tokens)


def _count(facts: dict[str, Any], number: int, row: _FinishedRow) -> None:
    """Add one row to the counts of the manifest."""
    facts["tokens"] += row.tokens
    if row.drop:
        facts["drops"].append({"row": number, **row.drop})
    else:
        facts["rows"] += 1
    if row.truncated:
        facts["truncated"].append(number)
    facts["cut"] += [number for message in row.messages if message.get("cut")]  # once for each answer


class _Journal:
    """A chunk's finished rows: on local disk to be put in order, and in the store to outlive this process."""

    def __init__(self, out: Artifact, table: sqlite3.Connection) -> None:
        self._store = out.store
        self._folder = f"{out.path}/{paths.SAVED}"
        self._table = table
        self._unsaved: dict[int, _FinishedRow] = {}
        self._unsaved_bytes = 0
        self._saved_at = time.monotonic()
        self.resumed_tokens = 0  # that earlier runs generated
        table.execute("CREATE TABLE done (number INTEGER PRIMARY KEY, row TEXT)")
        for name in self._store.names(self._folder):
            if name.endswith(".json") and (saved := self._store.read(f"{self._folder}/{name}", _SavedRows)):
                for number, row in saved.rows.items():
                    self._insert(number, row)
                    self.resumed_tokens += row.tokens

    def get(self, number: int) -> _FinishedRow | None:
        found = self._table.execute("SELECT row FROM done WHERE number = ?", [number]).fetchone()
        return _FinishedRow.model_validate_json(found[0]) if found else None

    def add(self, number: int, row: _FinishedRow) -> None:
        self._unsaved_bytes += self._insert(number, row)
        self._unsaved[number] = row
        self.save_if_due()

    def save_if_due(self) -> None:
        if self._unsaved_bytes > SAVE_BYTES or time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            self._store.check_guards()
            self._store.replace(f"{self._folder}/{uuid.uuid4().hex}.json", _SavedRows(rows=self._unsaved))
        self._unsaved = {}
        self._unsaved_bytes = 0
        self._saved_at = time.monotonic()

    def _insert(self, number: int, row: _FinishedRow) -> int:
        """Put a row in the local table, unless it is there already, and return its size."""
        text = row.model_dump_json()
        self._table.execute("INSERT OR IGNORE INTO done VALUES (?, ?)", [number, text])
        return len(text)
