"""A dataset's files, and the usable conversations in them."""

import glob
import os
import posixpath
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import fsspec

from hs_assets.conversations.containers import READERS, Rows, read_rows, suffix
from hs_assets.conversations.conversation import Account, Conversation, Unusable
from hs_assets.conversations.shapes import UNKNOWN_COLUMNS, to_conversation
from hs_assets.errors import UserError, first_line
from hs_assets.recipe import DatasetSettings
from hs_assets.store.fingerprints import fingerprint

DUPLICATE = "duplicate"
ROWS_TO_RECOGNISE = 1000


@dataclass(frozen=True)
class Source:
    label: str
    settings: DatasetSettings
    location: str  # settings.path, made absolute

    @property
    def id(self) -> str:
        """Names the pool of chunks that the rows go into. It depends on the recipe's text alone."""
        path = self.settings.path
        written = path.rstrip("/") if "://" in path else os.path.normpath(path)
        return fingerprint(written, self.settings.columns.model_dump(exclude_none=True))

    def signature(self) -> str:
        """Changes when a file is added, removed or written to. Reads none of them."""
        marks = ("size", "mtime", "ino", "ETag", "LastModified", "generation", "created")
        files = self._files()[1]
        return fingerprint([[posixpath.basename(name), *(str(files[name].get(m)) for m in marks)] for name in files])

    def conversations(self, account: Account) -> Iterator[Conversation]:
        """The usable rows in order, each once. Every row read is entered in `account`."""
        with closing(sqlite3.connect("")) as seen:  # an unnamed database lives on disk and leaves nothing behind
            seen.execute("CREATE TABLE seen (key TEXT PRIMARY KEY) WITHOUT ROWID")
            for place, row in islice(self._rows(), self.settings.limit):
                account.read += 1
                try:
                    conversation = to_conversation(row, self.settings.columns)
                    if not seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", [conversation.key]).rowcount:
                        raise Unusable(DUPLICATE)
                except Unusable as problem:
                    account.drop(problem.reason, f"{place} ({problem.detail})" if problem.detail else place)
                    if account.dropped.get(UNKNOWN_COLUMNS) == account.read == ROWS_TO_RECOGNISE:
                        break
                else:
                    yield conversation
        if not account.kept:
            raise self._nothing_usable(account)

    def _rows(self) -> Rows:
        fs, files = self._files()
        for name in files:
            try:
                stream = fs.open(name, "rb")
            except OSError as error:
                raise UserError(f"Dataset '{self.label}': cannot open {name}: {first_line(error)}") from None
            with stream:
                yield from ((f"{name}, {place}", row) for place, row in read_rows(stream, name))

    def _files(self) -> tuple[Any, dict[str, dict[str, Any]]]:
        try:
            fs, path = fsspec.url_to_fs(self.location, skip_instance_cache=True)
            if fs.isfile(path):
                found = {path: fs.info(path)}
            else:
                pattern = glob.has_magic(path) and not fs.isdir(path)
                names = fs.glob(path) if pattern else fs.find(path)
                base = posixpath.dirname(path) if pattern else path
                hidden = ("/.", "/_")
                found = {
                    name: fs.info(name)
                    for name in sorted(names)
                    if suffix(name) in READERS and not any(mark in name.removeprefix(base) for mark in hidden)
                }
        except (OSError, ImportError, ValueError) as error:
            raise UserError(f"Dataset '{self.label}': cannot list {self.location}: {first_line(error)}") from None
        kinds = ", ".join(READERS)
        if not found:
            problem = f"holds no {kinds} file" if fs.exists(path) else "does not exist"
            raise UserError(
                f"Dataset '{self.label}': {self.location} {problem}. "
                f"Mend datasets.{self.label}.path, which is relative to the recipe, or mount its volume."
            )
        if suffix(next(iter(found))) not in READERS:
            raise UserError(f"Dataset '{self.label}': cannot read {self.location}. Save it as one of: {kinds}.")
        return fs, found

    def _nothing_usable(self, account: Account) -> UserError:
        if UNKNOWN_COLUMNS in account.dropped:
            wanted = self.settings.columns.model_dump(exclude_none=True)
            problem = (
                f"the columns {wanted} are not among those" if wanted else "cannot tell the turns from the columns"
            )
            return UserError(
                f"Dataset '{self.label}': {problem} of {account.examples[UNKNOWN_COLUMNS][0]}. Name them under "
                f"datasets.{self.label}, as `columns: {{user: ..., assistant: ...}}` or `columns: {{messages: ...}}`."
            )
        return UserError(
            f"Dataset '{self.label}' has no usable row in {self.location}: {account.explain() or 'it is empty'}. "
            "A row needs at least a user turn."
        )
