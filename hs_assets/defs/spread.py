"""Spread a stage over the GPUs of this machine, a process for each. They only fill the store: the caller reports."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from hs_assets.errors import first_line
from hs_assets.pipeline import Pipeline
from hs_assets.progress import Progress
from hs_assets.recipe import Recipe
from hs_assets.recipe.secrets import hide
from hs_assets.stages import Worker

STOP_SECONDS = 20


def spread(pipeline: Pipeline, stage: str, digests: list[str], progress: Progress, free: Callable[[], None]) -> None:
    """Does nothing unless there are GPUs and chunks for two processes. `free` is called before any starts.

    The chunks of a process that fails are left to the caller, who sees all GPUs and can report the error.
    """
    size = pipeline.recipe.gpus(stage)
    if not size or len(digests) < 2:
        return
    from hs_assets.hardware import visible_gpus

    gpus = visible_gpus()
    if (count := min(len(gpus) // size, len(digests))) < 2:
        return
    free()
    context, processes, pipes = multiprocessing.get_context("spawn"), [], []
    try:
        for number in range(count):
            ours, theirs = context.Pipe(duplex=False)
            own = ",".join(gpus[number * size : (number + 1) * size])
            process = context.Process(target=_work, args=(pipeline.recipe, stage, digests[number::count], own, theirs))
            with theirs:
                process.start()
            processes.append(process)
            pipes.append(ours)
        _follow(pipes, progress)
    except BaseException:
        for process in processes:
            process.terminate()
        raise
    finally:
        for process in processes:
            process.join(STOP_SECONDS)
            process.kill()


def _follow(pipes: list[Any], progress: Progress) -> None:
    while pipes:
        ready: Any
        for ready in wait(pipes):
            try:
                progress.advance(ready.recv())
            except EOFError:
                pipes.remove(ready)
                ready.close()


class _Forwarded(Progress):
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock = pipe, threading.Lock()

    def advance(self, amount: int, note: str = "") -> None:
        with self._lock:
            self._pipe.send(amount)


def _work(recipe: Recipe, stage: str, digests: list[str], gpus: str, pipe: Connection) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus  # before CUDA starts
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that unfinished files are removed
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        with suppress(KeyboardInterrupt), closing(Worker(_Forwarded(pipe))) as worker:
            for _ in getattr(worker, stage)(Pipeline(recipe), digests):
                pass
    except Exception as error:
        print(f"GPU {gpus} stopped, and its chunks will be tried again: {hide(first_line(error))}", file=sys.stderr)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
