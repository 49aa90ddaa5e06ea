"""Groups the sequences that wait to be captured into batches, and takes batches back after memory runs out."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

from hs_assets.engines.capture import CaptureRequest
from hs_assets.engines.capture_check import rows_to_probe
from hs_assets.states.pending import PendingBatch, PendingChunk
from hs_assets.states.plan import TokenSequence

Item = tuple[PendingChunk, TokenSequence | None]  # None marks the end of the chunk


class BatchQueue:
    """A queue with two readers: the engine, which reads ahead, and the loop that takes the engine's results.

    A batch stays in the queue until that loop pops it. No batch holds sequences of two chunks.
    """

    def __init__(self, chunks: Iterable[PendingChunk], batch_tokens: int, max_repetition: int) -> None:
        """`chunks` is read only as far as batches are needed.

        A batch has at most `batch_tokens` distinct tokens, and `max_repetition` times as many with their repeats.
        """
        self.batch_tokens = batch_tokens
        self._max_repetition = max_repetition
        self._unread = _items(chunks)
        self._requeued: deque[Item] = deque()
        self._batches: deque[PendingBatch] = deque()
        self._sent = 0  # how many of `_batches` the engine has read

    def requests(self) -> Iterator[CaptureRequest]:
        """Yield a request for each batch that the engine has not read."""
        while self._sent < len(self._batches) or self._add_batch():
            self._sent += 1
            yield self._batches[self._sent - 1].request()

    def peek(self) -> PendingBatch | None:
        """Return the batch whose result comes next, or None if no sequences are left."""
        if self._batches or self._add_batch():
            return self._batches[0]
        return None

    def pop(self) -> None:
        """Remove the first batch, whose result has been taken."""
        self._batches.popleft()
        self._sent -= 1

    def requeue(self) -> None:
        """Break up all batches, so that their sequences are batched again, in order, at the current size."""
        for batch in reversed(self._batches):
            if batch.last:
                self._requeued.appendleft((batch.chunk, None))
            self._requeued.extendleft((batch.chunk, sequence) for sequence in reversed(batch.sequences))
            batch.chunk.probed = bool(batch.chunk.parts)
        self._batches.clear()
        self._sent = 0

    def halve(self, batch: PendingBatch) -> None:
        """Limit the batches to half the size of this one."""
        self.batch_tokens = self._size(batch.tokens, batch.distinct_tokens) // 2

    def drop_first_sequence(self, replacement: TokenSequence | None) -> bool:
        """After `requeue`, remove or replace the first sequence. Return whether none is left of its chunk."""
        chunk, _ = self._requeued.popleft()
        if replacement:
            self._requeued.appendleft((chunk, replacement))
        _, following = self._requeued[0]
        if following is None:
            self._requeued.popleft()
        return following is None

    def _next_item(self) -> Item | None:
        return self._requeued.popleft() if self._requeued else next(self._unread, None)

    def _add_batch(self) -> bool:
        """Append one batch, and return False if there were no sequences left for it."""
        sequences: list[TokenSequence] = []
        tokens = 0
        distinct_tokens = 0
        while item := self._next_item():
            chunk, sequence = item
            if sequence is None:
                self._append(chunk, sequences, distinct_tokens, last=True)
                return True
            length = len(sequence.input_ids)
            unshared = length - chunk.plan.shared_length(sequences[-1], sequence) if sequences else length
            if sequences and self._size(tokens + length, distinct_tokens + unshared) > self.batch_tokens:
                self._requeued.appendleft(item)
                self._append(chunk, sequences, distinct_tokens, last=False)
                return True
            sequences.append(sequence)
            tokens += length
            distinct_tokens += unshared
        return False

    def _size(self, tokens: int, distinct_tokens: int) -> int:
        """Return the least `batch_tokens` that allows such a batch."""
        return max(distinct_tokens, math.ceil(tokens / self._max_repetition))

    def _append(self, chunk: PendingChunk, sequences: list[TokenSequence], distinct_tokens: int, last: bool) -> None:
        # The capture check looks at a chunk's first batch, so that a fault shows at once.
        probed = [] if chunk.probed else rows_to_probe(len(sequences))
        chunk.probed = True
        self._batches.append(PendingBatch(chunk, sequences, distinct_tokens, probed, last))


def _items(chunks: Iterable[PendingChunk]) -> Iterator[Item]:
    for chunk in chunks:
        for sequence in chunk.plan.sequences():
            yield chunk, sequence
        yield chunk, None
