"""Shows progress on standard error: live bars on a terminal, and plain lines in a log."""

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
    """Yield the progress display that suits standard error."""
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
    """Tracks the current task's count, rate and remaining time. A subclass shows them."""

    interval = 0.0  # the least number of seconds between two updates

    def __init__(self) -> None:
        self.label = ""  # empty between tasks
        # Its time and count. The running rate starts there, since a model loads or compiles before it.
        self._first_report: tuple[float, int] | None = None

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._finish()
        self.label = printable(label)
        self.total = total
        self.unit = unit
        self.done = done
        self.note = ""
        self._loading_seconds = 0.0
        self._restart_clock()
        self._shown_at = self._started_at
        self._show(f"{done:,}/{total:,} {unit}" if total else "", new=True)

    def say(self, message: str) -> None:
        if self.label and self.total and self.done >= self.total:
            self._finish()  # the message belongs to the next task
        print(printable(redact(message)), file=sys.stderr, flush=True)

    def loaded(self) -> None:
        if self.label and not self._loading_seconds:  # with several GPUs, work starts when the first has loaded
            self._loading_seconds = time.monotonic() - self._started_at
            self._restart_clock()

    def advance(self, amount: int, note: str = "") -> None:
        if not self.label:
            return
        self.done += amount
        self.note = note
        self._advanced_at = time.monotonic()
        if self._first_report is None:
            self._first_report = (self._advanced_at, self.done)
        if self._advanced_at - self._shown_at >= self.interval:
            self._shown_at = self._advanced_at
            self._show(self._running_text(*self._first_report))

    def _restart_clock(self) -> None:
        self._started_at = self._advanced_at = time.monotonic()
        self._done_at_start = self.done
        self._first_report = None

    def _running_text(self, since: float, done_then: int) -> str:
        parts = [f"{self.done:,}/{self.total:,} {self.unit}" if self.total else f"{self.done:,} {self.unit}"]
        seconds = self._advanced_at - since
        if seconds >= 1 and self.done != done_then:  # a batch's rows end all at once, so a shorter time says nothing
            rate = (self.done - done_then) / seconds
            parts.append(_rate(rate))
            if self.total:
                parts.append(f"{_duration(max(0, self.total - self.done) / rate)} left")
        return ", ".join(filter(None, [*parts, self.note]))

    def _finish(self) -> None:
        """Show the current task's closing line, if there is a task."""
        if not self.label:
            return
        self.total = self.done
        seconds = max(self._advanced_at - self._started_at, 1e-3)
        rate = (self.done - self._done_at_start) / seconds
        parts = [f"{counted(self.done, self.unit)} in {_duration(seconds)}", _rate(rate)]
        if self._loading_seconds >= 1:
            parts.append(f"after {_duration(self._loading_seconds)} of loading")
        self._show(", ".join(filter(None, [*parts, self.note])))
        self.label = ""

    def _show(self, text: str, new: bool = False) -> None:
        raise NotImplementedError

    def __enter__(self) -> "_Meter":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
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


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
