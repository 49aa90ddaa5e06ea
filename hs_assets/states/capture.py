"""Run chunks of tokens through an engine and into shards.

The device never waits: while it computes one batch, earlier ones are copied to pinned memory,
checked, hashed and written by other threads, and the next chunk starts before the last has committed.
A batch that runs out of memory is sent again in halves, and a row that does not fit alone is dropped.
"""

import gc
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hs_assets.errors import CheckFailed, UserError
from hs_assets.hardware import compiled_on_cuda
from hs_assets.progress import Progress
from hs_assets.states import shards
from hs_assets.states.check import CaptureCheck, Probe, excerpt, layer_name, rows_to_probe
from hs_assets.states.codec import ERROR_BOUNDS, Codec
from hs_assets.states.engine import Engine as Engine
from hs_assets.states.engine import Forward, Request, Result, Stepwise, is_out_of_memory, states_of
from hs_assets.states.spec import StateSpec
from hs_assets.states.transfer import Transfer
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.store.tensors import write_tensors
from hs_assets.tokens.chunks import StoredSample, read_samples

STAGING_BYTES = 2 << 30  # of states that have left the model and are not yet in the store
WRITERS = 4
OUT_OF_MEMORY = "out of memory"
MOST_DROPPED = 0.05  # of a chunk's rows. More say that the fault is not in the rows.
PROBE_TOKENS = 8


@dataclass
class _Part:
    entries: list[dict[str, Any]]
    error: Tensor  # [layers + 1], summed over tokens


@dataclass
class _Chunk:
    writer: Writer
    cleanup: ExitStack
    engine: str | None = None
    rows: int = 0
    drops: dict[int, str] = field(default_factory=dict)  # ids, by row
    probed: bool = False  # whether a batch that the check will look at is on its way
    parts: list[Future[_Part]] = field(default_factory=list)
    calibration: Tensor | None = None
    check: Future[dict[str, float]] | None = None


@dataclass(frozen=True)
class _Batch:
    chunk: _Chunk
    samples: list[StoredSample]
    probed: list[int]
    last: bool  # of its chunk

    def request(self) -> Request:
        return Request(
            [sample.input_ids for sample in self.samples], [sample.id for sample in self.samples], self.probed
        )


class _Line:
    """The samples that are to be captured, in batches. What the engine has been sent can be taken back."""

    def __init__(self, chunks: Iterable[tuple[_Chunk, Artifact]], batch_tokens: int) -> None:
        self.batch_tokens = batch_tokens
        self.unanswered: deque[_Batch] = deque()
        self._returned: deque[tuple[_Chunk, StoredSample | None]] = deque()  # None ends a chunk
        self._fresh = (
            (chunk, one) for chunk, tokens in chunks for one in itertools.chain(read_samples(tokens), [None])
        )
        self._sent = 0  # of the unanswered

    def first(self) -> _Batch | None:
        return self.unanswered[0] if self.unanswered or self._form() else None

    def answer(self) -> None:
        self.unanswered.popleft()
        self._sent -= 1

    def requests(self) -> Iterator[Request]:
        while self._sent < len(self.unanswered) or self._form():
            self._sent += 1
            yield self.unanswered[self._sent - 1].request()

    def take_back(self) -> None:
        for batch in reversed(self.unanswered):
            ending = [None] if batch.last else []
            self._returned.extendleft((batch.chunk, one) for one in reversed([*batch.samples, *ending]))
            batch.chunk.probed = bool(batch.chunk.parts)
        self.unanswered.clear()
        self._sent = 0

    def drop_first(self) -> _Chunk | None:
        """Returns its chunk, if that has nothing left to compute."""
        self._returned.popleft()
        return self._returned.popleft()[0] if self._returned[0][1] is None else None

    def _form(self) -> bool:
        """A chunk's first batch is the one checked, so that a fault shows at once."""
        samples: list[StoredSample] = []
        count = 0
        while item := self._returned.popleft() if self._returned else next(self._fresh, None):
            chunk, sample = item
            if sample is None or (samples and count + len(sample.input_ids) > self.batch_tokens):
                if sample:
                    self._returned.appendleft(item)
                probed = [] if chunk.probed else rows_to_probe(len(samples))
                chunk.probed = True
                self.unanswered.append(_Batch(chunk, samples, probed, last=sample is None))
                return True
            samples.append(sample)
            count += len(sample.input_ids)
        return False


