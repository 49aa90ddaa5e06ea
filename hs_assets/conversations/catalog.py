"""The records that say which chunks a dataset has, which rows each holds, and which of those its source still has."""

import re

from pydantic import BaseModel

from hs_assets.conversations import chunks
from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.source import Source
from hs_assets.store import paths
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Damaged, Record, Store


class ChunkPointer(Record):
    """Gives a chunk its number in a dataset."""

    digest: str  # empty once gc has removed the chunk


class RowKeys(Record):
    """Lists the rows of a chunk. A deleted row has an empty key."""

    keys: list[str]


class Chunk(BaseModel):
    key: str  # its number in the dataset, which is its partition key
    digest: str  # a hash of its rows. Later stages store their results under it, whichever dataset asks.
    rows: int
    absent: list[int]  # the numbers of the rows that the source no longer has


class Snapshot(Record):
    """The source as the last ingest saw it."""

    signature: str
    account: DropStats
    chunks: list[Chunk]
    sealed: int = 0  # how many chunk numbers the dataset had given out


def last_snapshot(source: Source, store: Store) -> Snapshot | None:
    return store.read(snapshot_path(source), Snapshot)


def all_snapshots(store: Store) -> dict[str, Snapshot]:
    """Return the snapshots of every dataset, by their paths in the store."""
    snapshots = {}
    for dataset in store.names(paths.snapshot.folder()):
        folder = paths.snapshot.folder(dataset)
        for name in store.names(folder):
            path = f"{folder}/{name}"
            if re.fullmatch(r"[0-9a-f]+\.json", name) and (snapshot := store.read(path, Snapshot)):
                snapshots[path] = snapshot
    return snapshots


def digest_of(source: Source, store: Store, key: str) -> str:
    """Return the digest of the dataset's chunk with this number, or raise Damaged."""
    pointer = store.read(paths.chunk_pointer(source.id, key), ChunkPointer)
    if pointer and pointer.digest:
        return pointer.digest
    raise Damaged(f"Dataset '{source.label}' has no chunk {key} in this store. Materialize its source first.")


def chunk_digests(store: Store, dataset: str) -> dict[str, str]:
    """Return the digest of each chunk of a dataset, by the chunk's key."""
    names = store.names(paths.chunk_pointer.folder(dataset))
    keys = [name.removesuffix(".json") for name in names if re.fullmatch(r"[0-9]+\.json", name)]
    pointers = store.each(lambda key: store.read(paths.chunk_pointer(dataset, key), ChunkPointer), keys)
    return {key: pointer.digest for key, pointer in zip(keys, pointers, strict=True) if pointer}


def row_keys_of(store: Store, digest: str) -> list[str]:
    """Return the keys of a chunk's rows, or nothing if no trace of it is left. A lost list is stored again."""
    if stored := store.read(paths.row_keys(digest), RowKeys):
        return stored.keys
    keys = [key for key, _ in identities_of(store, digest)]
    if not keys:
        return []
    return store.publish(paths.row_keys(digest), RowKeys(keys=keys)).keys


def delete_rows(store: Store, digest: str, rows: set[int]) -> None:
    """Remove these rows from the chunk's list of keys. If one of them returns to a source, it counts as new."""
    keys = row_keys_of(store, digest)
    if keys and any(keys[row] for row in rows):
        remaining = ["" if row in rows else key for row, key in enumerate(keys)]
        store.replace(paths.row_keys(digest), RowKeys(keys=remaining))


def identities_of(store: Store, digest: str) -> list[tuple[str, str]]:
    """Return the key and the id of each row of a chunk, or nothing if the chunk is lost or damaged."""
    try:
        return chunks.read_identities(chunks.conversations_artifact(store, digest))
    except Damaged:
        return []


def snapshot_path(source: Source) -> str:
    # Two projects or folders may write one relative path for different files. They share chunks, but no snapshot.
    return paths.snapshot(source.id, fingerprint(source.place, source.settings.limit))


def file_index_path(snapshot: str) -> str:
    """Return the store path of the file index that goes with the snapshot at this path."""
    return paths.file_index(fingerprint(snapshot))
