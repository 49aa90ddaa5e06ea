"""Sort a source's rows into those that a chunk already holds and new ones, and write the new ones into chunks.

A chunk's digest and the numbers of its rows never change, since all later results refer to them. A row that is deleted
for good leaves a tombstone, and a chunk that the store has lost is written again from its list of row keys.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from hs_assets.conversations import catalog, chunks
from hs_assets.conversations.catalog import Chunk, ChunkPointer, RowKeys, Snapshot, row_keys_of
from hs_assets.conversations.conversation import Conversation, to_json
from hs_assets.conversations.source import Source
from hs_assets.store import paths
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError

MAX_CHUNK_CHARACTERS = 32 << 20

Row = dict[str, Any]  # as `chunks.to_row` returns it
Position = tuple[str, int]  # a chunk's key, and a row's number in that chunk

TABLES = """
    -- Every row that a chunk of the dataset holds. `present` says that the source still has it.
    CREATE TABLE stored (chunk TEXT, row INT, key TEXT, present INT, PRIMARY KEY (chunk, row)) WITHOUT ROWID;
    CREATE INDEX by_key ON stored (key);
    -- New rows, in the order of the source.
    CREATE TABLE queued (key TEXT, id TEXT, row TEXT);
    -- Rows of chunks that the store has lost.
    CREATE TABLE recovered (chunk TEXT, row INT, text TEXT, PRIMARY KEY (chunk, row));
