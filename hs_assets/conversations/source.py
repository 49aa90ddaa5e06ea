"""A dataset, and the usable conversations in it."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hs_assets.conversations.conversation import Conversation, DropStats, InvalidRow
from hs_assets.conversations.formats.columns import AMBIGUOUS, UNKNOWN, AmbiguousColumns
from hs_assets.conversations.formats.detect import FormatDetector
from hs_assets.conversations.readers import hub
from hs_assets.conversations.readers.files import list_files
from hs_assets.conversations.reading import PlacedRow, read_dataset
from hs_assets.conversations.scratch import scratch_database
from hs_assets.recipe.data import DatasetSettings
from hs_assets.store.fingerprints import fingerprint
from hs_assets.utils.errors import UserError

DUPLICATE = "duplicate"
ROWS_TO_RECOGNISE = 10_000


@dataclass(frozen=True)
class Source:
    label: str
    settings: DatasetSettings
    location: str  # settings.path, made absolute
    prompts_only: bool = False  # for evaluation, where an unclear answer column is no reason to stop
    place: str = ""  # what its records are filed under, which says whose they are: see `Identity.place`

    @property
    def id(self) -> str:
        """Names the pool of chunks that the rows go into. It depends on the recipe's text alone."""
        path = self.settings.path
        written = path.rstrip("/") if "://" in path else os.path.normpath(path)
        chosen = self.settings.model_dump(include={"columns", "config", "split", "revision"}, exclude_none=True)
        return fingerprint(written, chosen)

    def signature(self) -> str:
        """Changes when a file is added, removed or written to, or with a hub dataset's commit. Reads no rows."""
        with self._named():
            if self.location.startswith(hub.PREFIX):
                return fingerprint(hub.at_commit(self.location, self.settings.revision))
            return list_files(self.location, self.settings).signature()

    def files(self) -> tuple[Any, list[str]]:
        """The file system, and the paths on it that hold the rows."""
        with self._named():
            files = list_files(self.location, self.settings)
        return files.fs, [files.root + name for name in files.infos]

    def is_dump(self) -> bool:
        with self._named():
            return list_files(self.location, self.settings).is_dump

    def conversations(self, account: DropStats) -> Generator[Conversation, None, None]:
        """The usable rows in order, each once. Every row read is entered in `account`."""
        shapes, own, unsettled = FormatDetector(self.settings.columns, self.prompts_only), DropStats(), None
        try:
            with scratch_database() as seen, self._rows(shapes, own) as rows:
                seen.execute("CREATE TABLE seen (key BLOB PRIMARY KEY) WITHOUT ROWID")
                for place, folder, row in islice(rows, self.settings.limit):
                    own.read += 1
                    try:
                        conversation = shapes.conversation(row, folder)
                        key = bytes.fromhex(conversation.key)
                        if not seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", [key]).rowcount:
                            raise InvalidRow(DUPLICATE)
                    except InvalidRow as problem:
                        own.drop(problem.reason, problem.at(place))
                        if isinstance(problem, AmbiguousColumns):
                            unsettled = unsettled or problem
                            if own.read >= ROWS_TO_RECOGNISE and not own.kept:
                                break
                    else:
                        yield conversation
        finally:
            account.add(own)
        if self.is_mostly_bad(own):
            raise self._mostly_bad(own, unsettled)
        if shapes.unmet:
            raise UserError(
                f"Dataset '{self.label}': no row of {self.location} has the column '{min(shapes.unmet)}'. "
                f"Mend datasets.{self.label}.columns."
            )

    def is_mostly_bad(self, account: DropStats) -> bool:
        bad = account.read - account.kept - account.dropped.get(DUPLICATE, 0)
        return not account.kept or bad > self.settings.max_dropped * account.read

    @contextmanager
    def _rows(self, shapes: FormatDetector, account: DropStats) -> Iterator[Iterator[PlacedRow]]:
        with self._named(), read_dataset(list_files(self.location, self.settings), shapes, account) as rows:
            yield rows

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"Dataset '{self.label}': {error}") from None

    def _mostly_bad(self, account: DropStats, unsettled: AmbiguousColumns | None) -> UserError:
        bad = {reason: count for reason, count in account.dropped.items() if reason != DUPLICATE}
        if unsettled and max(bad, key=bad.__getitem__) in (UNKNOWN, AMBIGUOUS):
            wanted = self.settings.columns.model_dump(exclude_none=True)
            problem = f"cannot find {wanted} among" if wanted else "cannot tell the turns from"
            return UserError(
                f"Dataset '{self.label}': {problem} the columns of {account.examples[unsettled.reason][0]}. "
                f"{unsettled.advice()}"
            )
        if not account.kept:
            return UserError(
                f"Dataset '{self.label}' has no usable row in {self.location}: {account.explain() or 'it is empty'}. "
                f"A row needs at least a user turn. {account.explain_unread()}".strip()
            )
        return UserError(
            f"Dataset '{self.label}': {sum(bad.values())} of the {account.read} rows read from {self.location} "
            f"cannot be used: {account.explain()}. Mend or remove them or, to go on without them, "
            f"set datasets.{self.label}.max_dropped: 1."
        )
