"""Spread a stage over the GPUs of this machine, a process for each. They only fill the store: the caller reports."""

import signal
import sys
from collections.abc import Callable
from contextlib import closing

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.stages.worker import Worker
from hs_assets.utils.errors import UserError, first_line
from hs_assets.utils.processes import ProcessSupervisor
from hs_assets.utils.progress import Progress
from hs_assets.utils.secrets import redact


def spread(pipeline: Pipeline, stage: str, digests: list[str], progress: Progress, free: Callable[[], None]) -> None:
    """Does nothing unless there are GPUs and chunks for two processes. `free` is called before any starts.

    The chunks of a process that fails are left to the caller, who sees all GPUs and can report the error.
    """
    size = pipeline.recipe.gpus(stage)
    if not size or len(digests) < 2:
        return
    from hs_assets.utils.device import VISIBLE_GPUS_VARIABLE, visible_gpus

    gpus = visible_gpus()
    if (count := min(len(gpus) // size, len(digests))) < 2:
        return
    free()
    with ProcessSupervisor(progress) as children:
        for number in range(count):
            own = ",".join(gpus[number * size : (number + 1) * size])
            children.start(
                f"GPU {own}", {VISIBLE_GPUS_VARIABLE: own}, _work, pipeline.recipe, stage, digests[number::count]
            )
        for name, failure in children.failures():
            why = redact(str(failure)).split(". ")[0]  # without a mend, since the run goes on
            print(f"{name} stopped, and its chunks will be tried again: {why}", file=sys.stderr)


def _work(recipe: Recipe, stage: str, digests: list[str], progress: Progress) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that unfinished files are removed
    try:
        with closing(Worker(progress)) as worker:
            for _ in getattr(worker, stage)(Pipeline(recipe), digests):
                pass
    except Exception as error:
        raise UserError(first_line(error)) from None
