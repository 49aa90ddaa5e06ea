"""A version's samples: which are trained on, in what order, and which are held out for validation."""

from collections import deque
from collections.abc import Generator, Iterable

import numpy as np
import torch
import xxhash

from hs_assets.registry.versions import DraftSpec
from hs_assets.states.shards import Batch
from hs_assets.store.artifacts import Writer
from hs_assets.store.specs import tokens_artifact
from hs_assets.store.store import Store
from hs_assets.tokens.chunks import read_samples
from hs_assets.training.loader import Loader, ShardLoader
from hs_assets.training.split import Split

PACKING_LOOKAHEAD = 16  # the most samples that `pack` skips to fill a batch


class DraftDataset:
    """A version's samples, numbered across all chunks. Only their index is in memory, at about 100 bytes a sample."""

    def __init__(self, store: Store, inputs: DraftSpec, loader: Loader | None = None) -> None:
        """The hidden states come from `loader`, or by default from the store."""
        self._store = store
        self._inputs = inputs
        self.loader = loader or ShardLoader(store, inputs)
        self._index = self.loader.index
        self._chunk_of = self.loader.chunk_of
        self.lengths: np.ndarray = self._index["tokens"].astype(np.int64)
        self.answer_lengths: np.ndarray = self._index["answer_tokens"].astype(np.int64)

        split = Split(store, inputs, np.split(self._index, self.loader.chunk_starts[1:-1]))
        self.replay_plan = split.replay_plan
        self.training = split.training
        self.validation = split.validation

        weights = np.array([chunk.weight for chunk in inputs.chunks])[self._chunk_of[self.training]]
        weighted_lengths = weights * self.lengths[self.training]
        self.tokens = round(weighted_lengths.sum())  # in an epoch over all rows, even if a refresh replays only some
        self._weights = weights * self.replay_plan.weight_factors(self.training, weighted_lengths)

    def epoch(self, seed: int, number: int) -> np.ndarray:
        """Return an epoch's samples, shuffled. One of weight 2.5 appears twice, and a third time in half the epochs."""
        random = np.random.default_rng([seed, number])
        repeats = (self._weights + random.random(len(self._weights))).astype(np.int64)
        return random.permutation(self.training.repeat(repeats) if repeats.any() else self.training[:1])

    def answer_counts(self, vocabulary_size: int) -> np.ndarray:
        """Return each token's weighted count in the training answers. A refresh counts only the new answers."""
        counts = np.zeros(vocabulary_size)
        counted = self.training[~self.replay_plan.seen[self.training]] if self._inputs.refresh else self.training
        by_chunk = np.split(counted, np.searchsorted(counted, self.loader.chunk_starts[1:-1]))
        for chunk, samples in zip(self._inputs.chunks, by_chunk, strict=True):
            rows = set(self._index["row"][samples].tolist())
            if not rows:
                continue
            for sample in read_samples(tokens_artifact(self._store, self._inputs.tokens, chunk.digest)):
                if sample.row not in rows:
                    continue
                answer = sample.input_ids[sample.loss_mask > 0]
                if len(answer) > 1:
                    np.add.at(counts, answer, chunk.weight)
        return counts

    def training_hash(self) -> str:
        """Return a hash of which rows are trained on. A recomputed chunk may drop other rows for lack of memory."""
        rows = np.stack([self._chunk_of[self.training], self._index["row"][self.training]]).astype(np.int64)
        return xxhash.xxh3_64_hexdigest(rows.tobytes())

    def origin(self, sample: int) -> dict[str, str | int]:
        """Return the digest of a sample's chunk, and its row there."""
        return {"chunk": self._inputs.chunks[self._chunk_of[sample]].digest, "row": int(self._index["row"][sample])}

    def origins(self, samples: list[int]) -> list[dict[str, str | int]]:
        """Return the chunk's digest and the row for each of these samples."""
        return [self.origin(sample) for sample in samples]

    def write_seen_rows(self, writer: Writer) -> None:
        """Write the record of the rows that a draft has seen once it is trained on this dataset."""
        self.replay_plan.write_seen_rows(writer, self.training)

    def read(
        self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        """Yield a batch on the device for each array of sample numbers."""
        return self.loader.read(batches, device, dtype)


def pack(samples: np.ndarray, lengths: np.ndarray, batch_tokens: int) -> list[np.ndarray]:
    """Pack whole samples into batches, almost in order: if the next does not fit, one of the few after it may.

    A sample that is longer than `batch_tokens` gets a batch to itself.
    """
    waiting = deque(zip(samples.tolist(), lengths[samples].tolist(), strict=True))
    batches = []
    while waiting:
        first, tokens = waiting.popleft()
        batch = [first]
        skipped: list[tuple[int, int]] = []
        while waiting and tokens < batch_tokens and len(skipped) < PACKING_LOOKAHEAD:
            sample, length = waiting.popleft()
            if tokens + length <= batch_tokens:
                batch.append(sample)
                tokens += length
            else:
                skipped.append((sample, length))
        waiting.extendleft(reversed(skipped))
        batches.append(np.array(batch))
    return batches
