"""Turn the records of a dataset's files into conversations, and count those that are dropped."""

import math
import posixpath
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

import xxhash

from hs_assets.conversations.conversation import NOT_A_CALL, TOO_DEEP, DropStats, InvalidRow
from hs_assets.conversations.formats.batch import half_of
from hs_assets.conversations.formats.columns import UNKNOWN, AmbiguousColumns
from hs_assets.conversations.formats.detect import FormatDetector
from hs_assets.conversations.joining import Joiner
from hs_assets.conversations.readers.files import DatasetFiles
from hs_assets.conversations.readers.hints import RowHints
from hs_assets.conversations.readers.records import is_log
from hs_assets.conversations.reading import read_file
from hs_assets.conversations.redaction import ONLY_TOKENS, Redactor
from hs_assets.conversations.samples import sample_of
from hs_assets.conversations.synthesized import placeholder
from hs_assets.conversations.where import NOT_WANTED, RowFilter
from hs_assets.conversations.window import Row, record_time
from hs_assets.recipe.data import DatasetSettings

MAX_UNRECOGNISED_ROWS = 10_000  # reading stops here if no row's columns have been understood


class RowReader:
    """Reads the files that it is asked for, up to the dataset's `limit`. `stats_of` gives each file's statistics."""

    def __init__(
        self,
        settings: DatasetSettings,
        samples: int,
        files: DatasetFiles,
        detector: FormatDetector,
        database: sqlite3.Connection,
        stats_of: Callable[[str], DropStats],
    ) -> None:
        self._settings = settings
        self._samples = samples
        self._files = files
        self._detector = detector
        self._stats_of = stats_of
        self._hints = RowHints(detector.is_column, detector.is_row, detector.is_row_list)
        self._joiner = Joiner(database)
        self._filter = RowFilter(settings.where or {})
        self._redactor = Redactor(settings.redact or ())
        self._rows_left = settings.limit or math.inf
        self._unrecognised = 0
        self._has_kept_a_row = False
        self.first_ambiguous: AmbiguousColumns | None = None
        self.joined_ids: dict[str, list[int]] = defaultdict(list)  # by file: hashes of the ids of its halves of calls

    @property
    def unseen_columns(self) -> dict[str, str]:
        """Return the columns that the recipe names and that no row has had, each with the key that names it."""
        columns = dict.fromkeys(self._detector.unseen_columns, "columns")
        return columns | dict.fromkeys(self._filter.unseen_fields, "where")

    def count_unread(self, stats: DropStats) -> None:
        """Count the files that the listing has passed over."""
        for name in self._files.unread:
            stats.skip_file(self.redacted(self._files.root + name))

    def all_rows(self) -> Generator[Row, None, None]:
        """Yield the usable rows of every file."""
        for name in self._files.infos:
            yield from self.file_rows(name)
        yield from self.joined_rows()

    def file_rows(self, name: str) -> Iterator[Row]:
        """Yield the usable rows of one file. Halves of calls are held back for `joined_rows`."""
        if not self._rows_left:
            return
        stats = self._stats_of(name)
        if self._settings.synthesize:
            for number in range(self._settings.limit or 0):
                stats.read += 1
                yield Row(name, f"prompt {number}", placeholder(number), math.nan)
            return
        folder = posixpath.dirname(name)
        with read_file(self._files, name, self._hints, lambda file: stats.skip_file(self.redacted(file))) as records:
            for place, record in records:
                if not self._hold_half(name, place, record):
                    yield from self._rows(name, folder, self.redacted(place), record, stats)
                if not self._rows_left:
                    break

    def joined_rows(self) -> Iterator[Row]:
        """Yield the usable rows that the halves add up to. Call it once, after the last file."""
        for name, place, record in self._joiner.records():
            if not self._rows_left:
                return
            yield from self._rows(name, posixpath.dirname(name), self.redacted(place), record, self._stats_of(name))

    def redacted(self, text: str) -> str:
        """Return a path or a place without what `redact` matches in it."""
        return self._redactor.text(text) if self._settings.redact else text

    def _hold_half(self, name: str, place: str, record: Any) -> bool:
        """Hand the record to the joiner if it is half of a call, and return whether it is."""
        if half := half_of(record):
            with suppress(RecursionError):  # the detector drops such a record
                self._joiner.hold(half, name, place, record)
                self.joined_ids[name].append(xxhash.xxh3_64_intdigest(ascii(half.id).encode()) >> 1)
                return True
        return False

    def _rows(self, name: str, folder: str, place: str, record: Any, stats: DropStats) -> list[Row]:
        """Return a row for each sample of the record, and count them as read. If it is unusable, drop them all."""
        settings = self._settings
        stats.read += self._samples
        self._rows_left -= 1
        try:
            if settings.where and not isinstance(record, InvalidRow):
                self._filter.check(record)
            conversation = self._detector.conversation(record, folder)
            if settings.redact:
                conversation = self._redactor.conversation(conversation)
            time = record_time(record) if settings.window else math.nan
        except InvalidRow as problem:
            self._drop(problem, name, place, stats)
            return []
        except RecursionError:
            self._drop(InvalidRow(TOO_DEEP), name, place, stats)
            return []
        self._has_kept_a_row = True
        return [Row(name, place, sample_of(conversation, number), time) for number in range(self._samples)]

    def _drop(self, problem: InvalidRow, name: str, place: str, stats: DropStats) -> None:
        reason = problem.reason
        if isinstance(problem, AmbiguousColumns):
            self.first_ambiguous = self.first_ambiguous or problem
            if reason == UNKNOWN and is_log(name):  # a log has records of every kind
                reason = NOT_A_CALL
            else:
                self._unrecognised += 1
            if self._unrecognised >= MAX_UNRECOGNISED_ROWS and not self._has_kept_a_row:
                self._rows_left = 0
        # A detail may quote the row, and may cut a secret so short that its pattern no longer matches.
        may_leak = self._settings.redact and reason not in (ONLY_TOKENS, NOT_WANTED)
        stats.drop(reason, place if may_leak else problem.at(place))
        stats.dropped[reason] += self._samples - 1
