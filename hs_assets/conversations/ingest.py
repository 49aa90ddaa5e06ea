"""Seal a source's new rows into append-only chunks, and record which stored rows it holds today."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from hs_assets.conversations import chunks
from hs_assets.conversations.conversation import Account, to_json
from hs_assets.conversations.scratch import scratch_database
from hs_assets.conversations.source import Source
from hs_assets.errors import UserError
from hs_assets.progress import Progress
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Record, Store, home

MAX_CHUNK_CHARACTERS = 32 << 20


class Seal(Record):
    """Gives a chunk its number in a dataset."""

    digest: str


class Chunk(BaseModel):
    key: str  # its partition
    digest: str  # of its rows. Later stages store their results under it, whichever dataset asks.
    rows: int
    absent: list[int]  # rows that have left the source, or lie past the limit


class Snapshot(Record):
    """The source as the last ingest saw it."""

    signature: str
    account: Account
    chunks: list[Chunk]


def last_snapshot(source: Source, store: Store) -> Snapshot | None:
    return store.read(_snapshot_path(source), Snapshot)


def current_snapshot(source: Source, store: Store) -> Snapshot | None:
    """The last snapshot, unless the files have changed since or one of its chunks is gone."""
    snapshot = last_snapshot(source, store)
    if not snapshot or snapshot.signature != source.signature():
        return None
    whole = all(chunks.conversations_artifact(store, chunk.digest).committed() for chunk in snapshot.chunks)
    return snapshot if whole else None


def digest_of(source: Source, store: Store, key: str) -> str:
    """What the dataset's chunk of that number holds."""
    if seal := store.read(_seal_path(source, key), Seal):
        return seal.digest
    raise UserError(f"Dataset '{source.label}' has no chunk {key} in this store. Materialize its source first.")


def ingest(source: Source, store: Store, progress: Progress) -> Snapshot:
    if snapshot := current_snapshot(source, store):
        return snapshot
    signature, account = source.signature(), Account()
    progress.start(f"reading {source.label}", source.settings.limit, "rows")
    with scratch_database() as index:
        pool = _Pool(source, store, index)
        for conversation in source.conversations(account):
            if not pool.mark_present(conversation.key):
                pool.queue(chunks.to_row(conversation))
            progress.advance(1)
        _refuse_large_loss(source, account, last_snapshot(source, store), pool)
        pool.adopt_stored()
        pool.seal_queued()
        snapshot = Snapshot(signature=signature, account=account, chunks=list(pool.chunks_in_use()))
    store.replace(_snapshot_path(source), snapshot)
    return snapshot


def _seal_path(source: Source, key: str) -> str:
    return f"datasets/{source.id}/chunks/{key}.json"


def _snapshot_path(source: Source) -> str:
    # Recipes in two folders may write one relative path for different files. They share the pool, not this.
    place = source.location if "://" in source.location else os.path.relpath(source.location, home())
    return f"datasets/{source.id}/snapshots/{fingerprint(place, source.settings.limit)}.json"


def _refuse_large_loss(source: Source, account: Account, last: Snapshot | None, pool: "_Pool") -> None:
    if not last or account.read == source.settings.limit:  # a filled limit is all that the recipe asked for
        return
    lost = sum(len(set(pool.absent(chunk.key)) - set(chunk.absent)) for chunk in last.chunks)
    if lost > source.settings.max_lost * last.account.kept:
        raise UserError(
            f"Dataset '{source.label}' has lost {lost} of its {last.account.kept} rows since the last run, as it "
            f"would if part of {source.location} were not mounted. Nothing was changed. Bring the rows back or, "
            f"if they were meant to go, set datasets.{source.label}.max_lost: 1."
        )


