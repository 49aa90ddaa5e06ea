"""What a draft has learnt, and so what is left for one that goes on from it. Importing this loads no torch."""

import numpy as np

from hs_assets.registry.refresh import SEEN_ROWS_FILE, SeenRows, rows_seen_by
from hs_assets.registry.versions import DraftSpec
from hs_assets.store.artifacts import Writer
from hs_assets.store.store import Store

RATE = 0.3  # of a first training's, which would shake up what the parent knows
FULL_RATE_STEPS = 200  # a shorter refresh has no time to settle again, and gets less


class ReplayPlan:
    """A corpus's samples, as the draft that training starts from knows them."""

    def __init__(self, store: Store, inputs: DraftSpec, chunk_of: np.ndarray, rows: np.ndarray) -> None:
        """For each sample: its chunk's place in `inputs.chunks`, and its row there."""
        self._inputs, self.chunk_of, self.rows = inputs, chunk_of, rows
        self._starts = np.cumsum([0, *(chunk.rows for chunk in inputs.chunks)])
        self._places = self._starts[chunk_of] + rows
        self._learnt = rows_seen_by(inputs.origin(store))
        self.seen = self.rows_in(self._learnt)

    def rows_in(self, learnt: dict[str, int]) -> np.ndarray:
        """For each sample, whether its row is one of these."""
        flags = [_flags(learnt.get(chunk.digest, 0), chunk.rows) for chunk in self._inputs.chunks]
        return np.concatenate(flags)[self._places]

    def exclude_seen(self, usable: np.ndarray, held_out: np.ndarray, splits: np.ndarray) -> np.ndarray:
        """`held_out` without what an ancestor learnt. A row can change sides where rows are few or open alike."""
        unknown = ~self.seen[usable]
        if (held_out & unknown).any():
            return held_out & unknown
        lowest = unknown & (splits == splits[unknown].min(initial=1))
        return lowest if lowest.any() and not lowest.all() else held_out

    def weight_factors(self, training: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """What to multiply each training sample's weight by. `sizes` are their tokens times their weights."""
        known, refresh = self.seen[training], self._inputs.refresh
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

    def lr_multiplier(self, steps: int) -> float:
        """What to multiply the peak learning rate by."""
        return RATE * min(1, steps / FULL_RATE_STEPS) ** 0.5 if self._inputs.refresh else 1

    def write(self, writer: Writer, training: np.ndarray) -> None:
        flags, learnt = np.zeros(self._starts[-1], bool), dict(self._learnt)
        flags[self._places[training]] = True
        for chunk, own in zip(self._inputs.chunks, np.split(flags, self._starts[1:-1]), strict=True):
            bits = int.from_bytes(np.packbits(own, bitorder="little").tobytes(), "little")
            learnt[chunk.digest] = learnt.get(chunk.digest, 0) | bits
        record = SeenRows(chunks={digest: f"{bits:x}" for digest, bits in sorted(learnt.items())})
        writer.write(SEEN_ROWS_FILE, record.model_dump_json().encode())


def _flags(bits: int, count: int) -> np.ndarray:
    packed = np.frombuffer(bits.to_bytes(count // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").astype(bool)
