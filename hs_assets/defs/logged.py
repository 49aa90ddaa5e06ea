"""What a step writes to its run's log: its progress and its error, without credentials."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hs_assets.errors import UserError
from hs_assets.progress import Progress
from hs_assets.recipe.secrets import hide

INTERVAL_SECONDS = 60


class LoggedProgress(Progress):
    def __init__(self, log: Any) -> None:
        self._log = log
        self.start("tokens or rows", None, "done")

    def say(self, message: str) -> None:
        self._log.info(hide(message))

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit, self._done, self._shown = label, total, unit, done, time.monotonic()

    def advance(self, amount: int, note: str = "") -> None:
        self._done += amount
        if time.monotonic() - self._shown >= INTERVAL_SECONDS:
            self._shown, total = time.monotonic(), f"/{self._total:,}" if self._total else ""
            self.say(f"{self._label}: {self._done:,}{total} {self._unit} {note}".strip())


@contextmanager
def discreet() -> Iterator[None]:
    """Dagster keeps an error with all its causes, and a library's may quote a credential."""
    try:
        yield
    except Exception as error:
        if hide(told := "".join(traceback.format_exception(error))) == told:
            raise
        if isinstance(error, UserError):
            error.args = (hide(str(error)),)
            raise error from None
        raise RuntimeError(hide(told)) from None
