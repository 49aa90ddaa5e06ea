"""A version's stored samples as a source of batches."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from hs_assets.errors import UserError
from hs_assets.states.shards import Batch, EncodedBatch, Shard, codec_of
from hs_assets.states.spec import states_artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Store
from hs_assets.tokens.chunks import read_samples, tokens_artifact
from hs_assets.training.versions import Inputs

BATCHES_AHEAD = 6
LOOK_AHEAD = 16
CROWD = 10  # conversations


class Corpus:
    """Samples are numbered across all chunks. Memory holds their index, about 100 bytes each."""

    def __init__(self, store: Store, inputs: Inputs) -> None:
        self._store, self._inputs, self._codec = store, inputs, codec_of(inputs.states)
        self._shards = [Shard(states_artifact(store, inputs.states, chunk.digest)) for chunk in inputs.chunks]
        indexes = [shard.index() for shard in self._shards]
        self._index = np.concatenate(indexes)
        self._shard_of = np.arange(len(indexes)).repeat([len(index) for index in indexes])
        self._weights = np.array([chunk.weight for chunk in inputs.chunks])
        self.lengths: np.ndarray = self._index["tokens"].astype(np.int64)
        absent = [np.isin(index["row"], chunk.absent) for index, chunk in zip(indexes, inputs.chunks, strict=True)]
        # The target itself generates an answer's first token, so a draft has nothing to do in an answer of one.
        usable = np.flatnonzero(~np.concatenate(absent) & (self._index["answer_tokens"] > 1))
        chances = [np.random.default_rng(int(fingerprint(c.digest), 16)).random(c.rows) for c in inputs.chunks]
        own = np.concatenate([chance[index["row"]] for chance, index in zip(chances, indexes, strict=True)])
        splits = part_crowds(self._index["split"][usable], own[usable], inputs.validation_share)
        held_out = validation_split(splits, inputs.validation_share)
        self.training, self.validation = usable[~held_out], usable[held_out]

    def epoch(self, seed: int, number: int) -> np.ndarray:
        """The training samples, shuffled. One of weight 2.5 comes twice, and a third time with a chance of a half."""
        random = np.random.default_rng([seed, number])
        weights = self._weights[self._shard_of[self.training]]
        repeats = (weights + random.random(len(weights))).astype(np.int64)
        return random.permutation(self.training.repeat(repeats) if repeats.any() else self.training[:1])

    def answer_counts(self, vocabulary_size: int) -> np.ndarray:
        """How often each token appears in the answers that are trained on."""
        counts, weights = np.zeros(vocabulary_size), np.zeros(len(self.lengths))
        weights[self.training] = self._weights[self._shard_of[self.training]]
        artifacts = (tokens_artifact(self._store, self._inputs.tokens, c.digest) for c in self._inputs.chunks)
        samples = (sample for artifact in artifacts for sample in read_samples(artifact))
        for weight, sample in zip(weights, samples, strict=True):
            np.add.at(counts, sample.input_ids[sample.loss_mask > 0], weight)
        return counts

    def read(self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype) -> Iterator[Batch]:
        """Threads read, check and upload a few batches ahead of the one that is being used."""
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None

        def fetch(numbers: np.ndarray) -> tuple[EncodedBatch, torch.cuda.Event | None]:
            samples = [(self._shards[self._shard_of[number]], self._index[number]) for number in numbers]
            if stream is None:
                return EncodedBatch(self._codec, samples, device), None
            with torch.cuda.stream(stream):
                return EncodedBatch(self._codec, samples, device), stream.record_event()

        def finish(fetched: Future[tuple[EncodedBatch, torch.cuda.Event | None]]) -> Batch:
            encoded, uploaded = fetched.result()
            if uploaded:
                uploaded.wait()
                for tensor in encoded.tensors():
                    tensor.record_stream(torch.cuda.current_stream())
            return encoded.decode(dtype)

        with ThreadPoolExecutor(BATCHES_AHEAD if stream else 1) as readers:
            ahead: deque[Future[tuple[EncodedBatch, torch.cuda.Event | None]]] = deque()
            for numbers in batches:
                ahead.append(readers.submit(fetch, numbers))
                if len(ahead) > BATCHES_AHEAD:
                    yield finish(ahead.popleft())
            while ahead:
                yield finish(ahead.popleft())


def part_crowds(splits: np.ndarray, own: np.ndarray, share: float) -> np.ndarray:
    """Where more conversations open alike than the whole split should hold, as with "Hi", each goes by `own`."""
    conversations = splits[np.unique(own, return_index=True)[1]]
    openings, counts = np.unique(conversations, return_counts=True)
    crowded = (counts > max(CROWD, share * len(conversations))) | (len(openings) == 1)
    return np.where(np.isin(splits, openings[crowded]), own, splits)


def validation_split(splits: np.ndarray, share: float) -> np.ndarray:
    """Which samples are held out. However few there are, each side gets at least one conversation."""
    if len(np.unique(splits)) < 2:
        raise UserError(
            "A draft needs at least two conversations that have answers of two tokens or "
            "more: one to train on and one to measure with. Add rows, or raise the dataset's limit."
        )
    return ((splits < share) | (splits == splits.min())) & (splits < splits.max())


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
