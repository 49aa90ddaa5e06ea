"""Which rows a draft has been trained on, and so whether the next version can continue from it."""

from collections.abc import Iterable, Iterator, Mapping

from hs_assets.conversations.catalog import Chunk, row_keys_of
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


def plan_refresh(store: Store, asked: DraftSpec, lineage: list[DraftSpec], replay: float) -> Refresh | None:
    """Return how to continue from a parent that has the same settings, or None if training must start from scratch.

    `lineage` holds the parent and then its ancestors. A row is new unless one of them trained on it or held it out.
    """
    parent = lineage[0]
    draft = parent.draft(store)
    if not draft.is_whole() or _is_reweighted(asked, parent):
        return None
    seen = rows_seen_by(draft)
    known = _with_rows(seen, (chunk for spec in lineage for chunk in spec.chunks))
    new_rows = count_new_rows(store, asked, known)
    if new_rows > MAX_GROWTH * max(sum(mask.bit_count() for mask in seen.values()), count_rows(parent)):
        return None
    return Refresh(parent=draft.path, replay=replay, new_rows=new_rows)


def adds_too_few_rows(
    store: Store, asked: DraftSpec, newest: DraftSpec, released: DraftSpec | None, share: float
) -> bool:
    """Return whether all that `asked` adds to the newest version is fewer rows than `share` of the released one's."""
    if asked.config_hash != newest.config_hash or _is_reweighted(asked, newest) or not newest.draft(store).committed():
        return False
    return 0 < count_new_rows(store, asked, _with_rows({}, newest.chunks)) < share * count_rows(released or newest)


def count_rows(inputs: DraftSpec) -> int:
    """Return how many rows a version uses, for training and validation together."""
    return sum(chunk.rows - len(chunk.absent) for chunk in inputs.chunks)


def count_new_rows(store: Store, asked: DraftSpec, known: Mapping[str, int]) -> int:
    """Return how many of the rows of `asked` are not in `known`, which has a bit mask of rows for each chunk's digest.

    A known row that is now in another chunk, as after a change of `answers.samples`, is recognized by its key.
    """
    wanted = _with_rows({}, asked.chunks)
    added = _without_rows(wanted, known)
    count = sum(mask.bit_count() for mask in added.values())
    if count and (gone := set(_row_keys(store, _without_rows(known, wanted)))):
        count -= sum(key in gone for key in _row_keys(store, added))
    return count


def _with_rows(masks: Mapping[str, int], chunks: Iterable[Chunk]) -> dict[str, int]:
    """Return the bit masks with the present rows of these chunks added."""
    masks = dict(masks)
    for chunk in chunks:
        present = (1 << chunk.rows) - 1 - sum(1 << row for row in chunk.absent)
        masks[chunk.digest] = masks.get(chunk.digest, 0) | present
    return masks


def _without_rows(masks: Mapping[str, int], others: Mapping[str, int]) -> dict[str, int]:
    """Return the bit masks without the rows of `others`, and without the chunks that have none left."""
    return {digest: left for digest, mask in masks.items() if (left := mask & ~others.get(digest, 0))}


def _row_keys(store: Store, masks: Mapping[str, int]) -> Iterator[str]:
    """Yield the keys of those of these rows that have not been erased."""
    for digest, mask in masks.items():
        yield from (key for row, key in enumerate(row_keys_of(store, digest)) if key and mask >> row & 1)


def _is_reweighted(asked: DraftSpec, earlier: DraftSpec) -> bool:
    weights = {chunk.digest: chunk.weight for chunk in earlier.chunks}
    return any(weights.get(chunk.digest, chunk.weight) != chunk.weight for chunk in asked.chunks)
