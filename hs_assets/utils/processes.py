"""Processes that report their progress and their failure to the one that started them, and never outlive it."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress

STOPPED_STATUS = 128 + signal.SIGTERM  # an exit status
ECHO_SECONDS = 1.0  # to hear of the other failures after one, any of which may be its cause
STOP_SECONDS = 240  # to save a checkpoint


class ChildKilled(UserError):
    """A process was killed. Another attempt may well succeed."""


class ProcessSupervisor:
    def __init__(self, progress: Progress) -> None:
        self._progress, self._ready = progress, 0
        self._running: dict[Any, Any] = {}  # by its pipe
        self._workers: list[Any] = []
        self._stopping = False

    def start(
        self,
        name: str,
        environment: dict[str, str],
        function: Callable[..., None],
        *arguments: Any,
        serves: bool = False,
    ) -> None:
        """Call `function(*arguments, progress)` in a new process. One that `serves` runs until the others end."""
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_main, args=(function, arguments, theirs, serves), name=name)
        before = {key: os.environ.get(key) for key in environment}
        os.environ.update(environment)  # some libraries read it as they load
        try:
            with theirs:
                process.start()
        finally:
            for key, value in before.items():
                os.environ.pop(key) if value is None else os.environ.update({key: value})
        self._running[ours] = process
        self._workers += [] if serves else [process]

    def wait_until_ready(self) -> None:
        self._follow(lambda: self._ready == len(self._running) or self._stopping)
        if self._stopping:
            raise KeyboardInterrupt

    def wait(self) -> None:
        self._follow(lambda: not any(process in self._workers for process in self._running.values()))
        if self._stopping or any(process.exitcode for process in self._workers):
            raise KeyboardInterrupt

    def failures(self) -> Iterator[tuple[str, Exception]]:
        """Wait for all, though some fail. Yields each of those as it does, with its name."""
        while self._running:
            for pipe in wait(list(self._running)):
                name = self._running[pipe].name
                yield from ((name, failure) for failure in self._hear([pipe]))

    def stop(self) -> None:
        self._stopping = True
        for process in self._workers:
            process.terminate()

    def __enter__(self) -> "ProcessSupervisor":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error and not isinstance(error, Exception) and not self._stopping:  # a second interrupt ends the wait
                self.stop()
                with suppress(Exception, KeyboardInterrupt):
                    self.wait()
        finally:
            for pipe, process in self._running.items():
                process.kill()
                process.join()
                pipe.close()

    def _follow(self, done: Callable[[], bool]) -> None:
        failures: list[Exception] = []
        deadline = float("inf")
        while self._running and not done() and time.monotonic() < deadline:
            failures += self._hear(wait(list(self._running), 0.2))
            patience = ECHO_SECONDS if failures else STOP_SECONDS if self._stopping else float("inf")
            deadline = min(deadline, time.monotonic() + patience)
        if failures and not self._stopping:  # those who lose a peer fail too, with errors that say nothing
            raise min(failures, key=lambda error: (not isinstance(error, UserError), isinstance(error, ChildKilled)))

    def _hear(self, pipes: Iterable[Any]) -> Iterable[Exception]:
        for pipe in pipes:
            try:
                method, *arguments = pipe.recv()
            except (EOFError, OSError):
                process = self._running.pop(pipe)
                process.join()
                pipe.close()
                if process.exitcode not in (0, STOPPED_STATUS):
                    how = f"signal {-process.exitcode}" if process.exitcode < 0 else f"status {process.exitcode}"
                    mend = "Run again to resume. If the host ran out of memory, raise cluster.memory."
                    yield ChildKilled(f"{process.name} ended with {how}. {mend}")
                continue
            if method == "failed":
                self._running[pipe].kill()
                self._running.pop(pipe).join()
                pipe.close()
                yield arguments[0]
            elif method == "ready":
                self._ready += 1
            else:
                getattr(self._progress, method)(*arguments)


class ForwardedProgress(Progress):
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self.counts = pipe, True  # whether its counts and figures are the ones to show

    def ready(self) -> None:
        self._pipe.send(("ready",))

    def say(self, message: str) -> None:
        self._pipe.send(("say", message))

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._count("start", label, total, unit, done)

    def loaded(self) -> None:
        self._count("loaded")

    def advance(self, amount: int, note: str = "") -> None:
        self._count("advance", amount, note)

    def measure(self, step: int, figures: dict[str, float]) -> None:
        self._count("measure", step, figures)

    def _count(self, *message: Any) -> None:
        if self.counts:
            self._pipe.send(message)


def _main(function: Callable[..., None], arguments: tuple[Any, ...], pipe: Connection, serves: bool) -> None:
    """It ends with `_exit`, since tidying up a process group would wait for peers that may be gone."""
    for number in (signal.SIGINT, signal.SIGTERM) if serves else (signal.SIGINT,):  # sent to the whole group
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    status = 1
    try:
        function(*arguments, ForwardedProgress(pipe))
        status = 0
    except KeyboardInterrupt:
        status = STOPPED_STATUS
    except Exception as error:
        name = multiprocessing.current_process().name
        pipe.send(
            ("failed", error if isinstance(error, UserError) else RuntimeError(f"{name}: {traceback.format_exc()}"))
        )
    finally:
        os._exit(status)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
