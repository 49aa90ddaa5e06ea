"""Writes chunks of answers: chunks of conversations, row for row, with the answers that the target generates.

The engine stays full from the first row to the last: while a chunk waits for its longest answers, the next ones begin.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from hs_assets.answers.journal import FinishedRow, Journal
from hs_assets.answers.turns import Turns
from hs_assets.conversations.chunks import FILE, SCHEMA, TOMBSTONE, is_tombstone, read_conversations, to_row
from hs_assets.conversations.conversation import Conversation, InvalidRow
from hs_assets.engines.generation import GenerationEngine
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.store.leases import lease
from hs_assets.store.tables import write_table
from hs_assets.utils.progress import Progress

MAX_OPEN_CHUNKS = 64  # each holds a temporary file, and a few megabytes of memory


def regenerate(
    chunks: Iterable[tuple[Artifact, Artifact]],
    rewrite: Callable[[Conversation], Turns],
    engine: Callable[[], GenerationEngine],
    progress: Progress,
) -> Iterator[Manifest]:
    """Have the target answer each chunk of conversations, and yield the manifests in order as they are committed.

    `chunks` pairs each chunk with the place for its answers. Rows that an earlier run saved are not answered again.
    `engine` is called only when there is something to ask, and then every time, so it must cache its result.
    """
    with closing(_OpenChunks()) as open_chunks:
        in_flight = _RowsInFlight(engine, progress)

        def collect() -> Iterator[Manifest]:
            in_flight.collect()
            yield from open_chunks.commit_finished()

        for conversations, out in chunks:
            chunk = open_chunks.add(conversations, out)
            for number, row in chunk.unanswered_rows(progress):
                in_flight.start(_Row(chunk, number, row, rewrite(row)))
                while in_flight.is_full():
                    yield from collect()
            yield from open_chunks.commit_finished()
            while len(open_chunks) >= MAX_OPEN_CHUNKS:
                yield from collect()
        while open_chunks:
            yield from collect()


def read_answers(artifact: Artifact) -> Iterator[Conversation | None]:
    """Yield each conversation of a chunk of answers, or None for a row that was dropped."""
    return (None if is_tombstone(row) else row for row in read_conversations(artifact))


class _Chunk:
    """A chunk from its first request until its commit."""

    def __init__(self, conversations: Artifact, out: Artifact) -> None:
        self._conversations = conversations
        self._out = out
        self._manifest = out.committed()
        self._is_read = False
        self._writer: Writer | None = None
        self.rows_in_flight = 0
        with ExitStack() as cleanup:
            cleanup.enter_context(lease(out.store))
            self.journal = cleanup.enter_context(closing(Journal(out)))
            self._cleanup = cleanup.pop_all()

    def unanswered_rows(self, progress: Progress) -> Iterator[tuple[int, Conversation]]:
        """Yield each row that needs the target, with its number. The other rows count as progress."""
        for number, row in enumerate(() if self._manifest else read_conversations(self._conversations)):
            if is_tombstone(row) or self.journal.get(number):
                progress.advance(1)
            else:
                yield number, row
        self._is_read = True

    def start_clock(self) -> None:
        """Open the writer, which times the chunk. Only the oldest chunk's runs, so that their times add up."""
        if not self._writer and not self._manifest:
            self._writer = self._cleanup.enter_context(Writer(self._out))

    def commit_if_finished(self) -> Manifest | None:
        """Return the chunk's manifest, or None while any of its rows is unanswered."""
        if self._writer and self._is_read and not self.rows_in_flight:
            self.journal.save()  # in case the commit fails
            return _commit(self._writer, self._conversations, self.journal)
        return self._manifest if self._is_read else None

    def close(self) -> None:
        """Save the finished rows, and remove the files of a commit that did not happen."""
        with self._cleanup:
            self.journal.save()


class _OpenChunks:
    """The chunks that have begun and are not reported yet, oldest first."""

    def __init__(self) -> None:
        self._chunks: deque[_Chunk] = deque()

    def __len__(self) -> int:
        return len(self._chunks)

    def add(self, conversations: Artifact, out: Artifact) -> _Chunk:
        self._chunks.append(_Chunk(conversations, out))
        self._chunks[0].start_clock()
        return self._chunks[-1]

    def commit_finished(self) -> Iterator[Manifest]:
        """Commit the oldest chunks as far as they are finished, and save the other chunks' rows if that is due."""
        while self._chunks and (manifest := self._chunks[0].commit_if_finished()):
            self._chunks.popleft().close()
            if self._chunks:
                self._chunks[0].start_clock()
            yield manifest
        for chunk in self._chunks:
            chunk.journal.save_if_due()

    def close(self) -> None:
        with ExitStack() as cleanup:
            for chunk in self._chunks:
                cleanup.callback(chunk.close)


@dataclass(frozen=True)
class _Row:
    """A conversation that is being answered."""

    chunk: _Chunk
    number: int  # in its chunk
    conversation: Conversation
    turns: Turns


class _RowsInFlight:
    """The conversations that the engine is answering, each with one request at a time."""

    def __init__(self, engine: Callable[[], GenerationEngine], progress: Progress) -> None:
        self._engine = engine
        self._progress = progress
        self._keys = count()
        self._rows: dict[int, _Row] = {}  # by the key of their requests

    def start(self, row: _Row) -> None:
        key = next(self._keys)
        self._rows[key] = row
        row.chunk.rows_in_flight += 1
        self._advance(key, None)

    def is_full(self) -> bool:
        return bool(self._rows) and len(self._rows) >= self._engine().concurrency

    def collect(self) -> None:
        """Let the engine work for a while, and give each reply to its row."""
        for key, reply in self._engine().collect():
            self._advance(key, reply)

    def _advance(self, key: int, reply: Any) -> None:
        """Give a row its reply, or None at the start. Then submit its next request, or record it as finished."""
        row = self._rows[key]
        try:
            request = row.turns.send(reply)
        except StopIteration as end:
            self._finish(key, FinishedRow(**vars(end.value)))
        except InvalidRow as problem:
            example = problem.at(f"id {row.conversation.id:.80}")
            self._finish(key, FinishedRow(drop={"reason": problem.reason, "example": example}))
        else:
            self._engine().submit(key, request)

    def _finish(self, key: int, finished: FinishedRow) -> None:
        row = self._rows.pop(key)
        row.chunk.journal.add(row.number, finished)
        row.chunk.rows_in_flight -= 1
        self._progress.advance(1)


def _commit(writer: Writer, conversations: Artifact, journal: Journal) -> Manifest:
    """Write the journal's rows in order, and publish the manifest with their counts."""
    facts: dict[str, Any] = {"rows": 0, "tokens": 0, "drops": [], "truncated": [], "cut": []}

    def rows() -> Iterator[dict[str, Any]]:
        for number, row in enumerate(read_conversations(conversations)):
            if is_tombstone(row):
                yield TOMBSTONE
                continue
            finished = journal.get(number)
            assert finished
            _count(facts, number, finished)
            yield to_row(replace(row, messages=finished.messages))

    write_table(writer, FILE, SCHEMA, rows())
    return writer.commit(**facts, resumed_tokens=journal.resumed_tokens)


def _count(facts: dict[str, Any], number: int, row: FinishedRow) -> None:
    """Add one row to the counts of the manifest."""
    facts["tokens"] += row.tokens
    if row.drop:
        facts["drops"].append({"row": number, **row.drop})
    else:
        facts["rows"] += 1
    if row.truncated:
        facts["truncated"].append(number)
    facts["cut"] += [number for message in row.messages if message.get("cut")]  # once for each answer
