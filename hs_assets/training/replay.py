"""What a draft has learnt, and so what is left for one that goes on from it. Importing this loads no torch."""

from collections.abc import Mapping

import numpy as np

from hs_assets.registry.versions import Inputs, Refresh
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Record, Store

LEARNT = "learnt.json"
RATE = 0.3  # of a first training's, which would shake up what the parent knows
FULL_RATE_STEPS = 200  # a shorter refresh has no time to settle again, and gets less
DWARFING = 2  # times the rows that a parent has learnt. With more new ones, a refresh saves nothing and learns less


class Learnt(Record):
    """The rows that a draft or any of its ancestors was trained on."""

    chunks: dict[str, str]  # by digest: a hexadecimal number, whose bit n stands for row n


def learnt_by(draft: Artifact | None) -> dict[str, int]:
    """Nothing is known of a draft from elsewhere."""
    if not draft or LEARNT not in draft.manifest().files:
        return {}
    return {digest: int(bits, 16) for digest, bits in Learnt.model_validate_json(draft.read(LEARNT)).chunks.items()}


def refresh_of(
    store: Store, asked: Inputs, parent: Inputs, replay: float, repeats: Mapping[str, list[int]]
) -> Refresh | None:
    """Return how to go on from a parent that has the same settings, or None if training must start from scratch.

    The parent must not have learnt any of `repeats`, the rows that repeat an evaluation prompt.
    """
    draft = parent.draft(store)
    if not draft.committed() or draft.losses() or _is_reweighted(asked, parent):
        return None
    learnt = learnt_by(draft)
    if any(learnt.get(chunk.digest, 0) >> row & 1 for chunk in asked.chunks for row in repeats[chunk.digest]):
        return None
    new_rows = count_new_rows(asked, parent)
    if new_rows > DWARFING * max(sum(rows.bit_count() for rows in learnt.values()), count_rows(parent)):
        return None
    return Refresh(parent=draft.path, replay=replay, new_rows=new_rows)


def is_trickle(store: Store, asked: Inputs, newest: Inputs, released: Inputs | None, share: float) -> bool:
    """Return whether all that `asked` adds to the newest version is fewer rows than `share` of the released one's."""
    if asked.terms != newest.terms or _is_reweighted(asked, newest) or not newest.draft(store).committed():
        return False
    return 0 < count_new_rows(asked, newest) < share * count_rows(released or newest)


def count_rows(inputs: Inputs) -> int:
    return sum(chunk.rows - len(chunk.absent) for chunk in inputs.chunks)


def count_new_rows(asked: Inputs, earlier: Inputs) -> int:
    """Return how many of the rows of `asked` the earlier version lacked."""
    lacked = {chunk.digest: chunk.absent for chunk in earlier.chunks}
    return sum(len(set(lacked.get(chunk.digest, range(chunk.rows))) - set(chunk.absent)) for chunk in asked.chunks)


def _is_reweighted(asked: Inputs, earlier: Inputs) -> bool:
    weights = {chunk.digest: chunk.weight for chunk in earlier.chunks}
    return any(weights.get(chunk.digest, chunk.weight) != chunk.weight for chunk in asked.chunks)


class Lesson:
    """A corpus's samples, as the draft that training starts from knows them."""

    def __init__(self, store: Store, inputs: Inputs, chunk_of: np.ndarray, rows: np.ndarray) -> None:
        """For each sample: its chunk's place in `inputs.chunks`, and its row there."""
        self._inputs, self.chunk_of, self.rows = inputs, chunk_of, rows
        self._starts = np.cumsum([0, *(chunk.rows for chunk in inputs.chunks)])
        self._places = self._starts[chunk_of] + rows
        self._learnt = learnt_by(inputs.origin(store))
        self.known = self.among(self._learnt)

    def among(self, learnt: dict[str, int]) -> np.ndarray:
        """For each sample, whether its row is one of these."""
        flags = [_flags(learnt.get(chunk.digest, 0), chunk.rows) for chunk in self._inputs.chunks]
        return np.concatenate(flags)[self._places]

    def keep_apart(self, usable: np.ndarray, held_out: np.ndarray, splits: np.ndarray) -> np.ndarray:
        """`held_out` without what an ancestor learnt. A row can change sides where rows are few or open alike."""
        unknown = ~self.known[usable]
        if (held_out & unknown).any():
            return held_out & unknown
        lowest = unknown & (splits == splits[unknown].min(initial=1))
        return lowest if lowest.any() and not lowest.all() else held_out

    def shares(self, training: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """What to multiply each training sample's weight by. `sizes` are their tokens times their weights."""
        known, refresh = self.known[training], self._inputs.refresh
        if not refresh or not known.any():
            return np.ones(len(training))
        # Each dataset gets an equal part of the replay, or a small one would be forgotten for a large one's sake.
        labels = np.unique([chunk.dataset for chunk in self._inputs.chunks], return_inverse=True)[1]
        datasets = labels[self.chunk_of[training]]
        old, left = np.bincount(datasets, sizes * known), refresh.replay * sizes[~known].sum()
        shares = np.ones(len(old))
        for place, dataset in enumerate(np.argsort(old)):
            if (part := left / (len(old) - place)) < old[dataset]:
                shares[dataset] = part / old[dataset]
            left -= shares[dataset] * old[dataset]
        return np.where(known, shares[datasets], 1)

    def rate(self, steps: int) -> float:
        """What to multiply the peak learning rate by."""
        return RATE * min(1, steps / FULL_RATE_STEPS) ** 0.5 if self._inputs.refresh else 1

    def write(self, writer: Writer, training: np.ndarray) -> None:
        flags, learnt = np.zeros(self._starts[-1], bool), dict(self._learnt)
        flags[self._places[training]] = True
        for chunk, own in zip(self._inputs.chunks, np.split(flags, self._starts[1:-1]), strict=True):
            bits = int.from_bytes(np.packbits(own, bitorder="little").tobytes(), "little")
            learnt[chunk.digest] = learnt.get(chunk.digest, 0) | bits
        record = Learnt(chunks={digest: f"{bits:x}" for digest, bits in sorted(learnt.items())})
        writer.write(LEARNT, record.model_dump_json().encode())


def _flags(bits: int, count: int) -> np.ndarray:
    packed = np.frombuffer(bits.to_bytes(count // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").astype(bool)
