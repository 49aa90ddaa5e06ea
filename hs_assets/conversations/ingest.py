"""Read what has changed in a source, store its new rows, and record which of the stored rows it holds today."""

import logging
import math
from contextlib import suppress

import numpy as np

from hs_assets.conversations import chunks
from hs_assets.conversations.catalog import Chunk, Snapshot, file_index_path, last_snapshot, snapshot_path
from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.file_index import FileIndex, FileRows, reader_hash
from hs_assets.conversations.folder_rows import FolderRows
from hs_assets.conversations.readers import hub
from hs_assets.conversations.readers.files import DatasetFiles
from hs_assets.conversations.row_index import NOWHERE, RowIndex, first_position
from hs_assets.conversations.scratch import scratch_database
from hs_assets.conversations.source import Source
from hs_assets.store import paths
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.leases import lease
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress


class _RowsNotStored(Exception):
    """A file that was not read again has rows that are wanted, and that the store lacks."""


def ingest(source: Source, store: Store, progress: Progress) -> Snapshot:
    """Store the source's new rows in chunks, and return its snapshot. A file that has not changed is not read."""
    files = None if source.location.startswith(hub.PREFIX) else source.list_files()
    signature = files.signature() if files else source.signature()
    if snapshot := current_snapshot(source, store, signature):
        return snapshot
    files = files or source.list_files()
    with lease(store):
        with suppress(_RowsNotStored):
            return _ingest_files(source, files, signature, store, progress, may_reuse=True)
        return _ingest_files(source, files, signature, store, progress, may_reuse=False)


def current_snapshot(source: Source, store: Store, signature: str | None = None) -> Snapshot | None:
    """Return the last snapshot, or None if the files have changed since then or the store has lost part of it."""
    snapshot = last_snapshot(source, store)
    if not snapshot or snapshot.signature != (signature or source.signature()):
        return None

    def is_committed(chunk: Chunk) -> bool:
        return bool(chunks.conversations_artifact(store, chunk.digest).committed())

    if not all(store.each(is_committed, snapshot.chunks)):
        return None
    pointers = set(store.names(paths.chunk_pointer.folder(source.id)))
    return snapshot if all(f"{chunk.key}.json" in pointers for chunk in snapshot.chunks) else None


def _ingest_files(
    source: Source, files: DatasetFiles, signature: str, store: Store, progress: Progress, may_reuse: bool
) -> Snapshot:
    limit = source.settings.limit
    progress.start(f"reading {source.label}", limit and limit * source.samples, "rows")
    index_path = file_index_path(snapshot_path(source))
    with scratch_database() as database:
        index = RowIndex(source, store, database)
        last = store.read(index_path, FileIndex)
        if last and any(index.digests.get(chunk) not in (digest, "") for chunk, digest in last.digests.items()):
            last = None  # the store has lost the chunks that it refers to
        before = last.file_rows() if last else []
        has_same_reader = bool(last and last.reader == reader_hash())
        may_reuse = may_reuse and has_same_reader and bool(last and last.root == fingerprint(files.root))

        rows = FolderRows(source, files, before if may_reuse else [], index, database, progress)
        index.find_queued()
        wanted = rows.references[rows.is_inside]
        if index.lacks_any(wanted):
            raise _RowsNotStored
        stats = rows.checked_stats()
        if stats.unread_files:
            logging.getLogger(__name__).warning("Dataset '%s': %s", source.label, stats.explain_unread())
        if snapshot := last_snapshot(source, store):
            lost = _count_lost(source, snapshot, before, rows, index)
            # Another release may have read the same records as other rows, so then only fewer records show a loss.
            lost = lost if has_same_reader else min(lost, snapshot.account.read - stats.read)
            _refuse_large_loss(source, stats, snapshot, lost)

        in_use = index.store_rows(wanted)
        positions = np.maximum(index.resolved(rows.references), NOWHERE)
    # The index goes first, so that it never quotes a row of which the snapshot says that it is gone.
    store.replace(index_path, FileIndex.of(files.root, index.digests, rows.files, positions))
    snapshot = Snapshot(signature=signature, account=stats, chunks=in_use, sealed=index.next_number)
    store.replace(snapshot_path(source), snapshot)
    return snapshot


def _count_lost(source: Source, last: Snapshot, before: list[FileRows], now: FolderRows, index: RowIndex) -> int:
    """Return how many of the last snapshot's rows no file has any more. With a window, rotation is no loss."""
    held = [first_position(chunk.key) + np.delete(np.arange(chunk.rows), chunk.absent) for chunk in last.chunks]
    positions = _concatenated(held)
    lost = positions[~np.isin(positions, index.resolved(now.references))]
    if not (before and len(lost)):
        return len(lost)
    # A file that is as it was has lost nothing, although its requests become other rows when their results arrive.
    markers = {file.entry.markers for file in now.files} - {""}
    lost = lost[~np.isin(lost, _concatenated([file.references for file in before if file.entry.markers in markers]))]
    if source.settings.window:
        lost = lost[np.isin(lost, _not_rotated_away(before, now))]
    return len(lost)


def _not_rotated_away(before: list[FileRows], now: FolderRows) -> np.ndarray:
    """Return the positions of the earlier rows whose loss rotation would not explain.

    Rotation takes the oldest rows: those that are older than all that is left in the window, or in their own folder.
    """
    oldest: dict[str, float] = {}
    for file in now.files:
        if len(file.times):
            oldest[file.entry.folder] = min(file.times.min(), oldest.get(file.entry.folder, math.inf))
    start = now.times[now.is_inside].min()
    return np.concatenate(
        [file.references[file.times >= max(start, oldest.get(file.entry.folder, 0))] for file in before]
    )


def _concatenated(positions: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *positions])


def _refuse_large_loss(source: Source, stats: DropStats, last: Snapshot, lost: int) -> None:
    if stats.read // source.samples == source.settings.limit:  # the recipe asked for no more rows
        return
    if lost > source.settings.max_lost * last.account.kept:
        rotation = "" if source.settings.window else f" For logs that are rotated, set datasets.{source.label}.window."
        raise UserError(
            f"Dataset '{source.label}' has lost {lost} of its {last.account.kept} rows since the last run, as it "
            f"would if part of {source.location} were not mounted. Nothing was changed. Bring the rows back or, "
            f"if they were meant to go, set datasets.{source.label}.max_lost: 1.{rotation}"
        )
