"""The interface of a trainer's data loader, the loader for stored shards, and prefetching."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from hs_assets.registry.versions import DraftSpec
from hs_assets.states.layers import layer_columns
from hs_assets.states.shards import Batch, EncodedBatch, SegmentCache, Shard, codec_of
from hs_assets.store.specs import states_artifact
from hs_assets.store.store import Store
from hs_assets.tokens.prefix_tree import SharedPrefixes

PREFETCH_BATCHES = 6
SEGMENT_CACHE_BYTES = 1 << 30  # for shared prefixes. It holds 63,000 tokens of an 8B target in int8
MICRO_BATCH_TOKENS = 16384  # enough to keep a GPU busy. More would only take memory.

T = TypeVar("T")
R = TypeVar("R")


class Loader(ABC):
    """Loads batches of samples with their hidden states. Samples are numbered across all chunks."""

    micro_batch_tokens = MICRO_BATCH_TOKENS  # the most tokens to ask for in one batch

    def __init__(self, indexes: list[np.ndarray], prefixes: list[SharedPrefixes | None]) -> None:
        """`indexes` has an array for each chunk, with each sample's `row`, `split`, `tokens` and `answer_tokens`.

        `prefixes` has None for a chunk whose samples share nothing.
        """
        self.prefixes = prefixes
        sizes = [len(index) for index in indexes]
        self.index = np.concatenate(indexes)
        self.chunk_starts = np.cumsum([0, *sizes])
        self.chunk_of = np.arange(len(sizes)).repeat(sizes)

    @abstractmethod
    def read(
        self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        """Yield a batch for each array of sample numbers. A loader may read far ahead in `batches`."""


class ShardLoader(Loader):
    """Loads stored states. It makes ranged reads, so a rank reads only the bytes of its samples."""

    def __init__(self, store: Store, inputs: DraftSpec) -> None:
        stored = inputs.stored_states
        self._columns = layer_columns(stored.layers, inputs.states.layers) if inputs.stored_layers else None
        self._codec = codec_of(stored)
        self._shards = store.each(Shard, [states_artifact(store, stored, chunk.digest) for chunk in inputs.chunks])
        super().__init__([shard.index() for shard in self._shards], [shard.prefixes for shard in self._shards])

    def read(
        self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        cache = SegmentCache(SEGMENT_CACHE_BYTES)

        def fetch(samples: np.ndarray) -> EncodedBatch:
            entries = [(self._shards[self.chunk_of[sample]], self.index[sample]) for sample in samples]
            return EncodedBatch(self._codec, entries, device, self._columns, cache)

        threads = PREFETCH_BATCHES if device.type == "cuda" else 1
        return prefetch_to_device(fetch, batches, device, dtype, threads, capacity=PREFETCH_BATCHES + 1)


class UploadedBatch(Protocol):
    """A batch whose tensors are being copied to the device."""

    def tensors(self) -> list[Tensor]: ...

    def decode(self, dtype: torch.dtype) -> Batch: ...


def prefetch(
    function: Callable[[T], R], items: Iterable[T], threads: int, capacity: int, size: Callable[[T], int] = lambda _: 1
) -> Generator[R, None, None]:
    """Yield `function(item)` for each item in order, computing ahead in threads.

    The sizes of the items in flight add up to at most `capacity`, unless there is only one.
    """
    pool = ThreadPoolExecutor(threads)
    in_flight: deque[tuple[Future[R], int]] = deque()
    try:
        for item in items:
            while in_flight and sum(taken for _, taken in in_flight) + size(item) > capacity:
                yield in_flight.popleft()[0].result()
            in_flight.append((pool.submit(function, item), size(item)))
        while in_flight:
            yield in_flight.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_to_device(
    fetch: Callable[[T], UploadedBatch],
    items: Iterable[T],
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
    capacity: int,
    size: Callable[[T], int] = lambda _: 1,
) -> Generator[Batch, None, None]:
    """Yield decoded batches as `prefetch` does, with the copies to a GPU on a separate CUDA stream."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(item: T) -> tuple[UploadedBatch, torch.cuda.Event | None]:
        if stream is None:
            return fetch(item), None
        with torch.cuda.stream(stream):
            return fetch(item), stream.record_event()

    with closing(prefetch(upload, items, threads, capacity, size)) as uploads:
        for encoded, uploaded in uploads:
            if uploaded:
                uploaded.wait()
                for tensor in encoded.tensors():
                    tensor.record_stream(torch.cuda.current_stream())
            yield encoded.decode(dtype)
