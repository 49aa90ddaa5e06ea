"""Run chunks of tokens through an engine and into shards.

The device never waits: while it computes one batch, earlier ones are copied to pinned memory,
checked, hashed and written by other threads, and the next chunk starts before the last has committed.
A batch that runs out of memory is sent again in halves, and a row that does not fit alone is dropped.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

from hs_assets.engines.capture import CaptureEngine, CaptureResult, Forward, SynchronousEngine, capture_batch
from hs_assets.states import shards
from hs_assets.states.batch_queue import Line
from hs_assets.states.codec import Codec
from hs_assets.states.pending import (
    Part,
    PendingBatch,
    PendingChunk,
    check_batch,
    commit_chunk,
    encode_batch,
    write_batch,
)
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.store.specs import StateSpec
from hs_assets.tokens.chunks import StoredSample
from hs_assets.utils.errors import UserError
from hs_assets.utils.memory import free_memory, is_out_of_memory
from hs_assets.utils.progress import Progress
from hs_assets.utils.transfer import Transfer

STAGING_BYTES = 2 << 30  # of states that have left the model and are not yet in the store
WRITERS = 4
MOST_DROPPED = 0.05  # of a chunk's rows. More say that the fault is not in the rows.
PROBE_TOKENS = 8


def capture(
    chunks: Iterable[tuple[Artifact, Artifact]],
    spec: StateSpec,
    load_engine: Callable[[], CaptureEngine | Forward],
    progress: Progress,
    staging_bytes: int = STAGING_BYTES,
) -> Iterator[Manifest]:
    """For each pair of tokens and states, in order, yield the states' manifest as soon as it is committed.

    `load_engine` is called only when there is something to compute.
    """
    codec = shards.codec_of(spec)
    staged: deque[tuple[Future[Part], int]] = deque()
    unreported: deque[Artifact] = deque()
    commits: dict[str, Future[Manifest]] = {}
    # Left in reverse: writers finish, whole chunks commit, and only then are unfinished ones removed.
    with ExitStack() as cleanup, ThreadPoolExecutor(1) as committer, ThreadPoolExecutor(WRITERS) as writers:

        def begin(out: Artifact, engine: str | None = None, rows: int = 0) -> PendingChunk:
            own = cleanup.enter_context(ExitStack())
            return PendingChunk(own.enter_context(Writer(out)), own, engine, rows)

        def to_compute() -> Iterator[tuple[Artifact, Artifact]]:
            for tokens, out in chunks:
                unreported.append(out)
                if out.committed():
                    commits[out.path] = committer.submit(out.manifest)
                elif tokens.manifest().facts["samples"]:
                    yield tokens, out
                else:
                    commits[out.path] = committer.submit(commit_chunk, begin(out), spec)

        remaining = to_compute()
        if first := next(remaining, None):
            loaded = load_engine()
            engine = loaded if isinstance(loaded, CaptureEngine) else SynchronousEngine(loaded)
            held_tokens = staging_bytes // 2 // engine.token_bytes if engine.token_bytes else 0
            room = staging_bytes - held_tokens * engine.token_bytes
            batch_tokens = min(engine.batch_tokens, held_tokens // 2) if engine.token_bytes else engine.batch_tokens
            # The engine reads ahead of this loop, and across the ends of chunks.
            pairs = itertools.chain([first], remaining)
            begun = ((begin(out, engine.name, tokens.manifest().facts["rows"]), tokens) for tokens, out in pairs)
            line, failed = Line(begun, batch_tokens), None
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
                        part = writers.submit(
                            write_batch, chunk.writer, len(chunk.parts), batch.samples, transfer, spec
                        )
                        if excerpts and engine.check:
                            chunk.check = committer.submit(check_batch, engine.check, batch, part, excerpts, logprobs)
                        chunk.parts.append(part)
                        staged.append((part, size))
                        progress.advance(count)
                        if batch.last:
                            commits[chunk.writer.artifact.path] = committer.submit(commit_chunk, chunk, spec)
                if not batch:
                    break
                while staged:
                    staged.popleft()[0].result()
                free_memory()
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
                        commits[chunk.writer.artifact.path] = committer.submit(commit_chunk, chunk, spec)
        for out in unreported:
            yield commits[out.path].result()


def _compute(
    results: Iterator[CaptureResult], batch: PendingBatch, codec: Codec, count: int
) -> tuple[Transfer, Transfer | None, dict[int, dict[int, float]]] | None:
    """Nothing, if memory ran out."""
    try:
        result = next(results)
        return *encode_batch(batch, codec, result.states, count), result.logprobs
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None


def _drop(engine: CaptureEngine, chunk: PendingChunk, sample: StoredSample) -> None:
    """A drop is for good, so a device that is merely full must not cause one."""
    chunk.drops[sample.row] = sample.id
    try:
        capture_batch(engine, [sample.input_ids[:PROBE_TOKENS]])
        if len(chunk.drops) <= max(1, MOST_DROPPED * chunk.rows):
            return
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    raise UserError(
        f"The target runs out of memory on conversation {sample.id!r:.80} alone ({len(sample.input_ids):,} tokens), "
        "and on others, so their chunk was not committed. Free the device, or lower tokens.max_length."
    )