def capture(
    chunks: Iterable[tuple[Artifact, Artifact]],
    spec: StateSpec,
    load_engine: Callable[[], Engine | Forward],
    progress: Progress,
    staging_bytes: int = STAGING_BYTES,
) -> Iterator[Manifest]:
    """For each pair of tokens and states, in order, yield the states' manifest as soon as it is committed.

    `load_engine` is called only when there is something to compute.
    """
    codec = shards.codec_of(spec)
    staged: deque[tuple[Future[_Part], int]] = deque()
    unreported: deque[Artifact] = deque()
    commits: dict[str, Future[Manifest]] = {}
    # Left in reverse: writers finish, whole chunks commit, and only then are unfinished ones removed.
    with ExitStack() as cleanup, ThreadPoolExecutor(1) as committer, ThreadPoolExecutor(WRITERS) as writers:

        def begin(out: Artifact, engine: str | None = None, rows: int = 0) -> _Chunk:
            own = cleanup.enter_context(ExitStack())
            return _Chunk(own.enter_context(Writer(out)), own, engine, rows)

        def to_compute() -> Iterator[tuple[Artifact, Artifact]]:
            for tokens, out in chunks:
                unreported.append(out)
                if out.committed():
                    commits[out.path] = committer.submit(out.manifest)
                elif tokens.manifest().facts["samples"]:
                    yield tokens, out
                else:
                    commits[out.path] = committer.submit(_commit, begin(out), spec)

        remaining = to_compute()
        if first := next(remaining, None):
            loaded = load_engine()
            engine = loaded if isinstance(loaded, Engine) else Stepwise(loaded)
            held_tokens = staging_bytes // 2 // engine.token_bytes if engine.token_bytes else 0
            room = staging_bytes - held_tokens * engine.token_bytes
            batch_tokens = min(engine.batch_tokens, held_tokens // 2) if engine.token_bytes else engine.batch_tokens
            # The engine reads ahead of this loop, and across the ends of chunks.
            pairs = itertools.chain([first], remaining)
            begun = ((begin(out, engine.name, tokens.manifest().facts["rows"]), tokens) for tokens, out in pairs)
            line, failed = _Line(begun, batch_tokens), None
            while line.first():
                with closing(engine.stream(line.requests(), held_tokens)) as results:
                    while batch := line.first():
                        chunk, count = batch.chunk, sum(len(sample.input_ids) for sample in batch.samples)
                        size = count * codec.bytes_per_token
                        while staged and (staged[0][0].done() or size + sum(n for _, n in staged) > room):
                            staged.popleft()[0].result()
                        while unreported and (commit := commits.get(unreported[0].path)) and commit.done():
                            unreported.popleft()
                            yield commit.result()
                        if chunk.check and chunk.check.done():
                            chunk.check.result()
                        if not (computed := _compute(results, batch, codec, count)):
                            break
                        line.answer()
                        transfer, excerpts, logprobs = computed
                        part = writers.submit(_write, chunk.writer, len(chunk.parts), batch.samples, transfer, spec)
                        if excerpts and engine.check:
                            chunk.check = committer.submit(_check, engine.check, batch, part, excerpts, logprobs)
                        chunk.parts.append(part)
                        staged.append((part, size))
                        progress.advance(count)
                        if batch.last:
                            commits[chunk.writer.artifact.path] = committer.submit(_commit, chunk, spec)
                if not batch:
                    break
                while staged:
                    staged.popleft()[0].result()
                _free_memory()
                line.take_back()
                if len(batch.samples) > 1:
                    line.batch_tokens = count // 2
                    progress.say(f"Out of memory. Going on with batches of {line.batch_tokens:,} tokens.")
                elif failed is not batch.samples[0]:  # it gets a second try, with nothing else on the device
                    failed, line.batch_tokens = batch.samples[0], min(line.batch_tokens, count)
                else:
                    _drop(engine, chunk, batch.samples[0])
                    progress.advance(count)
                    line.batch_tokens = batch_tokens  # the fault was that row's
                    if line.drop_first():
                        commits[chunk.writer.artifact.path] = committer.submit(_commit, chunk, spec)
        for out in unreported:
            yield commits[out.path].result()


def _compute(
    results: Iterator[Result], batch: _Batch, codec: Codec, count: int
) -> tuple[Transfer, Transfer | None, dict[int, dict[int, float]]] | None:
    """Nothing, if memory ran out."""
    try:
        result = next(results)
        return *_encode(batch, codec, result.states, count), result.logprobs
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None


def _free_memory() -> None:
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()


def _drop(engine: Engine, chunk: _Chunk, sample: StoredSample) -> None:
    """A drop is for good, so a device that is merely full must not cause one."""
    chunk.drops[sample.row] = sample.id
    try:
        states_of(engine, [sample.input_ids[:PROBE_TOKENS]])
        if len(chunk.drops) <= max(1, MOST_DROPPED * chunk.rows):
            return
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    raise UserError(
        f"The target runs out of memory on conversation {sample.id!r:.80} alone ({len(sample.input_ids):,} tokens), "
        "and on others, so their chunk was not committed. Free the device, or lower tokens.max_length."
    )


def _encode(batch: _Batch, codec: Codec, states: Tensor, count: int) -> tuple[Transfer, Transfer | None]:
    """What is to be stored, and what the capture check needs."""
    chunk = batch.chunk
    if states.shape != (count, codec.layers, codec.hidden):
        raise UserError(f"The engine returned states of shape {tuple(states.shape)} for {count} tokens.")
    if chunk.calibration is None:
        chunk.calibration = codec.calibrate(states)
    encoded = codec.encode(states, chunk.calibration)
    which = torch.zeros(count, dtype=torch.long, device=states.device)
    decoded = codec.decode(encoded, chunk.calibration.repeat(2, 1, 1, 1), which, torch.float32)
    bounds = np.cumsum([0, *(len(sample.input_ids) for sample in batch.samples)]).tolist()
    excerpts = {f"states {row}": excerpt(states[bounds[row] : bounds[row + 1]]) for row in batch.probed}
    excerpts |= {f"stored {row}": decoded[bounds[row + 1] - 1, -1].clone() for row in batch.probed}
    transfer = Transfer({**encoded, "error": _relative_error(states, decoded)})
    return transfer, Transfer(excerpts) if excerpts else None


@compiled_on_cuda
def _relative_error(states: Tensor, decoded: Tensor) -> Tensor:
    """[tokens, layers + 1]. It is not finite where the state is zero or not finite itself."""
    return (decoded - states.float()).norm(dim=-1) / states.float().norm(dim=-1)


def _write(writer: Writer, part: int, samples: list[StoredSample], transfer: Transfer, spec: StateSpec) -> _Part:
    encoded = transfer.take()
    error = encoded.pop("error")
    if not error.isfinite().all():
        token, slot = (~error.isfinite()).nonzero()[0].tolist()
        sample = samples[np.searchsorted(np.cumsum([len(s.input_ids) for s in samples]), token, side="right")]
        raise CheckFailed(
            f"The target gave a zero or non-finite state at {layer_name(spec, slot)} for conversation "
            f"{sample.id!r:.80}, so its chunk was not committed. If it ran in float16, set target.dtype: bfloat16. "
            "If it ran in vLLM, try states.engine: torch."
        )
    return _Part(shards.write_part(writer, part, samples, encoded), error.sum(0))


def _check(
    check: CaptureCheck, batch: _Batch, part: Future[_Part], transfer: Transfer, logprobs: dict[int, dict[int, float]]
) -> dict[str, float]:
    part.result()  # a zero state has a message of its own
    taken, probes = transfer.take(), []
    for row in batch.probed:
        sample = batch.samples[row]
        probes.append(
            Probe(sample.id, sample.input_ids, taken[f"states {row}"], taken[f"stored {row}"], logprobs.get(row))
        )
    return check(probes)


def _commit(chunk: _Chunk, spec: StateSpec) -> Manifest:
    with chunk.cleanup:
        parts = [part.result() for part in chunk.parts]
        chunk.parts.clear()
        figures = chunk.check.result() if chunk.check else {}
        entries = [entry for part in parts for entry in part.entries]
        tokens = sum(entry["tokens"] for entry in entries)
        errors = (sum((part.error for part in parts), torch.zeros(spec.shape[0])) / max(tokens, 1)).tolist()
        for slot, error in enumerate(errors):
            if error > ERROR_BOUNDS[spec.codec]:
                raise UserError(
                    f"Codec {spec.codec} changed {layer_name(spec, slot)} by {error:.1%}, over its bound of "
                    f"{ERROR_BOUNDS[spec.codec]:.1%}, so the chunk was not committed. Set states.codec: bf16."
                )
        entries = [entry for entry in entries if entry["row"] not in chunk.drops]  # a row may have several samples
        shards.write_index(chunk.writer, entries)
        if chunk.calibration is not None:
            write_tensors(chunk.writer, shards.CALIBRATION, {"calibration": chunk.calibration})
        drops = [
            {"row": row, "reason": OUT_OF_MEMORY, "example": f"id {name:.80}"} for row, name in chunk.drops.items()
        ]
        facts = {**shards.counts(entries), "codec_error": errors, "drops": drops, "truncated": []}
        return chunk.writer.commit(**facts, engine=chunk.engine, capture_check=figures, spec=spec.model_dump())
