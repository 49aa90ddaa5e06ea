"""Sort a source's rows into those that are sealed already and new ones, and seal the new ones into chunks.

A chunk's digest and its rows' numbers never change, since all later results go by them. A row that is removed for
good leaves a hole, and a chunk that the store has lost is written again from its roster.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from hs_assets.conversations import catalog, chunks
from hs_assets.conversations.catalog import Chunk, ChunkPointer, RowKeys, row_keys_of
from hs_assets.conversations.conversation import Conversation, to_json
from hs_assets.conversations.source import Source
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError

MAX_CHUNK_CHARACTERS = 32 << 20


class RowIndex:
    """Every row ever sealed for a dataset, and the new ones, indexed on disk."""

    def __init__(self, source: Source, store: Store, index: sqlite3.Connection) -> None:
        self.source, self.store, self.index = source, store, index
        index.executescript("""
            CREATE TABLE sealed (chunk TEXT, row INT, key TEXT, present INT, PRIMARY KEY (chunk, row)) WITHOUT ROWID;
            CREATE INDEX by_key ON sealed (key);
            CREATE TABLE queued (key TEXT, id TEXT, row TEXT);
            CREATE TABLE recovered (chunk TEXT, row INT, text TEXT, PRIMARY KEY (chunk, row));
        """)
        self.digests = catalog.chunk_digests(store, source.id)
        last = catalog.last_snapshot(source, store)
        for chunk in last.chunks if last else ():
            if chunk.key not in self.digests:
                self._seal(chunk.key, chunk.digest)
        self.size = max(map(int, self.digests), default=-1) + 1
        self.lost: set[str] = set()
        for key, digest in self.digests.items():
            if digest:
                self._enter(key, row_keys_of(store, digest), present=False)
                self.lost |= set() if chunks.conversations_artifact(store, digest).committed() else {key}

    def add(self, conversation: Conversation) -> None:
        place = self._mark_present(conversation.key)
        if not place or place[0] in self.lost:
            self._hold(place, chunks.to_row(conversation))

    def _mark_present(self, key: str) -> tuple[str, int] | None:
        """The chunk and the number of a row that is sealed already. If two chunks hold it, the first counts."""
        first = "SELECT chunk, row FROM sealed WHERE key = ? ORDER BY chunk LIMIT 1"
        if place := self.index.execute(first, [key]).fetchone():
            self.index.execute("UPDATE sealed SET present = 1 WHERE chunk = ? AND row = ?", place)
        return place

    def _hold(self, place: tuple[str, int] | None, row: dict[str, Any]) -> None:
        if not place:
            self.index.execute("INSERT INTO queued VALUES (?, ?, ?)", [row["key"], row["id"], to_json(row)])
        elif place[0] in self.lost:
            self.index.execute("INSERT INTO recovered VALUES (?, ?, ?)", [*place, to_json(row)])

    def rewrite_lost(self) -> None:
        """A lost chunk gets its rows back in their places, so that all that was made from it stays good."""
        snapshots = catalog.all_snapshots(self.store) if self.lost else {}
        snapshots.pop(catalog.snapshot_path(self.source), None)
        for key in sorted(self.lost):
            digest, found = self.digests[key], "SELECT row, text FROM recovered WHERE chunk = ?"
            if not (rows := {number: json.loads(text) for number, text in self.index.execute(found, [key])}):
                continue
            holes = set(self.absent(key))
            if any(c.digest == digest and holes - set(c.absent) for other in snapshots.values() for c in other.chunks):
                # Another recipe reads rows of it that this one does not, so it is that one's to rewrite.
                self.index.execute("DELETE FROM sealed WHERE chunk = ?", [key])
                for row in rows.values():
                    self._hold(self._mark_present(row["key"]), row)
                continue
            catalog.delete_rows(self.store, digest, holes)
            _write(self.store, digest, [rows.get(number, chunks.TOMBSTONE) for number in range(len(rows) + len(holes))])

    def absent(self, chunk: str) -> list[int]:
        return [row for (row,) in self.index.execute("SELECT row FROM sealed WHERE chunk = ? AND NOT present", [chunk])]

    def chunks_in_use(self) -> Iterator[Chunk]:
        used = "SELECT chunk, count(*) FROM sealed GROUP BY chunk HAVING max(present) ORDER BY chunk"
        for key, rows in self.index.execute(used).fetchall():
            yield Chunk(key=key, digest=self.digests[key], rows=rows, absent=self.absent(key))

    def adopt_stored(self) -> None:
        """Give a new dataset the stored chunks that are mostly its rows, so that a renamed file keeps its states."""
        if any(self.digests.values()) or not (stored := self.store.names(chunks.FOLDER)):
            return
        self.index.execute("CREATE INDEX queued_by_key ON queued (key)")
        found = [((min(places), -len(places)), digest) for digest in stored if (places := self._queued_in(digest))]
        for _, digest in sorted(found):
            if places := self._queued_in(digest):  # the chunks before it may have taken its rows
                self._number(digest, row_keys_of(self.store, digest))
                self._take(places)

    def seal_queued(self) -> None:
        while rows := self._next_queued():
            digest = hashlib.blake2b(digest_size=10)
            for row in rows.values():
                digest.update(f"{row['key']}{len(row['id'])}:{row['id']}".encode())
            keys = [row["key"] for row in rows.values()]
            while row_keys_of(self.store, digest.hexdigest()) not in ([], keys):  # these rows once, but now with holes
                digest.update(b"again")
            self.store.publish(catalog.roster_path(digest.hexdigest()), RowKeys(keys=keys))
            self._number(digest.hexdigest(), keys, present=True)
            _write(self.store, digest.hexdigest(), list(rows.values()))
            self.index.execute("DELETE FROM queued WHERE rowid <= ?", [max(rows)])

    def _queued_in(self, digest: str) -> dict[int, str]:
        """The keys of a stored chunk's queued rows, by their place in the queue, if it is worth adopting."""
        try:
            identities = catalog.identities_of(self.store, digest)
            kept = set(row_keys_of(self.store, digest)) - {""}
        except UserError:  # another dataset's trouble is no reason to stop
            return {}
        identities = [(key, name) for key, name in identities if key in kept]
        places = {}
        for key, name in identities:
            for place, own in self.index.execute("SELECT rowid, id FROM queued WHERE key = ?", [key]):
                if own != name:
                    return {}
                places[place] = key
        return places if 2 * len(places) > len(identities) else {}

    def _take(self, places: dict[int, str]) -> None:
        for place, key in places.items():
            self._mark_present(key)
            self.index.execute("DELETE FROM queued WHERE rowid = ?", [place])

    def _next_queued(self) -> dict[int, dict[str, Any]]:
        rows, size = {}, 0
        query = "SELECT rowid, row FROM queued ORDER BY rowid LIMIT ?"
        for place, row in self.index.execute(query, [min(self.source.settings.chunk_rows, 2**62)]):
            rows[place] = json.loads(row)
            size += len(row)
            if size >= MAX_CHUNK_CHARACTERS:
                break
        return rows

    def _number(self, digest: str, keys: list[str], present: bool = False) -> None:
        self._seal(key := f"{self.size:06d}", digest)
        self.size += 1
        self._enter(key, keys, present)

    def _seal(self, key: str, digest: str) -> None:
        # Publishing the number only if it is free keeps a dataset to one writer, on any store.
        if self.store.publish(catalog.seal_path(self.source.id, key), ChunkPointer(digest=digest)).digest != digest:
            raise UserError(f"Another run is reading dataset '{self.source.label}'. Run again when it has finished.")
        self.digests[key] = digest

    def _enter(self, chunk: str, keys: list[str], present: bool) -> None:
        self.index.executemany(
            "INSERT INTO sealed VALUES (?, ?, ?, ?)", ((chunk, row, key, present) for row, key in enumerate(keys))
        )


def _write(store: Store, digest: str, rows: list[dict[str, Any]]) -> None:
    if not (artifact := chunks.conversations_artifact(store, digest)).committed():
        chunks.write_conversations(artifact, rows)
