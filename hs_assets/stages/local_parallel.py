"""Spreads a chunked stage over the GPUs of this machine, with a process for each. They only fill the store."""

import signal
import sys
from contextlib import closing

from hs_assets.conversations.catalog import Chunk
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.stages.base import ChunkedStage
from hs_assets.stages.worker import Worker
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError, first_line
from hs_assets.utils.processes import ProcessSupervisor
from hs_assets.utils.progress import Progress
from hs_assets.utils.secrets import redact


def begin_stage(stage: ChunkedStage, worker: Worker, pipeline: Pipeline, chunks: list[Chunk]) -> list[str]:
    """Start the stage's progress display, and compute its chunks in parallel if this machine has the GPUs.

    Returns the digests that were missing. The caller still runs the stage on them, which computes whatever is left.
    """
    by_digest = {chunk.digest: chunk for chunk in chunks}
    digests = stage.missing(pipeline, list(by_digest))
    if digests:
        missing = [by_digest[digest] for digest in digests]
        worker.expected_rows = sum(chunk.rows for chunk in missing)
        stage.begin(pipeline, missing, worker.progress)
        compute_in_parallel(stage, worker, pipeline, digests)
    return digests


def compute_in_parallel(stage: ChunkedStage, worker: Worker, pipeline: Pipeline, digests: list[str]) -> None:
    """Compute the chunks in several processes. This does nothing unless there are GPUs and chunks for two.

    The chunks of a process that fails are left to the caller, which sees all GPUs and can report the error.
    """
    gpus_per_process = pipeline.recipe.gpus(stage.name)
    if not gpus_per_process or len(digests) < 2:
        return
    from hs_assets.utils.device import VISIBLE_GPUS_VARIABLE, visible_gpus

    gpus = visible_gpus()
    processes = min(len(gpus) // gpus_per_process, len(digests))
    if processes < 2:
        return
    worker.close()
    with ProcessSupervisor(worker.progress) as children:
        for number in range(processes):
            devices = ",".join(gpus[number * gpus_per_process : (number + 1) * gpus_per_process])
            arguments = (stage, pipeline.recipe, pipeline.store.url(""), digests[number::processes], processes)
            children.start(f"GPU {devices}", {VISIBLE_GPUS_VARIABLE: devices}, _compute, *arguments)
        for name, failure in children.failures():
            cause = redact(str(failure)).split(". ")[0]  # without the fix, since the run continues
            print(f"{name} stopped, and its chunks will be tried again: {cause}", file=sys.stderr)


def _compute(
    stage: ChunkedStage, recipe: Recipe, store_url: str, digests: list[str], processes: int, progress: Progress
) -> None:
    """Run the stage in a child process."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that unfinished files are removed
    try:
        with closing(Worker(progress, processes=processes)) as worker:
            list(stage.run(worker, Pipeline(recipe, Store(store_url)), digests))
    except Exception as error:
        raise UserError(first_line(error)) from None
