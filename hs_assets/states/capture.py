"""Runs chunks of tokens through an engine, and stores their hidden states as shards.

The device never waits: while it computes one batch, other threads copy earlier ones to pinned memory, check, hash and
write them, and the next chunk starts before the last one has committed.
A sample that is a prefix of another is not sent to the engine, and a shared prefix is stored once.
A batch that runs out of memory is sent again in halves, and a row that does not fit alone is dropped.
"""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

from hs_assets.engines.capture import CaptureEngine, CaptureResult, capture_batch
from hs_assets.engines.capture_check import CaptureCheck
from hs_assets.states import shards
from hs_assets.states.batch_queue import BatchQueue
from hs_assets.states.pending import (
    EncodedResult,
    Part,
    PendingBatch,
    PendingChunk,
    check_batch,
    commit_chunk,
    encode_batch,
    write_batch,
)
from hs_assets.states.plan import CapturePlan, TokenSequence
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.store.specs import StateSpec
from hs_assets.tokens.chunks import read_samples
from hs_assets.utils.errors import UserError
from hs_assets.utils.memory import free_memory, is_out_of_memory
from hs_assets.utils.progress import Progress

STAGING_BYTES = 2 << 30  # the most that states may take between leaving the model and reaching the store
WRITER_THREADS = 4
# The torch engine computes a shared prefix once in each batch, so such a batch may be this many times as long.
MAX_REPETITION = 4
MAX_DROPPED_SHARE = 0.05  # of a chunk's rows. If more run out of memory, the fault is not in the rows
PROBE_TOKENS = 8  # in the batch that tests whether the device has any room left

ChunkPair = tuple[Artifact, Artifact]  # a chunk's tokens, and where its states go


def capture(
    chunks: Iterable[ChunkPair],
    spec: StateSpec,
    load_engine: Callable[[], CaptureEngine],
    progress: Progress,
    staging_bytes: int = STAGING_BYTES,
) -> Iterator[Manifest]:
    """Capture the states of each chunk, and yield their manifests in order, each as soon as it is committed.

    `load_engine` is called only if there is something to compute.
    """
    # These end in reverse order: writes finish, whole chunks commit, and only then are unfinished chunks removed.
    with ExitStack() as cleanup, ThreadPoolExecutor(1) as committer, ThreadPoolExecutor(WRITER_THREADS) as writers:
        output = ShardOutput(spec, cleanup, committer, writers)
        missing = output.missing(chunks)
        if first := next(missing, None):
            remaining = itertools.chain([first], missing)
            yield from Capture(load_engine(), spec, remaining, output, progress, staging_bytes).run()
        yield from output.remaining_manifests()


