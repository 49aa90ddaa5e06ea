"""Seal a source's new rows into append-only chunks, and record which stored rows it holds today.

A chunk's digest and its rows' numbers never change, since all later results go by them. A row that is removed for
good leaves a hole, and a chunk that the store has lost is written again from its roster.
"""

import hashlib
import json
import os
import re
import sqlite3
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from hs_assets.conversations import chunks
from hs_assets.conversations.conversation import Account, Conversation, to_json
from hs_assets.conversations.scratch import scratch_database
from hs_assets.conversations.source import Source
from hs_assets.errors import UserError
from hs_assets.progress import Progress
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.leases import lease
from hs_assets.store.store import Damaged, Record, Store, home

MAX_CHUNK_CHARACTERS = 32 << 20
HOLE = chunks.to_row(Conversation("", [])) | {"key": ""}


class Seal(Record):
    """Gives a chunk its number in a dataset."""

    digest: str  # empty once `gc` has deleted the chunk


class Roster(Record):
    """Which rows a chunk holds."""

    keys: list[str]  # empty for a hole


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
    sealed: int = 0  # chunks that the dataset had. A later one may be an unfinished ingest's.


def last_snapshot(source: Source, store: Store) -> Snapshot | None:
    return store.read(snapshot_path(source), Snapshot)


def current_snapshot(source: Source, store: Store) -> Snapshot | None:
    """The last snapshot, unless the files have changed since or one of its chunks is gone."""
    snapshot = last_snapshot(source, store)
    if not snapshot or snapshot.signature != source.signature():
        return None
    whole = all(store.each(lambda c: chunks.conversations_artifact(store, c.digest).committed(), snapshot.chunks))
    whole = whole and {f"{c.key}.json" for c in snapshot.chunks} <= set(store.names(f"datasets/{source.id}/chunks"))
    return snapshot if whole else None


def digest_of(source: Source, store: Store, key: str) -> str:
    """What the dataset's chunk of that number holds."""
    if (seal := store.read(seal_path(source.id, key), Seal)) and seal.digest:
        return seal.digest
    raise Damaged(f"Dataset '{source.label}' has no chunk {key} in this store. Materialize its source first.")


def ingest(source: Source, store: Store, progress: Progress) -> Snapshot:
    if snapshot := current_snapshot(source, store):
        return snapshot
    signature, account = source.signature(), Account()
    progress.start(f"reading {source.label}", source.settings.limit, "rows")
    with lease(store), scratch_database() as index:
        pool = _Pool(source, store, index)
        for conversation in source.conversations(account):
            pool.add(conversation)
            progress.advance(1)
        _refuse_large_loss(source, account, last_snapshot(source, store), pool)
        pool.rewrite_lost()
        pool.adopt_stored()
        pool.seal_queued()
        snapshot = Snapshot(signature=signature, account=account, chunks=list(pool.chunks_in_use()), sealed=pool.size)
        store.replace(snapshot_path(source), snapshot)
    return snapshot


def is_hole(row: Conversation) -> bool:
    return not row.messages and row.input_ids is None


def seals_of(store: Store, dataset: str) -> dict[str, str]:
    """Each chunk's digest, by its key."""
    names = store.names(f"datasets/{dataset}/chunks")
    keys = [name.removesuffix(".json") for name in names if re.fullmatch(r"[0-9]+\.json", name)]
    seals = store.each(lambda key: store.read(seal_path(dataset, key), Seal), keys)
    return {key: seal.digest for key, seal in zip(keys, seals, strict=True) if seal}


def all_snapshots(store: Store) -> dict[str, Snapshot]:
    """Of every dataset, by their store paths."""
    folders = [f"datasets/{dataset}/snapshots" for dataset in store.names("datasets")]
    paths = [f"{own}/{name}" for own in folders for name in store.names(own) if re.fullmatch(r"[0-9a-f]+\.json", name)]
    return {path: snapshot for path in paths if (snapshot := store.read(path, Snapshot))}


