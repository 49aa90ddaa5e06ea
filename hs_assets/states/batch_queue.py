"""The samples that wait to be captured, in batches."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from hs_assets.engines.capture import CaptureRequest
from hs_assets.engines.capture_check import rows_to_probe
from hs_assets.states.pending import PendingBatch, PendingChunk
from hs_assets.store.artifacts import Artifact
from hs_assets.tokens.chunks import StoredSample, read_samples


class Line:
    """What the engine has been sent can be taken back."""

    def __init__(self, chunks: Iterable[tuple[PendingChunk, Artifact]], batch_tokens: int) -> None:
        self.batch_tokens = batch_tokens
        self.unanswered: deque[PendingBatch] = deque()
        self._returned: deque[tuple[PendingChunk, StoredSample | None]] = deque()  # None ends a chunk
        self._fresh = (
            (chunk, one) for chunk, tokens in chunks for one in itertools.chain(read_samples(tokens), [None])
        )
        self._sent = 0  # of the unanswered

    def first(self) -> PendingBatch | None:
        return self.unanswered[0] if self.unanswered or self._form() else None

    def answer(self) -> None:
        self.unanswered.popleft()
        self._sent -= 1

    def requests(self) -> Iterator[CaptureRequest]:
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

    def drop_first(self) -> PendingChunk | None:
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
                self.unanswered.append(PendingBatch(chunk, samples, probed, last=sample is None))
                return True
            samples.append(sample)
            count += len(sample.input_ids)
        return False
