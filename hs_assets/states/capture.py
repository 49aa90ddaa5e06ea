"""Run chunks of tokens through an engine and into shards.

The device never waits: while it computes one batch, earlier ones are copied to pinned memory,
checked, hashed and written by other threads, and the next chunk starts before the last has committed.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hs_assets.errors import UserError
from hs_assets.hardware import compiled_on_cuda
from hs_assets.progress import Progress
from hs_assets.states import shards
from hs_assets.states.codec import ERROR_BOUNDS, Codec, Encoded
from hs_assets.states.spec import StateSpec
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.store.tensors import write_tensors
from hs_assets.tokens.chunks import StoredSample, read_samples

STAGING_BYTES = 2 << 30  # of encoded states that have left the engine and are not yet in the store
WRITERS = 4


class Engine(Protocol):
    batch_tokens: int

    def __call__(self, samples: Sequence[np.ndarray]) -> Tensor:
        """[tokens, layers + 1, hidden] for the samples laid end to end."""


@dataclass
class _Part:
    entries: list[dict[str, Any]]
    error: Tensor  # [layers + 1], summed over tokens


@dataclass
class _Chunk:
    writer: Writer
    cleanup: ExitStack
    parts: list[Future[_Part]] = field(default_factory=list)
    calibration: Tensor | None = None


def capture(
    chunks: Iterable[tuple[Artifact, Artifact]],
    spec: StateSpec,
    load_engine: Callable[[], Engine],
    progress: Progress,
    staging_bytes: int = STAGING_BYTES,
) -> Iterator[Manifest]:
    """For each pair of tokens and states, in order, yield the states' manifest as soon as it is committed.

    `load_engine` is called only when there is something to compute.
    """
    codec = shards.codec_of(spec)
    engine: Engine | None = None
    staged: deque[tuple[Future[_Part], int]] = deque()
    commits: deque[Future[Manifest]] = deque()
    # Left in reverse: writers finish, whole chunks commit, and only then are unfinished ones removed.
    with ExitStack() as cleanup, ThreadPoolExecutor(1) as committer, ThreadPoolExecutor(WRITERS) as writers:
        for tokens, out in chunks:
            if out.committed():
                commits.append(committer.submit(out.manifest))
                continue
            if engine is None and tokens.manifest().facts["samples"]:
                engine = load_engine()
            own = cleanup.enter_context(ExitStack())
            chunk = _Chunk(own.enter_context(Writer(out)), own)
            for samples in _batches(read_samples(tokens), engine.batch_tokens) if engine else ():
                count = sum(len(sample.input_ids) for sample in samples)
                size = count * codec.bytes_per_token
                while staged and (staged[0][0].done() or size + sum(n for _, n in staged) > staging_bytes):
                    staged.popleft()[0].result()
                while commits and commits[0].done():
                    yield commits.popleft().result()
                assert engine
                transfer = _encode(chunk, codec, engine([sample.input_ids for sample in samples]), count)
                part = writers.submit(_write, chunk.writer, len(chunk.parts), samples, transfer, spec)
                chunk.parts.append(part)
                staged.append((part, size))
                progress.advance(count)
            commits.append(committer.submit(_commit, chunk, spec))
        while commits:
            yield commits.popleft().result()


def _batches(samples: Iterable[StoredSample], batch_tokens: int) -> Iterator[list[StoredSample]]:
    batch: list[StoredSample] = []
    count = 0
    for sample in samples:
        if batch and count + len(sample.input_ids) > batch_tokens:
            yield batch
            batch, count = [], 0
        batch.append(sample)
        count += len(sample.input_ids)
    if batch:
        yield batch


class _Transfer:
    """Tensors on their way to the host, on a stream of their own."""

    def __init__(self, tensors: Encoded) -> None:
        self._tensors, self._copied = tensors, None
        if next(iter(tensors.values())).is_cuda:
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._tensors = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
            for tensor in tensors.values():
                tensor.record_stream(stream)
            self._copied = stream.record_event(torch.cuda.Event(blocking=True))

    def take(self) -> Encoded:
        if self._copied:
            self._copied.synchronize()
        tensors, self._tensors = self._tensors, {}
        return tensors


def _encode(chunk: _Chunk, codec: Codec, states: Tensor, count: int) -> _Transfer:
    if states.shape != (count, codec.layers, codec.hidden):
        raise UserError(f"The engine returned states of shape {tuple(states.shape)} for {count} tokens.")
    if chunk.calibration is None:
        chunk.calibration = codec.calibrate(states)
    encoded = codec.encode(states, chunk.calibration)
    which = torch.zeros(count, dtype=torch.long, device=states.device)
    decoded = codec.decode(encoded, chunk.calibration.repeat(2, 1, 1, 1), which, torch.float32)
    return _Transfer({**encoded, "error": _relative_error(states, decoded)})


@compiled_on_cuda
def _relative_error(states: Tensor, decoded: Tensor) -> Tensor:
    """[tokens, layers + 1]. It is not finite where the state is zero or not finite itself."""
    return (decoded - states.float()).norm(dim=-1) / states.float().norm(dim=-1)


def _write(writer: Writer, part: int, samples: list[StoredSample], transfer: _Transfer, spec: StateSpec) -> _Part:
    encoded = transfer.take()
    error = encoded.pop("error")
    if not error.isfinite().all():
        token, slot = (~error.isfinite()).nonzero()[0].tolist()
        sample = samples[np.searchsorted(np.cumsum([len(s.input_ids) for s in samples]), token, side="right")]
        raise UserError(
            f"The target gave a zero or non-finite state at {_layer_name(spec, slot)} for conversation "
            f"{sample.id!r:.80}, so its chunk was not committed. If it ran in float16, set target.dtype: bfloat16."
        )
    return _Part(shards.write_part(writer, part, samples, encoded), error.sum(0))


def _commit(chunk: _Chunk, spec: StateSpec) -> Manifest:
    with chunk.cleanup:
        parts = [part.result() for part in chunk.parts]
        chunk.parts.clear()
        entries = [entry for part in parts for entry in part.entries]
        tokens = sum(entry["tokens"] for entry in entries)
        errors = (sum((part.error for part in parts), torch.zeros(spec.shape[0])) / max(tokens, 1)).tolist()
        for slot, error in enumerate(errors):
            if error > ERROR_BOUNDS[spec.codec]:
                raise UserError(
                    f"Codec {spec.codec} changed {_layer_name(spec, slot)} by {error:.1%}, over its bound of "
                    f"{ERROR_BOUNDS[spec.codec]:.1%}, so the chunk was not committed. Set states.codec: bf16."
                )
        shards.write_index(chunk.writer, entries)
        if chunk.calibration is not None:
            write_tensors(chunk.writer, shards.CALIBRATION, {"calibration": chunk.calibration})
        rows = len({entry["row"] for entry in entries})
        facts = {"rows": rows, "samples": len(entries), "tokens": tokens, "codec_error": errors}
        return chunk.writer.commit(**facts, spec=spec.model_dump())


def _layer_name(spec: StateSpec, slot: int) -> str:
    return f"layer {spec.layers[slot]}" if slot < len(spec.layers) else "the last state"
