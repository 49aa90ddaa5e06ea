"""What a step writes to its run's log: its progress and its error, without credentials or a row's text."""

import re
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dagster as dg

from hs_assets.store.store import Damaged
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets.utils.secrets import redact

INTERVAL_SECONDS = 60
# An example of a bad row is a place, such as "a.csv, line 3" or a dump's file, and then in brackets what may quote it.
QUOTE = re.compile(r"(, (?:line|row) \d+|\.pt) \(.*\)", re.S)
QUOTES_LEFT_OUT = " The rows' text is kept out of this log. `hs-assets run` prints it."
MATERIALIZE_ALL = "In the UI, press Materialize all: it computes only what is missing."


class LoggedProgress(Progress):
    """Writes progress to a Dagster log, at most once a minute."""

    def __init__(self, log: Any) -> None:
        self._log = log
        self.start("tokens or rows", None, "done")

    def say(self, message: str) -> None:
        self._log.info(redact(message))

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._label = label
        self._total = total
        self._unit = unit
        self._done = done
        self._logged_at = time.monotonic()

    def advance(self, amount: int, note: str = "") -> None:
        self._done += amount
        if time.monotonic() - self._logged_at >= INTERVAL_SECONDS:
            self._logged_at = time.monotonic()
            total = f"/{self._total:,}" if self._total else ""
            self.say(f"{self._label}: {self._done:,}{total} {self._unit} {note}".strip())


def without_quotes(text: str) -> str:
    """Return an error or an example with the places of its rows, and without their text."""
    return QUOTE.sub(r"\1", text)


def restore_quotes(error: UserError) -> None:
    """Give an error back the quotes that `reporting_errors` took out, for a terminal."""
    if original := vars(error).get("with_quotes"):
        error.args = (original,)


@contextmanager
def reporting_errors(in_ui: bool = False) -> Iterator[None]:
    """Take credentials and quotes of rows out of an error, since Dagster keeps it for good, with all its causes.

    For a run that is watched `in_ui`, a `UserError` becomes a plain failure that says what to do there.
    """
    try:
        yield
    except UserError as error:
        message = redact(str(error))
        if QUOTE.search(message):
            vars(error)["with_quotes"] = str(error)
            message = without_quotes(message) + QUOTES_LEFT_OUT
        error.args = (message,)
        error.__cause__ = error.__context__ = None
        if not in_ui:
            raise error from None
        if isinstance(error, Damaged):
            message = f"{message} {MATERIALIZE_ALL}"
        raise dg.Failure(message) from None
    except Exception as error:
        trace = "".join(traceback.format_exception(error))
        if redact(trace) == trace:
            raise
        raise RuntimeError(redact(trace)) from None