"""


class RowIndex:
    """An index, on disk, of every row that was ever stored for a dataset, and of the new rows."""

    def __init__(self, source: Source, store: Store, database: sqlite3.Connection) -> None:
        self._source = source
        self._store = store
        self._database = database
        database.executescript(TABLES)
        self._digests = catalog.chunk_digests(store, source.id)
        self._restore_pointers()
        self.next_number = max(map(int, self._digests), default=-1) + 1
        self._lost: set[str] = set()
        for chunk, digest in self._digests.items():
            if not digest:  # gc has removed the chunk, and its number stays taken
                continue
            self._index_rows(chunk, row_keys_of(store, digest), present=False)
            if not chunks.conversations_artifact(store, digest).committed():
                self._lost.add(chunk)

    def add(self, conversation: Conversation) -> None:
        """Record that the source holds this row, and keep its text if no chunk in the store has it."""
        position = self._mark_present(conversation.key)
        if not position or position[0] in self._lost:
            self._keep_text(position, chunks.to_row(conversation))

    def rewrite_lost(self) -> None:
        """Write lost chunks again with each row in its old position, so that what was made from them stays valid."""
        if not self._lost:
            return
        others = catalog.all_snapshots(self._store)
        others.pop(catalog.snapshot_path(self._source), None)
        for chunk in sorted(self._lost):
            self._rewrite(chunk, list(others.values()))

    def adopt_stored(self) -> None:
        """Give a new dataset the stored chunks that are mostly its rows, so that a renamed file keeps its states."""
        if any(self._digests.values()):
            return
        stored = self._store.names(paths.conversations.folder())
        if not stored:
            return
        self._database.execute("CREATE INDEX queued_by_key ON queued (key)")
        # Chunks are tried in the order of the source, and the larger first.
        candidates = [(min(rows), -len(rows), digest) for digest in stored if (rows := self._adoptable_rows(digest))]
        for _, _, digest in sorted(candidates):
            if rows := self._adoptable_rows(digest):  # the chunks before it may have taken its rows
                self._append_chunk(digest, row_keys_of(self._store, digest), present=False)
                for rowid, key in rows.items():
                    self._mark_present(key)
                    self._database.execute("DELETE FROM queued WHERE rowid = ?", [rowid])

    def write_queued(self) -> None:
        """Write the new rows into new chunks."""
        while queued := self._next_chunk_of_queue():
            rows = list(queued.values())
            keys = [row["key"] for row in rows]
            digest = self._new_digest(rows)
            self._store.publish(paths.row_keys(digest), RowKeys(keys=keys))
            self._append_chunk(digest, keys, present=True)
            self._write(digest, rows)
            self._database.execute("DELETE FROM queued WHERE rowid <= ?", [max(queued)])

    def absent_rows(self, chunk: str) -> list[int]:
        """Return the numbers of a chunk's rows that the source no longer has."""
        query = "SELECT row FROM stored WHERE chunk = ? AND NOT present"
        return [row for (row,) in self._database.execute(query, [chunk])]

    def chunks_in_use(self) -> Iterator[Chunk]:
        """Yield the chunks of which the source still has at least one row."""
        query = "SELECT chunk, count(*) FROM stored GROUP BY chunk HAVING max(present) ORDER BY chunk"
        for chunk, rows in self._database.execute(query).fetchall():
            yield Chunk(key=chunk, digest=self._digests[chunk], rows=rows, absent=self.absent_rows(chunk))

    def _restore_pointers(self) -> None:
        """Publish again the chunk pointers that the last snapshot knows and the store has lost."""
        last = catalog.last_snapshot(self._source, self._store)
        if not last:
            return
        for chunk in last.chunks:
            if chunk.key not in self._digests:
                self._publish_pointer(chunk.key, chunk.digest)

    def _mark_present(self, key: str) -> Position | None:
        """Mark a stored row as present and return its position, or None for a new row. Its first chunk counts."""
        query = "SELECT chunk, row FROM stored WHERE key = ? ORDER BY chunk LIMIT 1"
        position = self._database.execute(query, [key]).fetchone()
        if position:
            self._database.execute("UPDATE stored SET present = 1 WHERE chunk = ? AND row = ?", position)
        return position

    def _keep_text(self, position: Position | None, row: Row) -> None:
        if not position:
            self._database.execute("INSERT INTO queued VALUES (?, ?, ?)", [row["key"], row["id"], to_json(row)])
        elif position[0] in self._lost:
            self._database.execute("INSERT INTO recovered VALUES (?, ?, ?)", [*position, to_json(row)])

    def _rewrite(self, chunk: str, other_snapshots: list[Snapshot]) -> None:
        query = "SELECT row, text FROM recovered WHERE chunk = ?"
        rows = {number: json.loads(text) for number, text in self._database.execute(query, [chunk])}
        if not rows:
            return
        digest = self._digests[chunk]
        absent = set(self.absent_rows(chunk))
        other_uses = [use for snapshot in other_snapshots for use in snapshot.chunks if use.digest == digest]
        if any(absent - set(use.absent) for use in other_uses):
            # Another recipe reads rows of the chunk that this one lacks, so only that recipe can rewrite it.
            self._database.execute("DELETE FROM stored WHERE chunk = ?", [chunk])
            for row in rows.values():
                self._keep_text(self._mark_present(row["key"]), row)
            return
        catalog.delete_rows(self._store, digest, absent)
        self._write(digest, [rows.get(number, chunks.TOMBSTONE) for number in range(len(rows) + len(absent))])

    def _adoptable_rows(self, digest: str) -> dict[int, str]:
        """Return the keys of a stored chunk's rows that are queued, by rowid, or nothing if it is not worth adopting.

        It is worth adopting if over half of its rows are queued, each with the id that it has in the chunk.
        """
        try:
            identities = catalog.identities_of(self._store, digest)
            live_keys = set(row_keys_of(self._store, digest)) - {""}
        except UserError:  # damage in another dataset is no reason to stop
            return {}
        identities = [(key, stored_id) for key, stored_id in identities if key in live_keys]
        queued = {}
        for key, stored_id in identities:
            for rowid, queued_id in self._database.execute("SELECT rowid, id FROM queued WHERE key = ?", [key]):
                if queued_id != stored_id:
                    return {}
                queued[rowid] = key
        return queued if 2 * len(queued) > len(identities) else {}

    def _next_chunk_of_queue(self) -> dict[int, Row]:
        """Return as many of the first queued rows as make a chunk, by rowid."""
        rows = {}
        characters = 0
        query = "SELECT rowid, row FROM queued ORDER BY rowid LIMIT ?"
        for rowid, text in self._database.execute(query, [min(self._source.settings.chunk_rows, 2**62)]):
            rows[rowid] = json.loads(text)
            characters += len(text)
            if characters >= MAX_CHUNK_CHARACTERS:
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

    def _append_chunk(self, digest: str, keys: list[str], present: bool) -> None:
        """Give a chunk the dataset's next number, and index its rows."""
        chunk = f"{self.next_number:06d}"
        self._publish_pointer(chunk, digest)
        self.next_number += 1
        self._index_rows(chunk, keys, present)

    def _publish_pointer(self, chunk: str, digest: str) -> None:
        # A number is published only if it is free, which keeps a dataset to one writer on any store.
        published = self._store.publish(paths.chunk_pointer(self._source.id, chunk), ChunkPointer(digest=digest))
        if published.digest != digest:
            raise UserError(f"Another run is reading dataset '{self._source.label}'. Run again when it has finished.")
        self._digests[chunk] = digest

    def _index_rows(self, chunk: str, keys: list[str], present: bool) -> None:
        values = ((chunk, row, key, present) for row, key in enumerate(keys))
        self._database.executemany("INSERT INTO stored VALUES (?, ?, ?, ?)", values)

    def _write(self, digest: str, rows: list[Row]) -> None:
        artifact = chunks.conversations_artifact(self._store, digest)
        if not artifact.committed():
            chunks.write_conversations(artifact, rows)
