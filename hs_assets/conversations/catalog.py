"""The records that say which chunks a dataset has, which rows each holds, and which of those its source still has."""

import re

from pydantic import BaseModel

from hs_assets.conversations import chunks
from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.source import Source
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Damaged, Record, Store


class ChunkPointer(Record):
    """Gives a chunk its number in a dataset."""

    digest: str


class RowKeys(Record):
    """Which rows a chunk holds."""

    keys: list[str]


class Chunk(BaseModel):
    key: str  # its partition
    digest: str  # of its rows. Later stages store their results under it, whichever dataset asks.
    rows: int
    absent: list[int]


class Snapshot(Record):
    """The source as the last ingest saw it."""

    signature: str
    account: DropStats
    chunks: list[Chunk]
    sealed: int = 0


def last_snapshot(source: Source, store: Store) -> Snapshot | None:
    return store.read(snapshot_path(source), Snapshot)


def all_snapshots(store: Store) -> dict[str, Snapshot]:
    """Of every dataset, by their store paths."""
    folders = [f"datasets/{dataset}/snapshots" for dataset in store.names("datasets")]
    paths = [f"{own}/{name}" for own in folders for name in store.names(own) if re.fullmatch(r"[0-9a-f]+\.json", name)]
    return {path: snapshot for path in paths if (snapshot := store.read(path, Snapshot))}


def digest_of(source: Source, store: Store, key: str) -> str:
    """What the dataset's chunk of that number holds."""
    if (seal := store.read(seal_path(source.id, key), ChunkPointer)) and seal.digest:
        return seal.digest
    raise Damaged(f"Dataset '{source.label}' has no chunk {key} in this store. Materialize its source first.")


def chunk_digests(store: Store, dataset: str) -> dict[str, str]:
    """Each chunk's digest, by its key."""
    names = store.names(f"datasets/{dataset}/chunks")
    keys = [name.removesuffix(".json") for name in names if re.fullmatch(r"[0-9]+\.json", name)]
    seals = store.each(lambda key: store.read(seal_path(dataset, key), ChunkPointer), keys)
    return {key: seal.digest for key, seal in zip(keys, seals, strict=True) if seal}


def row_keys_of(store: Store, digest: str) -> list[str]:
    """Empty for a chunk of which nothing is left."""
    if roster := store.read(roster_path(digest), RowKeys):
        return roster.keys
    if not (keys := [key for key, _ in identities_of(store, digest)]):
        return []
    return store.publish(roster_path(digest), RowKeys(keys=keys)).keys


def delete_rows(store: Store, digest: str, rows: set[int]) -> None:
    """From now on these rows are not the chunk's. One that comes back to a source is new."""
    if (keys := row_keys_of(store, digest)) and any(keys[row] for row in rows):
        store.replace(roster_path(digest), RowKeys(keys=["" if row in rows else key for row, key in enumerate(keys)]))


def identities_of(store: Store, digest: str) -> list[tuple[str, str]]:
    """Each row's key and id. Empty for a chunk that is lost or damaged."""
    try:
        return chunks.read_identities(chunks.conversations_artifact(store, digest))
    except Damaged:
        return []


def seal_path(dataset: str, key: str) -> str:
    return f"datasets/{dataset}/chunks/{key}.json"


def roster_path(digest: str) -> str:
    return f"rosters/{digest}.json"


def snapshot_path(source: Source) -> str:
    # Two projects or folders may write one relative path for different files. They share the pool, not this.
    return f"datasets/{source.id}/snapshots/{fingerprint(source.place, source.settings.limit)}.json"
