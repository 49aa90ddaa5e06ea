"""Child processes that report their progress and their failures to their parent, and never outlive it."""

import math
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

from hs_assets.utils.environment import environment
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress

STOPPED_STATUS = 128 + signal.SIGTERM  # the exit status of a child that stopped when it was asked to
FAILURE_GRACE_SECONDS = 1.0  # to wait for more failures after the first, since any of them may be the cause
STOP_SECONDS = 240  # that a child has to save a checkpoint


class ChildKilled(UserError):
    """A child process was killed. Another attempt may well succeed."""


class ProcessSupervisor:
    """Starts children, passes on their progress, raises their errors, and kills them when its `with` block ends.

    A child is a worker, which ends by itself, or a server, which runs until the workers have ended.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._running: dict[Any, Any] = {}  # each child, by the pipe on which it reports
        self._workers: list[Any] = []
        self._ready_count = 0
        self._stopping = False

    def start(
        self,
        name: str,
        variables: dict[str, str],
        function: Callable[..., None],
        *arguments: Any,
        serves: bool = False,
    ) -> None:
        """Call `function(*arguments, progress)` in a new process that has these environment variables."""
        context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_run_child, args=(function, arguments, sender, serves), name=name)
        with environment(variables), sender:  # set before it starts, since some libraries read them as they load
            process.start()
        self._running[receiver] = process
        if not serves:
            self._workers.append(process)

    def wait_until_ready(self) -> None:
        """Wait until every child has called `progress.ready()`. Raises KeyboardInterrupt after `stop`."""
        self._supervise_until(lambda: self._ready_count == len(self._running) or self._stopping)
        if self._stopping:
            raise KeyboardInterrupt

    def wait(self) -> None:
        """Wait until the workers have ended. Raises a child's error, or KeyboardInterrupt if they were stopped."""
        self._supervise_until(lambda: not any(process in self._workers for process in self._running.values()))
        if self._stopping or any(process.exitcode for process in self._workers):
            raise KeyboardInterrupt

    def failures(self) -> Iterator[tuple[str, Exception]]:
        """Wait for all children, and yield the name and the error of each one that fails, as it does."""
        while self._running:
            for pipe in wait(list(self._running)):
                name = self._running[pipe].name
                if failure := self._receive(pipe):
                    yield name, failure

    def stop(self) -> None:
        """Ask the workers to stop, with SIGTERM."""
        self._stopping = True
        for process in self._workers:
            process.terminate()

    def __enter__(self) -> "ProcessSupervisor":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        interrupted = error is not None and not isinstance(error, Exception)
        try:
            if interrupted and not self._stopping:
                self.stop()
                with suppress(Exception, KeyboardInterrupt):  # a second interrupt ends the wait
                    self.wait()
        finally:
            for pipe, process in self._running.items():
                process.kill()
                process.join()
                pipe.close()

    def _supervise_until(self, done: Callable[[], bool]) -> None:
        """Handle messages until `done()`. If children fail, raise the error that is most likely the cause."""
        failures: list[Exception] = []
        deadline = math.inf
        while self._running and not done() and time.monotonic() < deadline:
            for pipe in wait(list(self._running), 0.2):
                if failure := self._receive(pipe):
                    failures.append(failure)
            if failures:
                deadline = min(deadline, time.monotonic() + FAILURE_GRACE_SECONDS)
            elif self._stopping:
                deadline = min(deadline, time.monotonic() + STOP_SECONDS)
        if failures and not self._stopping:
            raise _likeliest_cause(failures)

    def _receive(self, pipe: Any) -> Exception | None:
        """Handle one message from a child, or its end. Return its error if it failed."""
        try:
            method, *arguments = pipe.recv()
        except (EOFError, OSError):
            return _exit_error(self._reap(pipe))
        if method == "failed":
            self._running[pipe].kill()
            self._reap(pipe)
            return arguments[0]
        if method == "ready":
            self._ready_count += 1
        else:
            getattr(self._progress, method)(*arguments)
        return None

    def _reap(self, pipe: Any) -> Any:
        """Wait for the end of the child on this pipe, and return its process."""
        process = self._running.pop(pipe)
        process.join()
        pipe.close()
        return process


def _exit_error(process: Any) -> ChildKilled | None:
    """Return the error for a process that ended without reporting one, unless it ended normally."""
    if process.exitcode in (0, STOPPED_STATUS):
        return None
    how = f"signal {-process.exitcode}" if process.exitcode < 0 else f"status {process.exitcode}"
    return ChildKilled(
        f"{process.name} ended with {how}. Run again to resume. If the host ran out of memory, raise cluster.memory."
    )


def _likeliest_cause(failures: Iterable[Exception]) -> Exception:
    """Return a reported UserError, else a kill, else any error. A child that loses a peer fails with a vague one."""
    return min(failures, key=lambda error: (not isinstance(error, UserError), isinstance(error, ChildKilled)))


class ForwardedProgress(Progress):
    """Sends a child's progress to its supervisor."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self.counts = True  # False sends only messages, where another child's counts and metrics are shown

    def ready(self) -> None:
        self._pipe.send(("ready",))

    def say(self, message: str) -> None:
        self._pipe.send(("say", message))

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._send_if_counting("start", label, total, unit, done)

    def loaded(self) -> None:
        self._send_if_counting("loaded")

    def advance(self, amount: int, note: str = "") -> None:
        self._send_if_counting("advance", amount, note)

    def measure(self, step: int, metrics: dict[str, float]) -> None:
        self._send_if_counting("measure", step, metrics)

    def _send_if_counting(self, *message: Any) -> None:
        if self.counts:
            self._pipe.send(message)


def _run_child(function: Callable[..., None], arguments: tuple[Any, ...], pipe: Connection, serves: bool) -> None:
    """Call the function, report its failure, and exit."""
    # These signals are sent to the whole process group. The supervisor decides when a child ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if serves:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    status = 1
    try:
        function(*arguments, ForwardedProgress(pipe))
        status = 0
    except KeyboardInterrupt:
        status = STOPPED_STATUS
    except UserError as error:
        pipe.send(("failed", error))
    except Exception:
        name = multiprocessing.current_process().name
        pipe.send(("failed", RuntimeError(f"{name}: {traceback.format_exc()}")))
    finally:
        os._exit(status)  # a normal exit would destroy torch's process group, and wait for peers that may be gone


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
