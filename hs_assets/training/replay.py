"""Tracks which rows a warm-started draft has already seen, and how many of them a refresh replays.

Importing this loads no torch.
"""

import numpy as np

from hs_assets.registry.refresh import SEEN_ROWS_FILE, SeenRows, rows_seen_by
from hs_assets.registry.versions import DraftSpec
from hs_assets.store.artifacts import Writer
from hs_assets.store.store import Store

REFRESH_LR_MULTIPLIER = 0.3  # the full learning rate would undo what the parent has learned
FULL_RATE_STEPS = 200  # a shorter refresh has no time to converge again, so its rate is lower still


class ReplayPlan:
    """Says which of a version's samples its starting draft, or an ancestor of that draft, was trained on."""

    def __init__(self, store: Store, inputs: DraftSpec, chunk_of: np.ndarray, rows: np.ndarray) -> None:
        """`chunk_of` gives each sample's index in `inputs.chunks`, and `rows` its row in that chunk."""
        self._inputs = inputs
        self.chunk_of = chunk_of
        self.rows = rows
        self._chunk_starts = np.cumsum([0, *(chunk.rows for chunk in inputs.chunks)])
        self._global_rows = self._chunk_starts[chunk_of] + rows
        self._seen_rows = rows_seen_by(inputs.origin(store))
        self.seen = self.rows_in(self._seen_rows)

    def rows_in(self, bitmaps: dict[str, int]) -> np.ndarray:
        """Return, for each sample, whether its row's bit is set in the bitmap for its chunk's digest."""
        flags = [_unpack_bits(bitmaps.get(chunk.digest, 0), chunk.rows) for chunk in self._inputs.chunks]
        return np.concatenate(flags)[self._global_rows]

    def exclude_seen(self, usable: np.ndarray, held_out: np.ndarray, splits: np.ndarray) -> np.ndarray:
        """Return the mask `held_out` without the samples that an ancestor was trained on.

        A row can change sides between versions if there are few rows, or many with the same first prompt. If no
        held-out sample is left, the unseen ones with the lowest split hash are held out instead.
        """
        unseen = ~self.seen[usable]
        if self._inputs.samples > 1:  # a further answer to a prompt that was trained on is not held out either
            unseen = ~np.isin(splits, splits[~unseen])
        if (held_out & unseen).any():
            return held_out & unseen
        lowest = unseen & (splits == splits[unseen].min(initial=1))
        return lowest if lowest.any() and not lowest.all() else held_out

    def weight_factors(self, training: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return a factor for each training sample's weight, so that a refresh replays only some of the seen ones.

        `sizes` are the samples' tokens times their weights. Each dataset gets an equal part of the replay budget, so
        that a large one does not crowd out a small one. What a small dataset cannot use goes to the larger ones.
        """
        seen = self.seen[training]
        refresh = self._inputs.refresh
        if not refresh or self._inputs.adaptation or not seen.any():
            return np.ones(len(training))
        _, dataset_of_chunk = np.unique([chunk.dataset for chunk in self._inputs.chunks], return_inverse=True)
        dataset_of = dataset_of_chunk[self.chunk_of[training]]
        seen_tokens = np.bincount(dataset_of, sizes * seen)
        budget = refresh.replay * sizes[~seen].sum()
        factors = np.ones(len(seen_tokens))
        for done, dataset in enumerate(np.argsort(seen_tokens)):
            equal_part = budget / (len(seen_tokens) - done)
            if equal_part < seen_tokens[dataset]:
                factors[dataset] = equal_part / seen_tokens[dataset]
            budget -= factors[dataset] * seen_tokens[dataset]
        return np.where(seen, factors[dataset_of], 1)

    def lr_multiplier(self, steps: int) -> float:
        """Return the multiplier of the peak learning rate for a run of this many steps."""
        if not self._inputs.refresh:
            return 1
        return REFRESH_LR_MULTIPLIER * min(1, steps / FULL_RATE_STEPS) ** 0.5

    def write_seen_rows(self, writer: Writer, training: np.ndarray) -> None:
        """Write the record of the rows that the new draft has seen: its ancestors' and those of `training`."""
        trained = np.zeros(self._chunk_starts[-1], bool)
        trained[self._global_rows[training]] = True
        bitmaps = dict(self._seen_rows)
        for chunk, flags in zip(self._inputs.chunks, np.split(trained, self._chunk_starts[1:-1]), strict=True):
            bitmaps[chunk.digest] = bitmaps.get(chunk.digest, 0) | _pack_bits(flags)
        record = SeenRows(chunks={digest: f"{bits:x}" for digest, bits in sorted(bitmaps.items())})
        writer.write(SEEN_ROWS_FILE, record.model_dump_json().encode())


def _pack_bits(flags: np.ndarray) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def _unpack_bits(bits: int, count: int) -> np.ndarray:
    packed = np.frombuffer(bits.to_bytes(count // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").astype(bool)
