"""What a step writes to its run's log: its progress and its error, without credentials or a row's text."""

import re
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets.utils.secrets import redact

INTERVAL_SECONDS = 60
# An example of a bad row is a place, such as "a.csv, line 3" or a dump's file, and then in brackets what may quote it.
QUOTE = re.compile(r"(, (?:line|row) \d+|\.pt) \(.*\)", re.S)
UNQUOTED = " `hs-assets run` prints this with quotes of the rows."


class LoggedProgress(Progress):
    def __init__(self, log: Any) -> None:
        self._log = log
        self.start("tokens or rows", None, "done")

    def say(self, message: str) -> None:
        self._log.info(redact(message))

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit, self._done, self._shown = label, total, unit, done, time.monotonic()

    def advance(self, amount: int, note: str = "") -> None:
        self._done += amount
        if time.monotonic() - self._shown >= INTERVAL_SECONDS:
            self._shown, total = time.monotonic(), f"/{self._total:,}" if self._total else ""
            self.say(f"{self._label}: {self._done:,}{total} {self._unit} {note}".strip())


def restore_quotes(error: UserError) -> None:
    """Give an error back the quotes that `discreet` took out, for a terminal."""
    if quoting := vars(error).get("quoting"):
        error.args = (quoting,)


@contextmanager
def discreet() -> Iterator[None]:
    """Take credentials and quotes of rows out of an error. Dagster keeps it with all its causes, and for good."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) and QUOTE.search(str(error)):
            vars(error)["quoting"] = str(error)
            error.args = (QUOTE.sub(r"\1", redact(str(error))) + UNQUOTED,)
            error.__context__ = None
            raise error from None
        if redact(told := "".join(traceback.format_exception(error))) == told:
            raise
        if isinstance(error, UserError):
            error.args = (redact(str(error)),)
            raise error from None
        raise RuntimeError(redact(told)) from None