class Capture:
    """The loop that takes each batch's states from the engine, encodes them, and hands them to the output."""

    def __init__(
        self,
        engine: CaptureEngine,
        spec: StateSpec,
        chunks: Iterable[ChunkPair],
        output: "ShardOutput",
        progress: Progress,
        staging_bytes: int,
    ) -> None:
        self._engine = engine
        self._codec = shards.codec_of(spec)
        self._output = output
        self._progress = progress
        self._held_tokens = 0
        self._full_batch_tokens = engine.batch_tokens
        max_repetition = MAX_REPETITION
        if engine.token_bytes:  # it computes ahead, so it gets half of the staging memory, for two batches or more
            self._held_tokens = staging_bytes // 2 // engine.token_bytes
            self._full_batch_tokens = min(engine.batch_tokens, self._held_tokens // 2)
            max_repetition = 1  # it holds every repeat of a state
        self._output_bytes = staging_bytes - self._held_tokens * engine.token_bytes
        # A chunk is begun when the engine first reads from it, which may be before the last one has ended.
        begun = (output.begin(tokens, out, engine.name) for tokens, out in chunks)
        self._queue = BatchQueue(begun, self._full_batch_tokens, max_repetition)
        self._retried: TokenSequence | None = None  # the last sequence that ran out of memory alone

    def run(self) -> Iterator[Manifest]:
        """Compute every batch, and yield the manifests of the chunks that commit in the meantime."""
        while self._queue.peek():
            failed = yield from self._stream()
            if failed:
                self._back_off(failed)

    def _stream(self) -> Generator[Manifest, None, PendingBatch | None]:
        """Compute batches until none is left, or until one runs out of memory. Return that one."""
        with closing(self._engine.stream(self._queue.requests(), self._held_tokens)) as results:
            while batch := self._queue.peek():
                size = batch.distinct_tokens * self._codec.bytes_per_token
                self._output.wait_until_staged_at_most(self._output_bytes - size)
                yield from self._output.finished_manifests()
                batch.chunk.raise_if_check_failed()
                encoded = self._encode_next(results, batch)
                if encoded is None:
                    return batch
                self._queue.pop()
                plan = batch.chunk.plan
                plan.mark_captured(encoded.segments)
                self._output.write(batch, encoded, size, self._engine.check)
                self._progress.advance(sum(sample["tokens"] for sample in plan.samples_ending_with(encoded.segments)))
                if batch.last:
                    self._output.commit(batch.chunk)
        return None

    def _encode_next(self, results: Iterator[CaptureResult], batch: PendingBatch) -> EncodedResult | None:
        """Return the engine's next result, encoded and on its way to the host, or None if memory ran out."""
        try:
            return encode_batch(batch, self._codec, next(results))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return None

    def _back_off(self, batch: PendingBatch) -> None:
        """Empty the device after this batch ran out of memory, and decide how to go on."""
        self._output.wait_for_writes()
        free_memory()
        self._queue.requeue()
        sequence = batch.sequences[0]
        if len(batch.sequences) > 1:
            self._queue.halve(batch)
            self._progress.say(f"Out of memory. Retrying with batches of {self._queue.batch_tokens:,} tokens.")
        elif sequence is not self._retried:  # it gets a second try, with nothing else on the device
            self._retried = sequence
            self._queue.batch_tokens = min(self._queue.batch_tokens, batch.tokens)
        else:
            self._drop(batch.chunk, sequence)

    def _drop(self, chunk: PendingChunk, sequence: TokenSequence) -> None:
        """Drop the rows of a sequence that does not fit alone. A drop is permanent, so a full device must cause none.

        The longest sample that is a prefix of it is tried in its place.
        """
        samples = chunk.plan.samples_ending_with([sequence.last_segment])
        chunk.drops |= {sample["row"]: sample["id"] for sample in samples}
        if not self._fits(sequence, PROBE_TOKENS) or len(chunk.drops) > max(1, MAX_DROPPED_SHARE * chunk.rows):
            raise UserError(
                f"The target runs out of memory on conversation {sequence.id!r:.80} alone ({len(sequence.input_ids):,} "
                "tokens), and on others, so their chunk was not committed. Free the device, or lower tokens.max_length."
            )
        self._progress.advance(sum(sample["tokens"] for sample in samples))
        self._queue.batch_tokens = self._full_batch_tokens  # the fault was that row's
        if self._queue.drop_first_sequence(chunk.plan.shorter_sequence(sequence)):
            self._output.commit(chunk)

    def _fits(self, sequence: TokenSequence, tokens: int) -> bool:
        """Return whether the engine has the memory for the first `tokens` of a sequence."""
        try:
            capture_batch(self._engine, [sequence.input_ids[:tokens]])
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True


class ShardOutput:
    """Writes, checks and commits chunks on background threads, and hands out their manifests in order."""

    def __init__(self, spec: StateSpec, cleanup: ExitStack, committer: Executor, writers: Executor) -> None:
        """`committer` has one thread, so that a chunk's check ends before its commit begins."""
        self._spec = spec
        self._cleanup = cleanup
        self._committer = committer
        self._writers = writers
        self._staged: deque[tuple[Future[Part], int]] = deque()  # each unfinished write, with its bytes
        self._unreported: deque[Artifact] = deque()
        self._commits: dict[str, Future[Manifest]] = {}  # by the chunk's path

    def missing(self, chunks: Iterable[ChunkPair]) -> Iterator[ChunkPair]:
        """Yield the chunks that need the engine. Those that are committed, or have no samples, are settled here."""
        for tokens, out in chunks:
            self._unreported.append(out)
            if out.committed():
                self._commits[out.path] = self._committer.submit(out.manifest)
            elif tokens.manifest().facts["samples"]:
                yield tokens, out
            else:
                self.commit(self.begin(tokens, out))

    def begin(self, tokens: Artifact, out: Artifact, engine: str | None = None) -> PendingChunk:
        """Plan a chunk's capture, and open it for writing. Its files are removed unless it commits."""
        plan = CapturePlan(read_samples(tokens))
        cleanup = self._cleanup.enter_context(ExitStack())
        return PendingChunk(cleanup.enter_context(Writer(out)), cleanup, plan, engine, tokens.manifest().facts["rows"])

    def write(self, batch: PendingBatch, encoded: EncodedResult, size: int, check: CaptureCheck | None) -> None:
        """Start to write a batch of `size` bytes as its chunk's next part, and to check it if it is probed."""
        chunk = batch.chunk
        number = len(chunk.parts)
        part = self._writers.submit(write_batch, batch, number, encoded, self._spec)
        if encoded.excerpts and check:
            chunk.check = self._committer.submit(check_batch, check, batch, part, encoded.excerpts, encoded.logprobs)
        chunk.parts.append(part)
        self._staged.append((part, size))

    def commit(self, chunk: PendingChunk) -> None:
        """Commit the chunk once its parts are written and checked."""
        self._commits[chunk.writer.artifact.path] = self._committer.submit(commit_chunk, chunk, self._spec)

    def wait_until_staged_at_most(self, limit: int) -> None:
        """Wait until the unfinished writes hold at most `limit` bytes. Raises the error of any write that failed."""
        while self._staged:
            oldest, _ = self._staged[0]
            if not oldest.done() and sum(size for _, size in self._staged) <= limit:
                return
            self._staged.popleft()
            oldest.result()

    def wait_for_writes(self) -> None:
        while self._staged:
            oldest, _ = self._staged.popleft()
            oldest.result()

    def finished_manifests(self) -> Iterator[Manifest]:
        """Yield the next manifests in order, as far as their commits have ended. Does not wait."""
        while self._unreported:
            commit = self._commits.get(self._unreported[0].path)
            if commit is None or not commit.done():
                return
            self._unreported.popleft()
            yield commit.result()

    def remaining_manifests(self) -> Iterator[Manifest]:
        """Wait for each commit that has not been reported, and yield its manifest."""
        for out in self._unreported:
            yield self._commits[out.path].result()
