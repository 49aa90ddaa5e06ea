"""One progress display for a run: live bars on a terminal, plain lines in a log. Both go to standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from hs_assets.cli.text import counted, printable
from hs_assets.utils.progress import Progress
from hs_assets.utils.secrets import redact


@contextmanager
def display() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        with _Lines() as lines:
            yield lines
        return
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(12),
        bars.TextColumn("{task.fields[text]}", markup=False),
    )
    with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as live, _Bars(live) as shown:
        yield shown


class _Meter(Progress):
    """Keeps the current task's count, rate and time left."""

    interval = 0.0  # seconds between two reports

    def __init__(self) -> None:
        self.label = ""

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._finish()
        self.label, self.total, self.unit, self.done, self.note = printable(label), total, unit, done, ""
        self._began = self._shown = self._latest = time.monotonic()
        self._first_done = done
        self._loading_seconds = 0.0
        self._base: tuple[float, int] | None = None
        self._show(f"{done:,}/{total:,} {unit}" if total else "", new=True)

    def say(self, message: str) -> None:
        if self.label and self.total and self.done >= self.total:
            self._finish()  # the message belongs to what comes next
        print(printable(redact(message)), file=sys.stderr, flush=True)

    def loaded(self) -> None:
        if self.label and not self._loading_seconds:  # with several GPUs, work starts when the first has loaded
            self._latest = time.monotonic()
            self._loading_seconds = self._latest - self._began
            self._began, self._first_done, self._base = self._latest, self.done, None

    def advance(self, amount: int, note: str = "") -> None:
        if not self.label:
            return
        self.done, self.note, self._latest = self.done + amount, note, time.monotonic()
        # The rate counts from the first report: before it, a model loads or compiles.
        self._base = self._base or (self._latest, self.done)
        if self._latest - self._shown >= self.interval:
            self._shown, seconds = self._latest, self._latest - self._base[0]
            rate = (self.done - self._base[1]) / seconds if seconds >= 1 else 0  # a batch's rows end all at once
            count = f"{self.done:,}{f'/{self.total:,}' if self.total else ''} {self.unit}"
            left = self.total and rate and f"{_clock(max(0, self.total - self.done) / rate)} left"
            self._show(", ".join(part for part in (count, rate and _rate(rate), left, note) if part))

    def _finish(self) -> None:
        if self.label:
            seconds, self.total = max(self._latest - self._began, 1e-3), self.done
            count, rate = counted(self.done, self.unit), _rate((self.done - self._first_done) / seconds)
            loading = f"after {_clock(self._loading_seconds)} of loading" if self._loading_seconds >= 1 else ""
            self._show(", ".join(part for part in (f"{count} in {_clock(seconds)}", rate, loading, self.note) if part))
            self.label = ""

    def _show(self, text: str, new: bool = False) -> None:
        raise NotImplementedError

    def __enter__(self) -> "_Meter":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._finish()


class _Lines(_Meter):
    interval = 15.0

    def _show(self, text: str, new: bool = False) -> None:
        if text:
            print(f"{self.label}: {text}", file=sys.stderr, flush=True)


class _Bars(_Meter):
    interval = 0.1

    def __init__(self, live: bars.Progress) -> None:
        super().__init__()
        self._live = live

    def _show(self, text: str, new: bool = False) -> None:
        if new:
            self._task = self._live.add_task(self.label, total=self.total, text=text)
        self._live.update(self._task, total=self.total, completed=self.done, text=text)


def _rate(rate: float) -> str:
    return f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
