"""A dataset that a recipe names, and the usable conversations in it."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from sqlite3 import Connection
from typing import Any

from hs_assets.conversations.conversation import Conversation, DropStats, InvalidRow
from hs_assets.conversations.formats.columns import AMBIGUOUS, UNKNOWN, AmbiguousColumns
from hs_assets.conversations.formats.detect import FormatDetector
from hs_assets.conversations.readers import hub
from hs_assets.conversations.readers.files import DatasetFiles, MissingDataset, list_files
from hs_assets.conversations.readers.hints import RowHints
from hs_assets.conversations.reading import PlacedRow, read_dataset
from hs_assets.conversations.scratch import scratch_database
from hs_assets.recipe.data import DatasetSettings
from hs_assets.store.fingerprints import fingerprint
from hs_assets.utils.errors import UserError

DUPLICATE = "duplicate"
MAX_UNRECOGNISED_ROWS = 10_000  # reading stops here if no row's columns have been understood


@dataclass(frozen=True)
class Source:
    label: str
    settings: DatasetSettings
    location: str  # settings.path, made absolute
    prompts_only: bool = False  # for evaluation, where an unclear answer column is no reason to stop
    place: str = ""  # what its records are filed under, which says whose they are: see `Identity.place`
    key: str = ""  # the recipe key that messages name, for a source that is not under `datasets`

    @property
    def id(self) -> str:
        """Return the id under which the dataset's chunks are numbered. It depends only on the recipe's text."""
        path = self.settings.path
        written = path.rstrip("/") if "://" in path else os.path.normpath(path)
        chosen = self.settings.model_dump(include={"columns", "config", "split", "revision"}, exclude_none=True)
        return fingerprint(written, chosen)

    def signature(self) -> str:
        """Return a hash that changes with the files, or with a hub dataset's commit. It reads no rows."""
        if self.location.startswith(hub.PREFIX):
            with self._named_errors():
                return fingerprint(hub.at_commit(self.location, self.settings.revision))
        return self._list().signature()

    def files(self) -> tuple[Any, list[str]]:
        """Return the file system, and the paths on it that hold the rows."""
        files = self._list()
        return files.fs, [files.root + name for name in files.infos]

    def is_dump(self) -> bool:
        """Return whether the source is a ModelOpt dump, which holds hidden states as well as tokens."""
        return self._list().is_dump

    def conversations(self, total: DropStats) -> Generator[Conversation, None, None]:
        """Yield the usable rows in order, without duplicates, and add every row that is read to `total`.

        Raises UserError after the last row if too many were dropped, or if no row had a column that the recipe names.
        """
        detector = FormatDetector(self.settings.columns, self.prompts_only)
        stats = DropStats()
        first_ambiguous = None
        try:
            with scratch_database() as seen, self._rows(detector, stats) as rows:
                seen.execute("CREATE TABLE seen (key BLOB PRIMARY KEY) WITHOUT ROWID")
                for place, folder, row in islice(rows, self.settings.limit):
                    stats.read += 1
                    try:
                        conversation = detector.conversation(row, folder)
                        _refuse_duplicate(conversation, seen)
                    except InvalidRow as problem:
                        stats.drop(problem.reason, problem.at(place))
                        if isinstance(problem, AmbiguousColumns):
                            first_ambiguous = first_ambiguous or problem
                            if stats.read >= MAX_UNRECOGNISED_ROWS and not stats.kept:
                                break
                    else:
                        yield conversation
        finally:
            total.add(stats)
        if self.is_mostly_bad(stats):
            raise self._mostly_bad_error(stats, first_ambiguous)
        if detector.unseen_columns:
            raise UserError(
                f"{self._title}: no row of {self.location} has the column '{min(detector.unseen_columns)}'. "
                f"Fix {self._key}.columns."
            )

    def is_mostly_bad(self, stats: DropStats) -> bool:
        """Return whether no row was kept, or more were unusable than `max_dropped` allows. Duplicates are not bad."""
        bad = stats.read - stats.kept - stats.dropped.get(DUPLICATE, 0)
        return not stats.kept or bad > self.settings.max_dropped * stats.read

    @property
    def _key(self) -> str:
        """Return the recipe key that holds the source's settings."""
        return self.key or f"datasets.{self.label}"

    @property
    def _title(self) -> str:
        """Return the words with which a message about the source starts."""
        return self.key or f"Dataset '{self.label}'"

    def _list(self) -> DatasetFiles:
        with self._named_errors():
            return list_files(self.location, self.settings)

    @contextmanager
    def _rows(self, detector: FormatDetector, stats: DropStats) -> Iterator[Iterator[PlacedRow]]:
        files = self._list()
        hints = RowHints(detector.is_column, detector.is_row, detector.is_row_list)
        with self._named_errors(), read_dataset(files, hints, stats) as rows:
            yield rows

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        """Put the dataset's name before the message of any UserError."""
        try:
            yield
        except MissingDataset as error:
            raise MissingDataset(f"{self._title}: {error}") from None
        except UserError as error:
            raise UserError(f"{self._title}: {error}") from None

    def _mostly_bad_error(self, stats: DropStats, ambiguous: AmbiguousColumns | None) -> UserError:
        bad = {reason: count for reason, count in stats.dropped.items() if reason != DUPLICATE}
        if ambiguous and max(bad, key=bad.__getitem__) in (UNKNOWN, AMBIGUOUS):
            wanted = self.settings.columns.model_dump(exclude_none=True)
            problem = f"cannot find {wanted} among" if wanted else "cannot tell the turns from"
            example = stats.examples[ambiguous.reason][0]
            return UserError(f"{self._title}: {problem} the columns of {example}. {ambiguous.advice()}")
        if not stats.kept:
            return UserError(
                f"{self._title} has no usable row in {self.location}: {stats.explain() or 'it is empty'}. "
                f"A row needs at least a user turn. {stats.explain_unread()}".strip()
            )
        return UserError(
            f"{self._title}: {sum(bad.values())} of the {stats.read} rows read from {self.location} "
            f"cannot be used: {stats.explain()}. Fix or remove them or, to go on without them, "
            f"set {self._key}.max_dropped: 1."
        )


def _refuse_duplicate(conversation: Conversation, seen: Connection) -> None:
    inserted = seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", [bytes.fromhex(conversation.key)]).rowcount
    if not inserted:
        raise InvalidRow(DUPLICATE)
