"""Online training: an engine computes each batch's hidden states when they are needed, and none is written to disk."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from hs_assets.engines.capture import CaptureEngine, CaptureRequest, CaptureResult
from hs_assets.engines.capture_check import Probe, excerpt, rows_to_probe
from hs_assets.registry.versions import DraftSpec
from hs_assets.states.shards import Batch
from hs_assets.store.artifacts import Artifact
from hs_assets.store.specs import StateSpec, tokens_artifact
from hs_assets.store.store import Store
from hs_assets.store.tables import read_table
from hs_assets.tokens.chunks import FILE, distinct_tokens, read_samples
from hs_assets.tokens.prefix_tree import SharedPrefixes, find_shared_prefixes
from hs_assets.training.loader import MICRO_BATCH_TOKENS, Loader, prefetch

WINDOW_TOKENS = 2**25  # read in one pass over the tokenized chunks. Each takes five bytes.
CHECK_INTERVAL = 2048  # batches between two capture checks
INDEX = np.dtype([("row", np.int32), ("split", np.float64), ("tokens", np.int32), ("answer_tokens", np.int32)])


@dataclass(frozen=True)
class TokenBatch:
    """A batch that has no hidden states yet. Its length is its number of tokens."""

    ids: tuple[str, ...]
    input_ids: tuple[np.ndarray, ...]
    loss_masks: tuple[np.ndarray, ...]

    def __len__(self) -> int:
        return sum(map(len, self.input_ids))

    def with_states(self, states: Tensor) -> Batch:
        """Return the batch for training, given its hidden states."""
        lengths = np.array([len(ids) for ids in self.input_ids], np.int64)
        return Batch(lengths, np.concatenate(self.input_ids), np.concatenate(self.loss_masks).astype(bool), states)


class StateProvider(Protocol):
    """Computes hidden states for batches of tokens."""

    def __call__(
        self, batches: Iterable[TokenBatch], max_buffered: int, device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        """Yield each batch with its states, in order. The states of at most `max_buffered` tokens are held ahead."""


class OnlineLoader(Loader):
    """Loads tokens from the store, and gets their hidden states from a provider."""

    def __init__(self, store: Store, inputs: DraftSpec, provider: StateProvider, buffer_bytes: float) -> None:
        self._provider = provider
        self._max_buffered = buffer_tokens(inputs.states, buffer_bytes)
        self.micro_batch_tokens = max(1, min(MICRO_BATCH_TOKENS, self._max_buffered // 2))
        self._chunks = [tokens_artifact(store, inputs.tokens, chunk.digest) for chunk in inputs.chunks]
        super().__init__(store.each(read_index, self._chunks), store.each(_read_prefixes, self._chunks))

    def read(
        self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        with closing(prefetch(self._read_window, self._windows(batches), threads=1, capacity=2)) as windows:
            yield from self._provider(itertools.chain.from_iterable(windows), self._max_buffered, device, dtype)

    def _windows(self, batches: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Group the batches into windows of about `WINDOW_TOKENS`.

        Parquet has no fast access to a single row, and a large dataset's tokens do not fit in memory.
        """
        window = []
        tokens = 0
        for samples in batches:
            window.append(samples)
            tokens += int(self.index["tokens"][samples].sum())
            if tokens >= WINDOW_TOKENS:
                yield window
                window = []
                tokens = 0
        if window:
            yield window

    def _read_window(self, window: list[np.ndarray]) -> list[TokenBatch]:
        """Return the tokens of a window's batches, read in one pass over the chunks that hold them."""
        columns = ["id", "input_ids", "loss_mask"]
        wanted = np.unique(np.concatenate(window))
        found = {}
        for chunk in np.unique(self.chunk_of[wanted]):
            start = int(self.chunk_starts[chunk])
            for rows in read_table(self._chunks[chunk], FILE, columns):
                first, last = np.searchsorted(wanted, [start, start + len(rows)])
                for sample in wanted[first:last].tolist():
                    name, ids, mask = (rows[column][sample - start] for column in columns)
                    found[sample] = name.as_py(), ids.values.to_numpy().copy(), mask.values.to_numpy().copy()
                start += len(rows)
        return [TokenBatch(*zip(*(found[sample] for sample in samples.tolist()), strict=True)) for samples in window]


class InProcessProvider:
    """Runs an engine in the trainer's process. The two take turns on one device, and the states never leave it."""

    def __init__(self, engine: CaptureEngine) -> None:
        self._engine = engine
        self._batch_numbers = itertools.count()

    def __call__(
        self, batches: Iterable[TokenBatch], max_buffered: int, device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        with closing(self.states(batches, max_buffered)) as results:
            for tokens, states in results:
                yield tokens.with_states(states.to(device, dtype))

    def states(
        self, batches: Iterable[TokenBatch], max_buffered: int
    ) -> Generator[tuple[TokenBatch, Tensor], None, None]:
        """Yield each batch and its states, rounded as the `bf16` codec rounds them.

        The first batch gets the capture check, and so does one in every `CHECK_INTERVAL` after it.
        """
        pending: deque[tuple[TokenBatch, list[int]]] = deque()

        def request(tokens: TokenBatch) -> CaptureRequest:
            is_checked = next(self._batch_numbers) % CHECK_INTERVAL == 0
            probed = rows_to_probe(len(tokens.ids)) if is_checked else []
            pending.append((tokens, probed))
            return CaptureRequest(tokens.input_ids, tokens.ids, probed)

        # Unlike a generator, `map` continues if `batches` yields more after it has been empty.
        with closing(self._engine.stream(map(request, batches), max_buffered)) as results:
            for result in results:
                tokens, probed = pending.popleft()
                if probed and self._engine.check:
                    self._engine.check(_probes(tokens, probed, result))
                yield tokens, result.states.to(torch.bfloat16)


def buffer_tokens(spec: StateSpec, buffer_bytes: float) -> int:
    """Return the number of tokens whose hidden states fit in `buffer_bytes`."""
    layers, hidden_size = spec.shape
    value_bytes = 4 if spec.dtype == "float32" else 2
    return int(buffer_bytes // (layers * hidden_size * value_bytes))


def _probes(tokens: TokenBatch, rows: list[int], result: CaptureResult) -> list[Probe]:
    states = result.states.split([len(ids) for ids in tokens.input_ids])
    return [
        Probe(tokens.ids[row], tokens.input_ids[row], excerpt(states[row]).cpu(), None, result.logprobs.get(row))
        for row in rows
    ]


def _read_prefixes(chunk: Artifact) -> SharedPrefixes | None:
    """Return how the samples of a tokenized chunk share prefixes, or None if its manifest counts no shared token."""
    manifest = chunk.manifest()
    if distinct_tokens(manifest) == manifest.facts["tokens"]:
        return None
    return find_shared_prefixes((sample.input_ids, sample.loss_mask) for sample in read_samples(chunk))


def read_index(chunk: Artifact) -> np.ndarray:
    """Return an `INDEX` record for each sample of a tokenized chunk."""
    records = [np.empty(0, INDEX)]
    for rows in read_table(chunk, FILE, ["row", "split", "loss_mask"]):
        lengths = pc.list_value_length(rows["loss_mask"]).to_numpy()
        masks = rows["loss_mask"].flatten().to_numpy()
        answer_lengths = np.add.reduceat(masks, np.cumsum(lengths) - lengths, dtype=np.int32)
        columns = [rows["row"].to_numpy(), rows["split"].to_numpy(), lengths, answer_lengths]
        records.append(np.rec.fromarrays(columns, dtype=INDEX))
    return np.concatenate(records)
