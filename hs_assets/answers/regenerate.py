"""A stored chunk of answers: the chunk of conversations, row for row, as the target would have had them."""

import sqlite3
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from hs_assets.answers.turns import Rewriter, Rewritten
from hs_assets.conversations.chunks import FILE, SCHEMA, TOMBSTONE, is_tombstone, read_conversations, to_row
from hs_assets.conversations.conversation import Conversation, InvalidRow, Message
from hs_assets.engines.generation import GenerationEngine, GenerationRequest, Reply
from hs_assets.store.artifacts import SAVED, Artifact, Manifest, Writer
from hs_assets.store.store import Record
from hs_assets.store.tables import write_table
from hs_assets.utils.progress import Progress

SAVE_SECONDS = 5.0
SAVE_BYTES = 16 << 20


class _Row(BaseModel):
    messages: list[Message] = []
    tokens: int = 0
    truncated: bool = False
    drop: dict[str, str] | None = None


class _Saved(Record):
    """Rows of a chunk that is not whole yet. They lie in its folder, which its commit clears."""

    rows: dict[int, _Row]


def regenerate(
    conversations: Artifact,
    out: Artifact,
    rewriter: Rewriter,
    backend: Callable[[], GenerationEngine],
    progress: Progress,
) -> Manifest:
    """`backend` is called only when there is something to ask."""
    with Writer(out) as writer, closing(sqlite3.connect("")) as table:
        journal = _Journal(out, table)
        flying: dict[int, tuple[Conversation, Generator[GenerationRequest, Reply, Rewritten]]] = {}

        def advance(number: int, reply: Any) -> None:
            row, turns = flying[number]
            try:
                request = turns.send(reply)
            except StopIteration as end:
                journal.add(number, _Row(**vars(end.value)))
            except InvalidRow as problem:
                example = problem.at(f"id {row.id:.80}")
                journal.add(number, _Row(drop={"reason": problem.reason, "example": example}))
            else:
                return backend().submit(number, request)
            del flying[number]
            progress.advance(1)

        def wait_for_fewer_than(limit: Callable[[], int]) -> None:
            while flying and len(flying) >= limit():
                for number, reply in backend().collect():
                    advance(number, reply)
                journal.save_if_due()

        try:
            for number, row in enumerate(read_conversations(conversations)):
                if is_tombstone(row) or journal.get(number):
                    progress.advance(1)
                    continue
                flying[number] = row, rewriter.rewrite(row)
                advance(number, None)
                wait_for_fewer_than(lambda: backend().concurrency)
            wait_for_fewer_than(lambda: 1)
        finally:
            journal.save()
        return _commit(writer, conversations, journal)


def read_answers(artifact: Artifact) -> Iterator[Conversation | None]:
    """None for a dropped row."""
    return (None if is_tombstone(row) else row for row in read_conversations(artifact))


def _commit(writer: Writer, conversations: Artifact, journal: "_Journal") -> Manifest:
    facts: dict[str, Any] = {"rows": 0, "tokens": 0, "drops": [], "truncated": [], "cut": []}

    def rows() -> Iterator[dict[str, Any]]:
        for number, row in enumerate(read_conversations(conversations)):
            if is_tombstone(row):
                yield TOMBSTONE
                continue
            done = journal.get(number)
            assert done
            facts["rows"] += not done.drop
            facts["tokens"] += done.tokens
            facts["drops"] += [{"row": number, **done.drop}] if done.drop else []
            facts["truncated"] += [number] * done.truncated
            facts["cut"] += [number for message in done.messages if message.get("cut")]  # once for each answer
            yield to_row(replace(row, messages=done.messages))

    write_table(writer, FILE, SCHEMA, rows())
    return writer.commit(**facts, resumed_tokens=journal.resumed_tokens)


class _Journal:
    """A chunk's finished rows: on local disk to be put in order, and in the store to outlive this process."""

    def __init__(self, out: Artifact, table: sqlite3.Connection) -> None:
        self._store, self._folder, self._table = out.store, f"{out.path}/{SAVED}", table
        self._unsaved: dict[int, _Row] = {}
        self._bytes, self._saved_at, self.resumed_tokens = 0, time.monotonic(), 0
        table.execute("CREATE TABLE done (number INTEGER PRIMARY KEY, row TEXT)")
        for name in self._store.names(self._folder):
            if name.endswith(".json") and (saved := self._store.read(f"{self._folder}/{name}", _Saved)):
                for number, row in saved.rows.items():
                    self._enter(number, row)
                    self.resumed_tokens += row.tokens

    def get(self, number: int) -> _Row | None:
        found = self._table.execute("SELECT row FROM done WHERE number = ?", [number]).fetchone()
        return _Row.model_validate_json(found[0]) if found else None

    def add(self, number: int, row: _Row) -> None:
        self._bytes += self._enter(number, row)
        self._unsaved[number] = row
        self.save_if_due()

    def save_if_due(self) -> None:
        if self._bytes > SAVE_BYTES or time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            self._store.check_guards()
            self._store.replace(f"{self._folder}/{uuid.uuid4().hex}.json", _Saved(rows=self._unsaved))
        self._unsaved, self._bytes, self._saved_at = {}, 0, time.monotonic()

    def _enter(self, number: int, row: _Row) -> int:
        text = row.model_dump_json()
        self._table.execute("INSERT OR IGNORE INTO done VALUES (?, ?)", [number, text])
        return len(text)
