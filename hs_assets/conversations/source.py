"""A dataset that a recipe names, and the usable conversations in it."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any

from hs_assets.conversations.conversation import NOT_A_CALL, Conversation, DropStats
from hs_assets.conversations.formats.columns import AMBIGUOUS, UNKNOWN, AmbiguousColumns
from hs_assets.conversations.formats.detect import FormatDetector
from hs_assets.conversations.formats.row import NO_PROMPT
from hs_assets.conversations.readers import hub
from hs_assets.conversations.readers.files import DatasetFiles, MissingDataset, list_files
from hs_assets.conversations.redaction import Redactor
from hs_assets.conversations.row_reader import RowReader
from hs_assets.conversations.scratch import scratch_database
from hs_assets.conversations.where import NOT_WANTED
from hs_assets.conversations.window import TOO_OLD, rows_in_window
from hs_assets.recipe.data import SYNTHESIZED, DatasetSettings
from hs_assets.store.fingerprints import fingerprint
from hs_assets.utils.errors import UserError

DUPLICATE = "duplicate"
NOT_BAD = (DUPLICATE, NOT_A_CALL, NOT_WANTED, TOO_OLD)  # reasons for dropping a row that are no sign of bad data
CHOOSING_KEYS = {"columns", "config", "split", "revision", "where", "window", "redact"}  # they make another dataset


@dataclass(frozen=True)
class Source:
    label: str
    settings: DatasetSettings
    location: str  # settings.path, made absolute
    prompts_only: bool = False  # for evaluation, where an unclear answer column is no reason to stop
    place: str = ""  # what its records are filed under, which says whose they are: see `Identity.place`
    key: str = ""  # the recipe key that messages name, for a source that is not under `datasets`
    samples: int = 1  # how many rows each record makes, so that the target answers it so many times

    def __hash__(self) -> int:
        return hash((self.label, self.location))  # the settings cannot be hashed, since `where` is a dict

    @property
    def id(self) -> str:
        """Return the id under which the dataset's chunks are numbered. It depends only on the recipe's text."""
        path = self.settings.path
        written = path.rstrip("/") if "://" in path else os.path.normpath(path)
        chosen = self.settings.model_dump(include=CHOOSING_KEYS, exclude_none=True)
        return fingerprint(written, chosen | ({"samples": self.samples} if self.samples > 1 else {}))

    @property
    def window(self) -> int | str | None:
        """Return `window`, with room for every sample of the rows that it counts."""
        window = self.settings.window
        return window * self.samples if isinstance(window, int) else window

    def signature(self) -> str:
        """Return a hash that changes with the files, or with a hub dataset's commit. It reads no rows."""
        if self.location.startswith(hub.PREFIX):
            with self._named_errors():
                return fingerprint(hub.at_commit(self.location, self.settings.revision))
        return self.list_files().signature()

    def files(self) -> tuple[Any, list[str]]:
        """Return the file system, and the paths on it that hold the rows."""
        files = self.list_files()
        return files.fs, [files.root + name for name in files.infos]

    def is_dump(self) -> bool:
        """Return whether the source is a ModelOpt dump, which holds hidden states as well as tokens."""
        return self.list_files().is_dump

    def conversations(self, total: DropStats) -> Generator[Conversation, None, None]:
        """Yield the usable rows in order, without duplicates, and add every row that is read to `total`.

        Raises UserError after the last row if too many were dropped, or if no row had a column that the recipe names.
        """
        files = self.list_files()
        stats = DropStats()
        try:
            with (
                scratch_database() as database,
                self.reader(files, database, lambda _: stats) as reader,
                closing(reader.all_rows()) as usable,
            ):
                reader.count_unread(stats)
                database.execute("CREATE TABLE seen (key BLOB PRIMARY KEY) WITHOUT ROWID")
                window = self.window
                for row in rows_in_window(usable, window, files.infos, database, stats) if window else usable:
                    key = bytes.fromhex(row.conversation.key)
                    if database.execute("INSERT OR IGNORE INTO seen VALUES (?)", [key]).rowcount:
                        yield row.conversation
                    else:
                        stats.drop(DUPLICATE, row.place)
        finally:
            total.add(stats)
        self.require_usable(stats, reader)

    def list_files(self) -> DatasetFiles:
        """Return the files that the source has now."""
        if self.settings.synthesize:
            return DatasetFiles(None, "", {SYNTHESIZED: {}})
        with self._named_errors():
            return list_files(self.location, self.settings)

    @contextmanager
    def reader(
        self, files: DatasetFiles, database: Connection, stats_of: Callable[[str], DropStats]
    ) -> Iterator[RowReader]:
        """Yield a reader of these files, whose errors name the dataset."""
        detector = FormatDetector(self.settings.columns, self.prompts_only)
        with self._named_errors():
            yield RowReader(self.settings, self.samples, files, detector, database, stats_of)

    def require_usable(self, stats: DropStats, reader: RowReader, has_read_all: bool = True) -> None:
        """Raise UserError if too many rows were dropped, or if no row has a column that the recipe names."""
        unseen = reader.unseen_columns if has_read_all else {}
        is_filter_misspelt = NOT_WANTED in stats.dropped and "where" in unseen.values()
        if self.is_mostly_bad(stats) and not is_filter_misspelt:
            raise UserError(self._redacted(self._why_mostly_bad(stats, reader.first_ambiguous)))
        for column, key in sorted(unseen.items(), key=lambda item: (item[1] != "where", item[0])):
            raise UserError(
                f"{self._title}: no row of {self.location} has the column '{column}'. Fix {self._key}.{key}."
            )

    def is_mostly_bad(self, stats: DropStats) -> bool:
        """Return whether no row was kept, or more of those that were asked for are bad than `max_dropped` allows."""
        bad = sum(_bad_rows(stats).values())
        # The window cannot tell a bad row's age, so the good rows outside it count as well.
        asked_for = stats.read - stats.dropped.get(NOT_A_CALL, 0) - stats.dropped.get(NOT_WANTED, 0)
        return not stats.kept or bad > self.settings.max_dropped * asked_for

    @property
    def _key(self) -> str:
        """Return the recipe key that holds the source's settings."""
        return self.key or f"datasets.{self.label}"

    @property
    def _title(self) -> str:
        """Return the words with which a message about the source starts."""
        return self.key or f"Dataset '{self.label}'"

    def _redacted(self, message: str) -> str:
        return Redactor(self.settings.redact or ()).text(message)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        """Put the dataset's name before the message of any UserError."""
        try:
            yield
        except MissingDataset as error:
            raise MissingDataset(f"{self._title}: {error}") from None
        except UserError as error:
            raise UserError(f"{self._title}: {self._redacted(str(error))}") from None

    def _why_mostly_bad(self, stats: DropStats, ambiguous: AmbiguousColumns | None) -> str:
        bad = _bad_rows(stats)
        commonest = max(bad, key=bad.__getitem__, default=NOT_A_CALL)
        if ambiguous and commonest in (UNKNOWN, AMBIGUOUS, NOT_A_CALL) and (bad or NOT_WANTED not in stats.dropped):
            wanted = self.settings.columns.model_dump(exclude_none=True)
            problem = f"cannot find {wanted} among" if wanted else "cannot tell the turns from"
            example = (stats.examples.get(ambiguous.reason) or stats.examples[NOT_A_CALL])[0]
            return f"{self._title}: {problem} the columns of {example}. {ambiguous.advice()}"
        if not stats.kept:
            sentences = [
                f"{self._title} has no usable row in {self.location}: {stats.explain() or 'it is empty'}.",
                f"Check {self._key}.where." if NOT_WANTED in stats.dropped else "",
                "A row needs at least a user turn." if commonest == NO_PROMPT or not stats.read else "",
                stats.explain_unread(),
            ]
            return " ".join(filter(None, sentences))
        return (
            f"{self._title}: {sum(bad.values())} of the {stats.read} rows read from {self.location} "
            f"cannot be used: {stats.explain()}. Fix or remove them or, to go on without them, "
            f"set {self._key}.max_dropped: 1."
        )


def _bad_rows(stats: DropStats) -> dict[str, int]:
    return {reason: count for reason, count in stats.dropped.items() if reason not in NOT_BAD}
