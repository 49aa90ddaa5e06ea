"""Keeps the finished rows of a chunk of answers until its commit, so that an interrupted run resumes from them."""

import sqlite3
import time
import uuid

from pydantic import BaseModel

from hs_assets.conversations.conversation import Message
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Record

SAVE_SECONDS = 5.0
SAVE_BYTES = 16 << 20


class FinishedRow(BaseModel):
    """A rewritten conversation, or the reason why it was dropped."""

    messages: list[Message] = []
    tokens: int = 0
    truncated: bool = False
    drop: dict[str, str] | None = None


class _SavedRows(Record):
    """Finished rows of a chunk that is not committed yet. They lie in its folder, which its commit clears."""

    rows: dict[int, FinishedRow]


class Journal:
    """A chunk's finished rows: on local disk to be put in order, and in the store to outlive this process."""

    def __init__(self, out: Artifact) -> None:
        self._store = out.store
        self._folder = f"{out.path}/{paths.SAVED}"
        self._table = sqlite3.connect("")  # a temporary file
        self._unsaved: dict[int, FinishedRow] = {}
        self._unsaved_bytes = 0
        self._saved_at = time.monotonic()
        self.resumed_tokens = 0  # that earlier runs generated
        self._table.execute("CREATE TABLE done (number INTEGER PRIMARY KEY, row TEXT)")
        for name in self._store.names(self._folder):
            if name.endswith(".json") and (saved := self._store.read(f"{self._folder}/{name}", _SavedRows)):
                for number, row in saved.rows.items():
                    self._insert(number, row)
                    self.resumed_tokens += row.tokens

    def get(self, number: int) -> FinishedRow | None:
        found = self._table.execute("SELECT row FROM done WHERE number = ?", [number]).fetchone()
        return FinishedRow.model_validate_json(found[0]) if found else None

    def add(self, number: int, row: FinishedRow) -> None:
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

    def close(self) -> None:
        """Remove the local table."""
        self._table.close()

    def _insert(self, number: int, row: FinishedRow) -> int:
        """Put a row in the local table, unless it is there already, and return its size."""
        text = row.model_dump_json()
        self._table.execute("INSERT OR IGNORE INTO done VALUES (?, ?)", [number, text])
        return len(text)
