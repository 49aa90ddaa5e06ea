"""Progress in a run's log, for steps that no terminal watches."""

import time
from typing import Any

from hs_assets.progress import Progress

INTERVAL_SECONDS = 60


class LoggedProgress(Progress):
    def __init__(self, log: Any) -> None:
        self._log = log
        self.start("tokens or rows", None, "done")

    def say(self, message: str) -> None:
        self._log.info(message)

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit, self._done, self._shown = label, total, unit, done, time.monotonic()

    def advance(self, amount: int, note: str = "") -> None:
        self._done += amount
        if time.monotonic() - self._shown >= INTERVAL_SECONDS:
            self._shown, total = time.monotonic(), f"/{self._total:,}" if self._total else ""
            self.say(f"{self._label}: {self._done:,}{total} {self._unit} {note}".strip())
