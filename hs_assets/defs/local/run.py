"""Materialize what a recipe lacks in this process, with no daemon."""

import logging
from collections.abc import Iterator
from contextlib import closing

import dagster as dg
from filelock import Timeout

from hs_assets.conversations.catalog import Chunk
from hs_assets.defs import keys
from hs_assets.defs.assets import build_assets, worker_resource
from hs_assets.defs.automation.release_events import report_release
from hs_assets.defs.invalidate import invalidate_lost
from hs_assets.defs.local.instance import dagster_home, local_instance, usable_database
from hs_assets.defs.logs import restore_quotes
from hs_assets.defs.planner import ChunkCache, Planner
from hs_assets.defs.queries import LOCAL_RUN, QUIET, fail_dead_runs, local_lock
from hs_assets.pipeline.pipeline import STAGE_NAMES, Pipeline
from hs_assets.pipeline.retry_state import retry_state_path
from hs_assets.pipeline.space import require_room
from hs_assets.stages.local_parallel import spread
from hs_assets.stages.worker import Worker
from hs_assets.store.leases import lease
from hs_assets.store.store import Damaged
from hs_assets.target.pin import pinned_target
from hs_assets.tools.gc_roots import record_gc_root, take_name
from hs_assets.tools.preflight import check_recipe, require_rows
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress

INTERRUPTS = (KeyboardInterrupt, dg.DagsterExecutionInterruptedError)


def run(pipeline: Pipeline, until: str, progress: Progress) -> int:
    """Returns the number of Dagster runs that it took, which is 0 when nothing was missing.

    It plans again when it meets damage or a changed target, and stops when it meets the same a second time.
    """
    stages, runs, met = STAGE_NAMES[: STAGE_NAMES.index(until) + 1], 0, set()
    take_name(pipeline)
    check_recipe(pipeline, stages)
    dagster_home()
    try:
        lock = local_lock(pipeline.recipe).acquire(timeout=1)  # the sensor takes it for a moment
    except Timeout:
        raise UserError(f"Recipe '{pipeline.recipe.name}' is being run by another process. Wait for it.") from None
    with lock:
        record_gc_root(
            pipeline, alone=False
        )  # before the lease, so that a `gc` which this does not wait for has seen it
        with lease(pipeline.store):
            while True:
                try:
                    for _ in _attempt(pipeline, stages, progress):
                        runs += 1
                    break
                except UserError as error:
                    restore_quotes(error)
                    if str(error) in met or not (isinstance(error, Damaged) or _has_changed(pipeline)):
                        raise
                    met.add(str(error))
                    logging.getLogger(__name__).warning("Planning again, because: %s", str(error).split(". ")[0])
                    pipeline = Pipeline(pipeline.recipe, from_scratch=pipeline.from_scratch)
                    check_recipe(pipeline, stages)
    if runs:
        pipeline.store.delete(retry_state_path(pipeline.recipe))  # what the sensor gave up on may be mended
    return runs


def _attempt(pipeline: Pipeline, stages: tuple[str, ...], progress: Progress) -> Iterator[None]:
    """Yields after each Dagster run."""
    name, assets = keys.recipe_name(pipeline.recipe), build_assets([pipeline.recipe])
    holdings, busy = ChunkCache(thorough=True), False
    with usable_database(), closing(Worker(progress)) as worker, local_instance() as instance:
        fail_dead_runs(instance, pipeline.recipe)
        invalidate_lost(pipeline, instance, holdings)
        report_release(pipeline, instance)
        for stage in ("source", *stages):
            planned = Planner(pipeline, instance, holdings).plan(stage)
            left = announce(pipeline, stage, [chunk for work in planned for chunk in work.chunks], progress)
            spread(pipeline, stage, left, progress, worker.close)
            for work in planned:
                tags, busy = {LOCAL_RUN: name, **work.tags}, True
                dg.materialize(assets, QUIET, instance, worker_resource(worker), tags=tags, selection=[work.asset])
                yield
            if stage == "source":
                record_gc_root(pipeline)
            if stage == "tokens" or (stage == "answers" and pipeline.recipe.answers.regenerate):
                require_rows(pipeline)
        planner = Planner(pipeline, instance)
        if busy and (undone := next(filter(planner.plan, stages), None)):
            raise Damaged(f"The target, its template or the stored {undone} changed during the run. Run again.")


def _has_changed(pipeline: Pipeline) -> bool:
    return "target" in vars(pipeline) and pinned_target(pipeline.recipe, pipeline.store) != pipeline.target


def announce(pipeline: Pipeline, stage: str, chunks: list[Chunk], progress: Progress) -> list[str]:
    """A chunked stage is one task, however many runs it takes. Returns the digests that are left to compute."""
    if stage == "conversations":
        return []
    distinct = {chunk.digest: chunk for chunk in chunks}.values()
    chunks_left = [chunk for chunk in distinct if not pipeline.artifact(stage, chunk.digest).committed()]
    if chunks_left and stage != "states":
        progress.start(stage, sum(chunk.rows for chunk in chunks_left), "rows")
    elif chunks_left:
        tokens = sum(pipeline.artifact("tokens", chunk.digest).manifest().facts["tokens"] for chunk in chunks_left)
        require_room(pipeline, tokens, len(chunks_left))
        progress.start(stage, tokens, "tokens")
    return [chunk.digest for chunk in chunks_left]
