"""A version's samples: which are trained on, in what order, and which are held out."""

from collections import deque
from collections.abc import Generator, Iterable

import numpy as np
import torch
import xxhash

from hs_assets.registry.versions import DraftSpec
from hs_assets.states.shards import Batch
from hs_assets.store.specs import tokens_artifact
from hs_assets.store.store import Store
from hs_assets.tokens.chunks import read_samples
from hs_assets.training.loader import Feed, Stored
from hs_assets.training.split import Split

LOOK_AHEAD = 16


class DraftDataset:
    """Samples are numbered across all chunks. Memory holds their index, about 100 bytes each."""

    def __init__(self, store: Store, inputs: DraftSpec, feed: Feed | None = None) -> None:
        """The states come from `feed`, or else from the store."""
        self._store, self._inputs = store, inputs
        self.feed = feed or Stored(store, inputs)
        self._index, self._chunk_of = self.feed.index, self.feed.chunk_of
        self.lengths: np.ndarray = self._index["tokens"].astype(np.int64)
        self.answer_lengths: np.ndarray = self._index["answer_tokens"].astype(np.int64)
        split = Split(store, inputs, np.split(self._index, self.feed.starts[1:-1]))
        self.replay_plan, self.training, self.validation = split.replay_plan, split.training, split.validation
        weights = np.array([chunk.weight for chunk in inputs.chunks])[self._chunk_of[self.training]]
        sizes = weights * self.lengths[self.training]
        self.tokens = round(sizes.sum())  # of an epoch over all rows, even where a refresh replays only some
        self._weights = weights * self.replay_plan.weight_factors(self.training, sizes)

    def epoch(self, seed: int, number: int) -> np.ndarray:
        """The training samples, shuffled. One of weight 2.5 comes twice, and a third time with a chance of a half."""
        random = np.random.default_rng([seed, number])
        repeats = (self._weights + random.random(len(self._weights))).astype(np.int64)
        return random.permutation(self.training.repeat(repeats) if repeats.any() else self.training[:1])

    def answer_counts(self, vocabulary_size: int) -> np.ndarray:
        """How often each token appears in the answers that are trained on: for a refresh, in the new ones."""
        counts = np.zeros(vocabulary_size)
        counted = self.training[~self.replay_plan.seen[self.training]] if self._inputs.refresh else self.training
        by_chunk = np.split(counted, np.searchsorted(counted, self.feed.starts[1:-1]))
        for chunk, numbers in zip(self._inputs.chunks, by_chunk, strict=True):
            rows = set(self._index["row"][numbers].tolist())
            for sample in read_samples(tokens_artifact(self._store, self._inputs.tokens, chunk.digest)) if rows else ():
                if sample.row in rows and len(answer := sample.input_ids[sample.loss_mask > 0]) > 1:
                    np.add.at(counts, answer, chunk.weight)
        return counts

    def identity(self) -> str:
        """Of the training samples. A chunk that is computed again may drop other rows for lack of memory."""
        rows = np.stack([self._chunk_of[self.training], self._index["row"][self.training]]).astype(np.int64)
        return xxhash.xxh3_64_hexdigest(rows.tobytes())

    def origin(self, sample: int) -> dict[str, str | int]:
        return {"chunk": self._inputs.chunks[self._chunk_of[sample]].digest, "row": int(self._index["row"][sample])}

    def read(
        self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        return self.feed.read(batches, device, dtype)


def pack(samples: np.ndarray, lengths: np.ndarray, batch_tokens: int) -> list[np.ndarray]:
    """Whole samples in batches, nearly in order: when the next does not fit, one of the few after it may.

    A sample that is longer than a batch goes alone.
    """
    waiting = deque(zip(samples.tolist(), lengths[samples].tolist(), strict=True))
    batches = []
    while waiting:
        first, size = waiting.popleft()
        batch, passed = [first], list[tuple[int, int]]()
        while waiting and size < batch_tokens and len(passed) < LOOK_AHEAD:
            number, length = waiting.popleft()
            if size + length <= batch_tokens:
                batch.append(number)
                size += length
            else:
                passed.append((number, length))
        waiting.extendleft(reversed(passed))
        batches.append(np.array(batch))
    return batches
