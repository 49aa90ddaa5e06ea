"""Read a source that has changed, and record which stored rows it holds today."""

import logging

from hs_assets.conversations import chunks
from hs_assets.conversations.catalog import Snapshot, last_snapshot, snapshot_path
from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.row_index import RowIndex
from hs_assets.conversations.scratch import scratch_database
from hs_assets.conversations.source import Source
from hs_assets.store.leases import lease
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress


def ingest(source: Source, store: Store, progress: Progress) -> Snapshot:
    if snapshot := current_snapshot(source, store):
        return snapshot
    signature, account = source.signature(), DropStats()
    progress.start(f"reading {source.label}", source.settings.limit, "rows")
    with lease(store), scratch_database() as index:
        pool = RowIndex(source, store, index)
        for conversation in source.conversations(account):
            pool.add(conversation)
            progress.advance(1)
        if account.unread_files:
            logging.getLogger(__name__).warning("Dataset '%s': %s", source.label, account.explain_unread())
        _refuse_large_loss(source, account, last_snapshot(source, store), pool)
        pool.rewrite_lost()
        pool.adopt_stored()
        pool.seal_queued()
        snapshot = Snapshot(signature=signature, account=account, chunks=list(pool.chunks_in_use()), sealed=pool.size)
        store.replace(snapshot_path(source), snapshot)
    return snapshot


def current_snapshot(source: Source, store: Store) -> Snapshot | None:
    """The last snapshot, unless the files have changed since or one of its chunks is gone."""
    snapshot = last_snapshot(source, store)
    if not snapshot or snapshot.signature != source.signature():
        return None
    whole = all(store.each(lambda c: chunks.conversations_artifact(store, c.digest).committed(), snapshot.chunks))
    whole = whole and {f"{c.key}.json" for c in snapshot.chunks} <= set(store.names(f"datasets/{source.id}/chunks"))
    return snapshot if whole else None


def _refuse_large_loss(source: Source, account: DropStats, last: Snapshot | None, pool: RowIndex) -> None:
    if not last or account.read == source.settings.limit:  # a filled limit is all that the recipe asked for
        return
    lost = sum(len(set(pool.absent(chunk.key)) - set(chunk.absent)) for chunk in last.chunks)
    if lost > source.settings.max_lost * last.account.kept:
        raise UserError(
            f"Dataset '{source.label}' has lost {lost} of its {last.account.kept} rows since the last run, as it "
            f"would if part of {source.location} were not mounted. Nothing was changed. Bring the rows back or, "
            f"if they were meant to go, set datasets.{source.label}.max_lost: 1."
        )