class _Pool:
    """Every row ever sealed for a dataset, and the new ones, indexed on disk."""

    def __init__(self, source: Source, store: Store, index: sqlite3.Connection) -> None:
        self.source, self.store, self.index = source, store, index
        self.digests: dict[str, str] = {}
        index.executescript("""
            CREATE TABLE sealed (chunk TEXT, row INT, key TEXT, present INT, PRIMARY KEY (chunk, row)) WITHOUT ROWID;
            CREATE INDEX by_key ON sealed (key);
            CREATE TABLE queued (key TEXT, id TEXT, row TEXT);
        """)
        while seal := store.read(_seal_path(source, key := self._next_key()), Seal):
            self.digests[key] = seal.digest
            self._enter(key, [own for own, _ in self._identities(seal.digest)], present=False)

    def mark_present(self, key: str) -> bool:
        """Whether the row is sealed already. If two chunks hold it, the first counts."""
        first = "SELECT chunk, row FROM sealed WHERE key = ? ORDER BY chunk LIMIT 1"
        return bool(self.index.execute(f"UPDATE sealed SET present = 1 WHERE (chunk, row) = ({first})", [key]).rowcount)

    def queue(self, row: dict[str, Any]) -> None:
        self.index.execute("INSERT INTO queued VALUES (?, ?, ?)", [row["key"], row["id"], to_json(row)])

    def absent(self, chunk: str) -> list[int]:
        return [row for (row,) in self.index.execute("SELECT row FROM sealed WHERE chunk = ? AND NOT present", [chunk])]

    def chunks_in_use(self) -> Iterator[Chunk]:
        used = "SELECT chunk, count(*) FROM sealed GROUP BY chunk HAVING max(present) ORDER BY chunk"
        for key, rows in self.index.execute(used).fetchall():
            yield Chunk(key=key, digest=self.digests[key], rows=rows, absent=self.absent(key))

    def adopt_stored(self) -> None:
        """Give a new dataset the stored chunks that are mostly its rows, so that a renamed file keeps its states."""
        if self.digests or not (stored := self.store.names(chunks.FOLDER)):
            return
        self.index.execute("CREATE INDEX queued_by_key ON queued (key)")
        found = [((min(places), -len(places)), digest) for digest in stored if (places := self._queued_in(digest))]
        for _, digest in sorted(found):
            if places := self._queued_in(digest):  # the chunks before it may have taken its rows
                self._number(digest, [key for key, _ in self._identities(digest)])
                self._take(places)

    def seal_queued(self) -> None:
        while rows := self._next_queued():
            digest = hashlib.blake2b(digest_size=10)
            for row in rows.values():
                digest.update(f"{row['key']}{len(row['id'])}:{row['id']}".encode())
            artifact = chunks.conversations_artifact(self.store, digest.hexdigest())
            if not artifact.committed():
                chunks.write_conversations(artifact, list(rows.values()))
            self._number(digest.hexdigest(), [row["key"] for row in rows.values()], present=True)
            self.index.execute("DELETE FROM queued WHERE rowid <= ?", [max(rows)])

    def _identities(self, digest: str) -> list[tuple[str, str]]:
        """Empty for a deleted chunk, whose rows are simply new again."""
        artifact = chunks.conversations_artifact(self.store, digest)
        return chunks.read_identities(artifact) if artifact.committed() else []

    def _queued_in(self, digest: str) -> dict[int, str]:
        """The keys of a stored chunk's queued rows, by their place in the queue, if it is worth adopting."""
        try:
            identities = self._identities(digest)
        except UserError:  # another dataset's damage is no reason to stop
            return {}
        places = {}
        for key, name in identities:
            for place, own in self.index.execute("SELECT rowid, id FROM queued WHERE key = ?", [key]):
                if own != name:
                    return {}
                places[place] = key
        return places if 2 * len(places) > len(identities) else {}

    def _take(self, places: dict[int, str]) -> None:
        for place, key in places.items():
            self.mark_present(key)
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
        key = self._next_key()
        # Publishing the number only if it is free keeps a dataset to one writer, on any store.
        if self.store.publish(_seal_path(self.source, key), Seal(digest=digest)).digest != digest:
            raise UserError(f"Another run is reading dataset '{self.source.label}'. Run again when it has finished.")
        self.digests[key] = digest
        self._enter(key, keys, present)

    def _next_key(self) -> str:
        return f"{len(self.digests):06d}"

    def _enter(self, chunk: str, keys: list[str], present: bool) -> None:
        self.index.executemany(
            "INSERT INTO sealed VALUES (?, ?, ?, ?)", ((chunk, row, key, present) for row, key in enumerate(keys))
        )
