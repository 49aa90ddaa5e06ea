"""Which rows a draft has been trained on, and so whether the next version can continue from it."""

from collections.abc import Mapping

from hs_assets.registry.versions import DraftSpec, Refresh
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Record, Store

SEEN_ROWS_FILE = "learnt.json"
MAX_GROWTH = 2  # times the rows that a parent has seen. With more new ones, a refresh saves nothing and learns less


class SeenRows(Record):
    """The rows that a draft or any of its ancestors was trained on."""

    chunks: dict[str, str]  # by digest: a hexadecimal number, whose bit n stands for row n


def rows_seen_by(draft: Artifact | None) -> dict[str, int]:
    """Return, by chunk digest, a bit mask of the rows that a draft has seen. It is empty for a draft from elsewhere."""
    if not draft or SEEN_ROWS_FILE not in draft.manifest().files:
        return {}
    record = SeenRows.model_validate_json(draft.read(SEEN_ROWS_FILE))
    return {digest: int(bits, 16) for digest, bits in record.chunks.items()}


def plan_refresh(
    store: Store, asked: DraftSpec, parent: DraftSpec, replay: float, contaminated: Mapping[str, list[int]]
) -> Refresh | None:
    """Return how to continue from a parent that has the same settings, or None if training must start from scratch.

    `contaminated` has, by digest, the rows that repeat an evaluation prompt. The parent must not have seen any.
    """
    draft = parent.draft(store)
    if not draft.is_whole() or _is_reweighted(asked, parent):
        return None
    seen = rows_seen_by(draft)
    if any(seen.get(digest, 0) & (1 << row) for digest, rows in contaminated.items() for row in rows):
        return None
    seen_rows = max(sum(mask.bit_count() for mask in seen.values()), count_rows(parent))
    if count_new_rows(asked, parent.leaving_out(())) > MAX_GROWTH * seen_rows:
        return None
    return Refresh(parent=draft.path, replay=replay, new_rows=count_new_rows(asked, parent))


def adds_too_few_rows(
    store: Store, asked: DraftSpec, newest: DraftSpec, released: DraftSpec | None, share: float
) -> bool:
    """Return whether all that `asked` adds to the newest version is fewer rows than `share` of the released one's."""
    if asked.config_hash != newest.config_hash or _is_reweighted(asked, newest) or not newest.draft(store).committed():
        return False
    return 0 < count_new_rows(asked, newest) < share * count_rows(released or newest)


def count_rows(inputs: DraftSpec) -> int:
    """Return how many rows a version uses, for training and validation together."""
    return sum(chunk.rows - len(chunk.absent) for chunk in inputs.chunks)


def count_new_rows(asked: DraftSpec, earlier: DraftSpec) -> int:
    """Return how many of the rows of `asked` the earlier version lacked."""
    lacked = {chunk.digest: chunk.absent for chunk in earlier.chunks}
    return sum(len(set(lacked.get(chunk.digest, range(chunk.rows))) - set(chunk.absent)) for chunk in asked.chunks)


def _is_reweighted(asked: DraftSpec, earlier: DraftSpec) -> bool:
    weights = {chunk.digest: chunk.weight for chunk in earlier.chunks}
    return any(weights.get(chunk.digest, chunk.weight) != chunk.weight for chunk in asked.chunks)
