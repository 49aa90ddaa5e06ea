"""Read a source that has changed, store its new rows, and record which of the stored rows it holds today."""

import logging

from hs_assets.conversations import chunks
from hs_assets.conversations.catalog import Chunk, Snapshot, last_snapshot, snapshot_path
from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.row_index import RowIndex
from hs_assets.conversations.scratch import scratch_database
from hs_assets.conversations.source import Source
from hs_assets.store import paths
from hs_assets.store.leases import lease
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress


def ingest(source: Source, store: Store, progress: Progress) -> Snapshot:
    """Store the source's new rows in chunks, and return its snapshot. A source that has not changed is not read."""
    if snapshot := current_snapshot(source, store):
        return snapshot
    signature = source.signature()
    stats = DropStats()
    progress.start(f"reading {source.label}", source.settings.limit, "rows")
    with lease(store), scratch_database() as database:
        index = RowIndex(source, store, database)
        for conversation in source.conversations(stats):
            index.add(conversation)
            progress.advance(1)
        if stats.unread_files:
            logging.getLogger(__name__).warning("Dataset '%s': %s", source.label, stats.explain_unread())
        _refuse_large_loss(source, stats, last_snapshot(source, store), index)
        index.rewrite_lost()
        index.adopt_stored()
        index.write_queued()
        in_use = list(index.chunks_in_use())
        snapshot = Snapshot(signature=signature, account=stats, chunks=in_use, sealed=index.next_number)
        store.replace(snapshot_path(source), snapshot)
    return snapshot


def current_snapshot(source: Source, store: Store) -> Snapshot | None:
    """Return the last snapshot, or None if the files have changed since then or the store has lost part of it."""
    snapshot = last_snapshot(source, store)
    if not snapshot or snapshot.signature != source.signature():
        return None

    def is_committed(chunk: Chunk) -> bool:
        return bool(chunks.conversations_artifact(store, chunk.digest).committed())

    if not all(store.each(is_committed, snapshot.chunks)):
        return None
    pointers = set(store.names(paths.chunk_pointer.folder(source.id)))
    return snapshot if all(f"{chunk.key}.json" in pointers for chunk in snapshot.chunks) else None


def _refuse_large_loss(source: Source, stats: DropStats, last: Snapshot | None, index: RowIndex) -> None:
    if not last or stats.read == source.settings.limit:  # a limit that is reached is all that the recipe asked for
        return
    lost = sum(len(set(index.absent_rows(chunk.key)) - set(chunk.absent)) for chunk in last.chunks)
    if lost > source.settings.max_lost * last.account.kept:
        raise UserError(
            f"Dataset '{source.label}' has lost {lost} of its {last.account.kept} rows since the last run, as it "
            f"would if part of {source.location} were not mounted. Nothing was changed. Bring the rows back or, "
            f"if they were meant to go, set datasets.{source.label}.max_lost: 1."
        )
