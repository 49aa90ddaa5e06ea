"""A version's samples: which are trained on, in what order, and which are held out for validation."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

import numpy as np
import torch
import xxhash

from hs_assets.registry.versions import DraftSpec
from hs_assets.states.shards import Batch
from hs_assets.store.artifacts import Writer
from hs_assets.store.specs import tokens_artifact
from hs_assets.store.store import Store
from hs_assets.tokens.chunks import read_samples
from hs_assets.tokens.prefix_tree import SharedPrefixes, mark_answers
from hs_assets.training.loader import Loader, ShardLoader
from hs_assets.training.shared_history import group_branches, merge_prefixes, shuffle_by_group
from hs_assets.training.split import Split

PACKING_LOOKAHEAD = 16  # the most samples that `pack` skips to fill a batch


class DraftDataset:
    """A version's samples, numbered across all chunks. Only their index is in memory, at about 100 bytes a sample.

    A training sample that is a prefix of another is merged into it: it is left out of `training`, and the longer sample
    is read with the answers of both in its mask.
    """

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
        self.validation = split.validation
        self._unmerged = split.training

        weights = np.array([chunk.weight for chunk in inputs.chunks])[self._chunk_of[self._unmerged]]
        factors = self.replay_plan.weight_factors(self._unmerged, weights * self.lengths[self._unmerged])
        merged_into = self._merge(weights * factors)
        is_kept = merged_into == self._unmerged
        self.training = self._unmerged[is_kept]
        self._weights = (weights * factors)[is_kept]
        # The tokens of an epoch over all rows, even if a refresh replays only some, or an adaptation leaves some out.
        self.tokens = round((weights[is_kept] * self.lengths[self.training]).sum() / inputs.used_share)

        order = np.argsort(merged_into[~is_kept], kind="stable")
        self._merged = self._unmerged[~is_kept][order]
        self._merged_into = merged_into[~is_kept][order]
        np.add.at(self.answer_lengths, self._merged_into, self.answer_lengths[self._merged])
        self._groups = self._group()

    def epoch(self, seed: int, number: int) -> np.ndarray:
        """Return an epoch's samples, shuffled. One of weight 2.5 appears twice, and a third time in half the epochs."""
        random = np.random.default_rng([seed, number])
        repeats = (self._weights + random.random(len(self._weights))).astype(np.int64)
        if not repeats.any():
            return self.training[:1]
        if self._groups is not None:
            return shuffle_by_group(self.training, self._groups, repeats, random)
        return random.permutation(self.training.repeat(repeats))

    def answer_counts(self, vocabulary_size: int) -> np.ndarray:
        """Return each token's weighted count in the training answers.

        A refresh that 0.1 planned replaces no tokens, so it counts only the new answers.
        """
        counts = np.zeros(vocabulary_size)
        only_new = self._inputs.refresh and self._inputs.is_from_0_1 and not self._inputs.adaptation
        counted = self._unmerged[~self.replay_plan.seen[self._unmerged]] if only_new else self._unmerged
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
        """Return a hash of which rows are trained on, and how they are merged and grouped.

        A recomputed chunk may drop other rows for lack of memory, or share prefixes that it did not share before.
        """
        columns = [self._chunk_of[self.training], self._index["row"][self.training]]
        if len(self._merged):
            columns.append(self.answer_lengths[self.training])
        if self._groups is not None:
            columns.append(self._groups)
        return xxhash.xxh3_64_hexdigest(np.stack(columns).astype(np.int64).tobytes())

    def origin(self, sample: int) -> dict[str, str | int]:
        """Return the digest of a sample's chunk, and its row there."""
        return {"chunk": self._inputs.chunks[self._chunk_of[sample]].digest, "row": int(self._index["row"][sample])}

    def origins(self, samples: list[int]) -> list[dict[str, str | int]]:
        """Return the origin of each of these samples, and of those that are merged into them."""
        return [self.origin(sample) for longest in samples for sample in [*self._merged_in(longest), longest]]

    def write_seen_rows(self, writer: Writer) -> None:
        """Write the record of the rows that a draft has seen once it is trained on this dataset."""
        self.replay_plan.write_seen_rows(writer, self._unmerged)

    def read(
        self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        """Yield a batch on the device for each array of sample numbers."""
        requested: deque[np.ndarray] = deque()  # the loader reads ahead

        def request(samples: np.ndarray) -> np.ndarray:
            requested.append(samples)
            return samples

        with closing(self.loader.read(map(request, batches), device, dtype)) as loaded:
            for batch in loaded:
                self._mark_merged_answers(batch, requested.popleft())
                yield batch

    def _mark_merged_answers(self, batch: Batch, samples: np.ndarray) -> None:
        """Add to the batch's mask the answers of the samples that are merged into its samples."""
        starts = np.cumsum(batch.lengths) - batch.lengths
        for sample, start in zip(samples.tolist(), starts.tolist(), strict=True):
            chunk = self._chunk_of[sample]
            if prefixes := self.loader.prefixes[chunk]:
                for merged in self._merged_in(sample):
                    bounds = prefixes.answer_bounds(merged - int(self.loader.chunk_starts[chunk]))
                    mark_answers(batch.loss_mask[start:], bounds)

    def _merged_in(self, sample: int) -> list[int]:
        """Return the samples that are merged into this one."""
        first, last = np.searchsorted(self._merged_into, [sample, sample + 1])
        return self._merged[first:last].tolist()

    def _merge(self, weights: np.ndarray) -> np.ndarray:
        """Return, for each sample of the training split, the sample in which its answers are trained."""
        merged_into = self._unmerged.copy()
        for prefixes, start, part in self._sharing_chunks(self._unmerged):
            samples = self._unmerged[part]
            merged_into[part] = start + merge_prefixes(prefixes, samples - start, self.lengths[samples], weights[part])
        return merged_into

    def _group(self) -> np.ndarray | None:
        """Return the number of each training sample's group, or None if every sample is in a group of its own."""
        firsts = self.training.copy()
        for prefixes, start, part in self._sharing_chunks(self.training):
            samples = self.training[part]
            firsts[part] = start + group_branches(prefixes, samples - start, self._index["split"][samples])
        # Groups are numbered by their place in the training split, because compaction renumbers samples.
        return None if np.array_equal(firsts, self.training) else np.searchsorted(self.training, firsts)

    def _sharing_chunks(self, samples: np.ndarray) -> Iterator[tuple[SharedPrefixes, int, slice]]:
        """Yield each chunk that has shared prefixes: those, its first sample, and its part of the sorted `samples`."""
        bounds = np.searchsorted(samples, self.loader.chunk_starts)
        for chunk, prefixes in enumerate(self.loader.prefixes):
            if prefixes:
                yield prefixes, int(self.loader.chunk_starts[chunk]), slice(bounds[chunk], bounds[chunk + 1])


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
