"""Batches whose states an engine computes as they are needed. No state touches a disk."""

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

from hs_assets.engines.capture import CaptureEngine, CaptureRequest
from hs_assets.engines.capture_check import Probe, excerpt, rows_to_probe
from hs_assets.registry.versions import DraftSpec
from hs_assets.states.shards import Batch
from hs_assets.store.artifacts import Artifact
from hs_assets.store.specs import StateSpec, tokens_artifact
from hs_assets.store.store import Store
from hs_assets.store.tables import read_table
from hs_assets.tokens.chunks import FILE
from hs_assets.training.loader import PIECE_TOKENS, Feed, ahead

WINDOW_TOKENS = 2**25  # gathered in one pass over the chunks of tokens, at five bytes each
CHECK_INTERVAL = 2048  # batches between two capture checks
INDEX = np.dtype([("row", np.int32), ("split", np.float64), ("tokens", np.int32), ("answer_tokens", np.int32)])


@dataclass(frozen=True)
class Tokens:
    """A batch that has no states yet."""

    ids: tuple[str, ...]
    input_ids: tuple[np.ndarray, ...]
    loss_masks: tuple[np.ndarray, ...]

    def __len__(self) -> int:
        return sum(map(len, self.input_ids))

    def with_states(self, states: Tensor) -> Batch:
        lengths = np.array([len(own) for own in self.input_ids], np.int64)
        return Batch(lengths, np.concatenate(self.input_ids), np.concatenate(self.loss_masks).astype(bool), states)


class Supply(Protocol):
    def __call__(
        self, batches: Iterable[Tokens], held_tokens: int, device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        """Each batch with its states, in order. Those of at most `held_tokens` tokens wait for their turn."""


class OnlineLoader(Feed):
    def __init__(self, store: Store, inputs: DraftSpec, supply: Supply, buffer_bytes: float) -> None:
        self._supply, self._held_tokens = supply, held_tokens(inputs.states, buffer_bytes)
        self.piece_tokens = max(1, min(PIECE_TOKENS, self._held_tokens // 2))
        self._chunks = [tokens_artifact(store, inputs.tokens, chunk.digest) for chunk in inputs.chunks]
        super().__init__(store.each(read_index, self._chunks))

    def read(
        self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        with closing(ahead(self._gather, self._windows(batches), threads=1, room=2)) as windows:
            yield from self._supply(itertools.chain.from_iterable(windows), self._held_tokens, device, dtype)

    def _windows(self, batches: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        window, size = [], 0
        for numbers in batches:
            window.append(numbers)
            if (size := size + int(self.index["tokens"][numbers].sum())) >= WINDOW_TOKENS:
                yield window
                window, size = [], 0
        if window:
            yield window

    def _gather(self, window: list[np.ndarray]) -> list[Tokens]:
        """Parquet has no quick way to one row, and all of a large corpus's tokens do not fit in memory."""
        wanted, found = np.unique(np.concatenate(window)), {}
        for chunk in np.unique(self.chunk_of[wanted]):
            start = int(self.starts[chunk])
            for rows in read_table(self._chunks[chunk], FILE, ["id", "input_ids", "loss_mask"]):
                for number in wanted[slice(*np.searchsorted(wanted, [start, start + len(rows)]))].tolist():
                    name, ids, mask = (rows[key][number - start] for key in ("id", "input_ids", "loss_mask"))
                    found[number] = name.as_py(), ids.values.to_numpy().copy(), mask.values.to_numpy().copy()
                start += len(rows)
        return [Tokens(*zip(*(found[number] for number in numbers.tolist()), strict=True)) for numbers in window]


class InProcessProvider:
    """An engine in the trainer's process. On one device the two take turns, and states never leave it."""

    def __init__(self, engine: CaptureEngine) -> None:
        self._engine, self._asked = engine, itertools.count()

    def __call__(
        self, batches: Iterable[Tokens], held_tokens: int, device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        with closing(self.states(batches, held_tokens)) as results:
            for tokens, states in results:
                yield tokens.with_states(states.to(device, dtype))

    def states(self, batches: Iterable[Tokens], held_tokens: int) -> Generator[tuple[Tokens, Tensor], None, None]:
        """Rounded as the codec `bf16` rounds them. The first batch, and one now and then, gets the capture check."""
        asked: deque[tuple[Tokens, list[int]]] = deque()

        def request(tokens: Tokens) -> CaptureRequest:
            probed = [] if next(self._asked) % CHECK_INTERVAL else rows_to_probe(len(tokens.ids))
            asked.append((tokens, probed))
            return CaptureRequest(tokens.input_ids, tokens.ids, probed)

        # Unlike a generator, `map` goes on when `batches` has more after it had none.
        with closing(self._engine.stream(map(request, batches), held_tokens)) as results:
            for result in results:
                tokens, probed = asked.popleft()
                if probed and self._engine.check:
                    self._engine.check(_probes(tokens, probed, result.states, result.logprobs))
                yield tokens, result.states.to(torch.bfloat16)


def held_tokens(spec: StateSpec, buffer_bytes: float) -> int:
    token_bytes = spec.shape[0] * spec.shape[1] * (4 if spec.dtype == "float32" else 2)
    return int(buffer_bytes // token_bytes)


def _probes(tokens: Tokens, rows: list[int], states: Tensor, logprobs: dict[int, dict[int, float]]) -> list[Probe]:
    each = states.split([len(own) for own in tokens.input_ids])
    return [Probe(tokens.ids[n], tokens.input_ids[n], excerpt(each[n]).cpu(), None, logprobs.get(n)) for n in rows]


def read_index(chunk: Artifact) -> np.ndarray:
    records = [np.empty(0, INDEX)]
    for rows in read_table(chunk, FILE, ["row", "split", "loss_mask"]):
        lengths, masks = pc.list_value_length(rows["loss_mask"]).to_numpy(), rows["loss_mask"].flatten().to_numpy()
        answers = np.add.reduceat(masks, np.cumsum(lengths) - lengths, dtype=np.int32)
        columns = [rows["row"].to_numpy(), rows["split"].to_numpy(), lengths, answers]
        records.append(np.rec.fromarrays(columns, dtype=INDEX))
    return np.concatenate(records)
