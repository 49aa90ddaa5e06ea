"""Sort a source's rows into those that a chunk already holds and new ones, and write the new ones into chunks.

A chunk's digest and the numbers of its rows never change, since all later results refer to them. A row that is deleted
for good leaves a tombstone, and a chunk that the store has lost is written again from its list of row keys.
A row is stored a second time if `limit` leaves little of its chunk, since the stages compute whole chunks.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

import numpy as np

from hs_assets.conversations import catalog, chunks
from hs_assets.conversations.catalog import Chunk, ChunkPointer, RowKeys, Snapshot, row_keys_of
from hs_assets.conversations.computed import ComputedChunks
from hs_assets.conversations.conversation import Conversation, to_json
from hs_assets.conversations.queue_order import QueueOrder
from hs_assets.conversations.source import Source
from hs_assets.store import paths
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError

MAX_CHUNK_CHARACTERS = 32 << 20
ROW_BITS = 32
NOWHERE = 0  # the position of a row that no chunk holds
QUEUE = """
    CREATE TABLE queued (number INTEGER PRIMARY KEY, key TEXT UNIQUE, id TEXT, messages TEXT, tools TEXT, tokens TEXT)
"""

Row = dict[str, Any]  # as `chunks.to_row` returns it


def first_position(chunk: str) -> int:
    """Return the position of a chunk's first row. A position is one number that names a chunk and a row in it."""
    return (int(chunk) + 1) << ROW_BITS


