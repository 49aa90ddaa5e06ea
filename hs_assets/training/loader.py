"""Where a trainer's batches come from, and the feed that reads them from stored shards."""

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
from hs_assets.states.shards import Batch, EncodedBatch, Shard, codec_of
from hs_assets.store.specs import states_artifact
from hs_assets.store.store import Store

BATCHES_AHEAD = 6
PIECE_TOKENS = 16384  # fill a device. More at once would only take memory.

T = TypeVar("T")
R = TypeVar("R")


class Feed(ABC):
    piece_tokens = PIECE_TOKENS  # the most to ask for in one batch

    def __init__(self, indexes: list[np.ndarray]) -> None:
        """For each chunk, a record for each sample, with its `row`, `split`, `tokens` and `answer_tokens`."""
        sizes = [len(index) for index in indexes]
        self.index, self.starts = np.concatenate(indexes), np.cumsum([0, *sizes])
        self.chunk_of = np.arange(len(sizes)).repeat(sizes)

    @abstractmethod
    def read(
        self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        """A batch for each array of places in `index`. It may take from `batches` long before it yields."""


class Stored(Feed):
    """Each sample is one ranged read, so a rank reads no byte of another's."""

    def __init__(self, store: Store, inputs: DraftSpec) -> None:
        self._codec = codec_of(inputs.states)
        self._shards = [Shard(states_artifact(store, inputs.states, chunk.digest)) for chunk in inputs.chunks]
        super().__init__([shard.index() for shard in self._shards])

    def read(
        self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        def fetch(numbers: np.ndarray) -> EncodedBatch:
            return EncodedBatch(self._codec, [(self._shards[self.chunk_of[n]], self.index[n]) for n in numbers], device)

        threads = BATCHES_AHEAD if device.type == "cuda" else 1
        return uploaded_ahead(fetch, batches, device, dtype, threads, BATCHES_AHEAD + 1)


class Uploading(Protocol):
    def tensors(self) -> list[Tensor]: ...

    def decode(self, dtype: torch.dtype) -> Batch: ...


def ahead(
    function: Callable[[T], R], items: Iterable[T], threads: int, room: int, size: Callable[[T], int] = lambda _: 1
) -> Generator[R, None, None]:
    """`map` in threads. The sizes of the items that are under way add up to `room` at most, unless it is one."""
    pool, begun = ThreadPoolExecutor(threads), deque[tuple[Future[R], int]]()
    try:
        for item in items:
            while begun and sum(own for _, own in begun) + size(item) > room:
                yield begun.popleft()[0].result()
            begun.append((pool.submit(function, item), size(item)))
        while begun:
            yield begun.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


def uploaded_ahead(
    fetch: Callable[[T], Uploading],
    items: Iterable[T],
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
    room: int,
    size: Callable[[T], int] = lambda _: 1,
) -> Generator[Batch, None, None]:
    """As `ahead`, with the uploads on a stream of their own."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(item: T) -> tuple[Uploading, torch.cuda.Event | None]:
        if stream is None:
            return fetch(item), None
        with torch.cuda.stream(stream):
            return fetch(item), stream.record_event()

    with closing(ahead(upload, items, threads, room, size)) as uploads:
        for encoded, uploaded in uploads:
            if uploaded:
                uploaded.wait()
                for tensor in encoded.tensors():
                    tensor.record_stream(torch.cuda.current_stream())
            yield encoded.decode(dtype)