def roster_of(store: Store, digest: str) -> list[str]:
    """Empty for a chunk of which nothing is left."""
    if roster := store.read(roster_path(digest), Roster):
        return roster.keys
    if not (keys := [key for key, _ in _identities(store, digest)]):
        return []
    return store.publish(roster_path(digest), Roster(keys=keys)).keys


def strike_off(store: Store, digest: str, rows: set[int]) -> None:
    """From now on these rows are not the chunk's. One that comes back to a source is new."""
    if (keys := roster_of(store, digest)) and any(keys[row] for row in rows):
        store.replace(roster_path(digest), Roster(keys=["" if row in rows else key for row, key in enumerate(keys)]))


def seal_path(dataset: str, key: str) -> str:
    return f"datasets/{dataset}/chunks/{key}.json"


def roster_path(digest: str) -> str:
    return f"rosters/{digest}.json"


def snapshot_path(source: Source) -> str:
    # Recipes in two folders may write one relative path for different files. They share the pool, not this.
    place = source.location if "://" in source.location else os.path.relpath(source.location, home())
    return f"datasets/{source.id}/snapshots/{fingerprint(place, source.settings.limit)}.json"


def _write(store: Store, digest: str, rows: list[dict[str, Any]]) -> None:
    if not (artifact := chunks.conversations_artifact(store, digest)).committed():
        chunks.write_conversations(artifact, rows)


def _identities(store: Store, digest: str) -> list[tuple[str, str]]:
    try:
        return chunks.read_identities(chunks.conversations_artifact(store, digest))
    except Damaged:
        return []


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
        index.executescript("""
            CREATE TABLE sealed (chunk TEXT, row INT, key TEXT, present INT, PRIMARY KEY (chunk, row)) WITHOUT ROWID;
            CREATE INDEX by_key ON sealed (key);
            CREATE TABLE queued (key TEXT, id TEXT, row TEXT);
            CREATE TABLE recovered (chunk TEXT, row INT, text TEXT, PRIMARY KEY (chunk, row));
        """)
        self.digests = seals_of(store, source.id)
        last = last_snapshot(source, store)
        for chunk in last.chunks if last else ():
            if chunk.key not in self.digests:
                self._seal(chunk.key, chunk.digest)
        self.size = max(map(int, self.digests), default=-1) + 1
        self.lost: set[str] = set()
        for key, digest in self.digests.items():
            if digest:
                self._enter(key, roster_of(store, digest), present=False)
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
        snapshots = all_snapshots(self.store) if self.lost else {}
        snapshots.pop(snapshot_path(self.source), None)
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
            strike_off(self.store, digest, holes)
            _write(self.store, digest, [rows.get(number, HOLE) for number in range(len(rows) + len(holes))])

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
                self._number(digest, roster_of(self.store, digest))
                self._take(places)

    def seal_queued(self) -> None:
        while rows := self._next_queued():
            digest = hashlib.blake2b(digest_size=10)
            for row in rows.values():
                digest.update(f"{row['key']}{len(row['id'])}:{row['id']}".encode())
            keys = [row["key"] for row in rows.values()]
            while roster_of(self.store, digest.hexdigest()) not in ([], keys):  # these rows once, but now with holes
                digest.update(b"again")
            self.store.publish(roster_path(digest.hexdigest()), Roster(keys=keys))
            self._number(digest.hexdigest(), keys, present=True)
            _write(self.store, digest.hexdigest(), list(rows.values()))
            self.index.execute("DELETE FROM queued WHERE rowid <= ?", [max(rows)])

    def _queued_in(self, digest: str) -> dict[int, str]:
        """The keys of a stored chunk's queued rows, by their place in the queue, if it is worth adopting."""
        try:
            identities = _identities(self.store, digest)
            kept = set(roster_of(self.store, digest)) - {""}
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
        if self.store.publish(seal_path(self.source.id, key), Seal(digest=digest)).digest != digest:
            raise UserError(f"Another run is reading dataset '{self.source.label}'. Run again when it has finished.")
        self.digests[key] = digest

    def _enter(self, chunk: str, keys: list[str], present: bool) -> None:
        self.index.executemany(
            "INSERT INTO sealed VALUES (?, ?, ?, ?)", ((chunk, row, key, present) for row, key in enumerate(keys))
        )