class RowIndex:
    """Finds the rows that have been read among a dataset's chunks, and stores those that are not there.

    Its methods take arrays of references. A reference is a position, or minus the number of a row in the queue.
    """

    def __init__(self, source: Source, store: Store, database: sqlite3.Connection) -> None:
        self._source = source
        self._store = store
        self._database = database
        database.execute(QUEUE)
        self._order = QueueOrder(database)
        self.digests = catalog.chunk_digests(store, source.id)  # empty where gc has removed the chunk
        self._computed = ComputedChunks(store)
        last = catalog.last_snapshot(source, store)
        self._restore_pointers(last.chunks if last else [])
        # A row that several chunks have is taken from one of these, so that its results stay in use.
        if last:
            self._preferred = {chunk.key for chunk in last.chunks}
        else:
            self._preferred = {chunk for chunk, digest in self.digests.items() if digest and digest in self._computed}
        self._passed_over: set[str] = set()
        self.next_number = max(map(int, self.digests), default=-1) + 1
        self._sizes: dict[str, int] = {}  # the number of rows in each chunk
        self._lost: set[str] = set()
        self._void: list[int] = []  # the positions of deleted rows, and of rows that an earlier chunk has too
        self._queued = 0
        # By the number of a queued row:
        self._positions = np.zeros(1, np.int64)
        self._is_kept = np.zeros(1, bool)

    def add(self, conversation: Conversation) -> tuple[int, bool]:
        """Queue a row that has been read. Return its reference, and whether the same row was queued before."""
        row = chunks.to_row(conversation)
        tokens = "" if row["input_ids"] is None else to_json([row["input_ids"], row["loss_mask"]])
        values = [self._queued + 1, row["key"], row["id"], row["messages"], row["tools"], tokens]
        if not self._database.execute("INSERT OR IGNORE INTO queued VALUES (?, ?, ?, ?, ?, ?)", values).rowcount:
            return -self._database.execute("SELECT number FROM queued WHERE key = ?", [row["key"]]).fetchone()[0], True
        self._queued += 1
        self._order.add(self._queued, conversation)
        return -self._queued, False

    def find_queued(self) -> None:
        """Give each queued row its position in the first chunk that has it. Call it when every row has been added."""
        self._positions = np.zeros(self._queued + 1, np.int64)
        for chunk in sorted(self.digests.keys() - self._passed_over, key=lambda key: (key not in self._preferred, key)):
            if digest := self.digests[chunk]:
                self._find_in(chunk, row_keys_of(self._store, digest))
                if not chunks.conversations_artifact(self._store, digest).committed():
                    self._lost.add(chunk)

    def resolved(self, references: np.ndarray) -> np.ndarray:
        """Return the references with the position of each queued row that has one. Equal rows then have equal ones."""
        positions = self._positions[np.maximum(-references, 0)]
        return np.where(positions == NOWHERE, references, positions)

    def lacks_any(self, references: np.ndarray) -> bool:
        """Return whether any of these rows is neither queued nor in the store."""
        positions = references[references >= 0]
        sound = [first_position(chunk) >> ROW_BITS for chunk in self._sizes.keys() - self._lost]
        return not np.isin(positions >> ROW_BITS, sound).all() or bool(np.isin(positions, self._void).any())

    def store_rows(self, references: np.ndarray) -> list[Chunk]:
        """See to it that a chunk holds each of these rows, and return the chunks that do."""
        self._is_kept = np.zeros(self._queued + 1, bool)
        self._is_kept[-references[references < 0]] = True
        self._pass_over_sparse()
        self._rewrite_lost()
        self._adopt_stored()
        self._write_queued()
        positions = np.sort(self.resolved(references))
        in_use = []
        for chunk, size in sorted(self._sizes.items()):
            first = first_position(chunk)
            start, end = np.searchsorted(positions, [first, first + size])
            if start < end:
                is_absent = np.ones(size, bool)
                is_absent[positions[start:end] - first] = False
                absent = np.flatnonzero(is_absent).tolist()
                in_use.append(Chunk(key=chunk, digest=self.digests[chunk], rows=size, absent=absent))
        return in_use

    def _restore_pointers(self, known: list[Chunk]) -> None:
        """Publish again the pointers of these chunks that the store has lost."""
        for chunk in known:
            if chunk.key not in self.digests:
                self._publish_pointer(chunk.key, chunk.digest)

    def _find_in(self, chunk: str, keys: list[str]) -> None:
        """Give their positions to the queued rows that a chunk with these keys has."""
        first = first_position(chunk)
        self._sizes[chunk] = len(keys)
        if "" in keys:
            self._void += (first + row for row, key in enumerate(keys) if not key)
        query = "SELECT listed.key, number FROM json_each(?) AS listed CROSS JOIN queued ON queued.key = listed.value"
        for row, number in self._database.execute(query, [to_json(keys)]):
            if self._positions[number] == NOWHERE:
                self._positions[number] = first + row
            else:
                self._void.append(first + row)

    def _is_new(self, number: int) -> bool:
        """Return whether a queued row is to be stored, and has no chunk yet."""
        return bool(self._is_kept[number] and self._positions[number] == NOWHERE)

    def _queued_row(self, number: int) -> tuple[Row, int]:
        """Return a queued row, and its size in characters."""
        query = "SELECT key, id, messages, tools, tokens FROM queued WHERE number = ?"
        *texts, tokens = self._database.execute(query, [number]).fetchone()
        values = [*texts, *(json.loads(tokens) if tokens else (None, None))]
        return dict(zip(chunks.COLUMNS, values, strict=True)), sum(map(len, texts)) + len(tokens)

    def _pass_over_sparse(self) -> None:
        """Give up the chunks that are yet to be computed, and of which `limit` leaves less than half.

        Their rows then count as new. Without a limit, a file may not have been read again, so its rows are not queued.
        """
        while self._source.settings.limit and (sparse := set(filter(self._is_sparse, self._sizes))):
            self._passed_over |= sparse
            self.find_queued()

    def _is_sparse(self, chunk: str) -> bool:
        """Return whether computing the chunk would spend more on unwanted rows than on wanted ones."""
        digest = self.digests[chunk]
        wanted = len(self._kept_in(chunk))
        if not 0 < 2 * wanted < self._sizes[chunk] or digest in self._computed:
            return False
        return 2 * wanted < sum(map(bool, row_keys_of(self._store, digest)))  # an erased row costs nothing

    def _kept_in(self, chunk: str) -> dict[int, int]:
        """Return the numbers of the queued rows that are to be stored and that the chunk has, by their rows in it."""
        offsets = self._positions - first_position(chunk)
        numbers = np.flatnonzero(self._is_kept & (offsets >= 0) & (offsets < self._sizes[chunk]))
        return dict(zip(offsets[numbers].tolist(), numbers.tolist(), strict=True))

    def _rewrite_lost(self) -> None:
        """Write lost chunks again with each row in its old position, so that what was made from them stays valid."""
        if not self._lost:
            return
        others = catalog.all_snapshots(self._store)
        others.pop(catalog.snapshot_path(self._source), None)
        for chunk in sorted(self._lost):
            if not self._rewrite(chunk, list(others.values())):
                self._passed_over.add(chunk)
                self.find_queued()

    def _rewrite(self, chunk: str, other_snapshots: list[Snapshot]) -> bool:
        """Write a lost chunk again. Returns False if another recipe reads rows of it that this one lacks."""
        size = self._sizes[chunk]
        rows = {row: self._queued_row(number)[0] for row, number in self._kept_in(chunk).items()}
        if not rows:
            return True
        digest = self.digests[chunk]
        absent = set(range(size)) - rows.keys()
        other_uses = [use for snapshot in other_snapshots for use in snapshot.chunks if use.digest == digest]
        if any(absent - set(use.absent) for use in other_uses):
            return False
        catalog.delete_rows(self._store, digest, absent)
        self._write(digest, [rows.get(row, chunks.TOMBSTONE) for row in range(size)])
        return True

    def _adopt_stored(self) -> None:
        """Give a new dataset the stored chunks that are mostly its rows, so that a renamed file keeps its states."""
        if any(self.digests.values()):
            return
        stored = self._store.names(paths.conversations.folder())
        # Chunks are tried in the order of the source, and the larger first.
        candidates = [(min(rows), -len(rows), digest) for digest in stored if (rows := self._adoptable_rows(digest))]
        for _, _, digest in sorted(candidates):
            if self._adoptable_rows(digest):  # the chunks before it may have taken its rows
                self._find_in(self._append_chunk(digest), row_keys_of(self._store, digest))

    def _adoptable_rows(self, digest: str) -> list[int]:
        """Return the numbers of the new rows that a stored chunk has, or nothing if it is not worth adopting.

        It is worth adopting if over half of its rows are new ones, each with the id that it has in the chunk. With
        `redact` all must be: the others may be unredacted, and later stages would copy them.
        """
        try:
            identities = catalog.identities_of(self._store, digest)
            live_keys = set(row_keys_of(self._store, digest)) - {""}
        except UserError:  # damage in another dataset is no reason to stop
            return []
        numbers = []
        for key, stored_id in identities:
            queued = self._database.execute("SELECT number, id FROM queued WHERE key = ?", [key]).fetchone()
            if key in live_keys and queued and self._is_new(queued[0]):
                if queued[1] != stored_id:
                    return []
                numbers.append(queued[0])
        needed = sum(bool(key) for key, _ in identities) if self._source.settings.redact else len(live_keys) // 2 + 1
        return numbers if len(numbers) >= needed else []

    def _write_queued(self) -> None:
        """Write the new rows into new chunks."""
        numbers = filter(self._is_new, self._order.numbers())
        while queued := self._next_chunk_of_queue(numbers):
            rows = list(queued.values())
            digest = self._new_digest(rows)
            self._store.publish(paths.row_keys(digest), RowKeys(keys=[row["key"] for row in rows]))
            chunk = self._append_chunk(digest)
            self._write(digest, rows)
            self._sizes[chunk] = len(rows)
            self._positions[list(queued)] = first_position(chunk) + np.arange(len(rows))

    def _next_chunk_of_queue(self, numbers: Iterator[int]) -> dict[int, Row]:
        """Return as many of the next queued rows as make a chunk, by their numbers."""
        rows = {}
        characters = 0
        for number in numbers:
            rows[number], size = self._queued_row(number)
            characters += size
            if len(rows) == self._source.settings.chunk_rows or characters >= MAX_CHUNK_CHARACTERS:
                break
        return rows

    def _new_digest(self, rows: list[Row]) -> str:
        """Return a hash of the rows' keys and ids. It differs from that of a chunk from which some were deleted."""
        digest = hashlib.blake2b(digest_size=10)
        for row in rows:
            digest.update(f"{row['key']}{len(row['id'])}:{row['id']}".encode())
        keys = [row["key"] for row in rows]
        while row_keys_of(self._store, digest.hexdigest()) not in ([], keys):
            digest.update(b"again")
        return digest.hexdigest()

    def _append_chunk(self, digest: str) -> str:
        """Give a chunk the dataset's next number, and return that as its key."""
        chunk = f"{self.next_number:06d}"
        self._publish_pointer(chunk, digest)
        self.next_number += 1
        return chunk

    def _publish_pointer(self, chunk: str, digest: str) -> None:
        # A number is published only if it is free, which keeps a dataset to one writer on any store.
        published = self._store.publish(paths.chunk_pointer(self._source.id, chunk), ChunkPointer(digest=digest))
        if published.digest != digest:
            raise UserError(f"Another run is reading dataset '{self._source.label}'. Run again when it has finished.")
        self.digests[chunk] = digest

    def _write(self, digest: str, rows: list[Row]) -> None:
        artifact = chunks.conversations_artifact(self._store, digest)
        if not artifact.committed():
            chunks.write_conversations(artifact, rows)
