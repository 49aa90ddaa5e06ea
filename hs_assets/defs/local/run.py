"""Materializes what a recipe lacks in this process, with no daemon."""

import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import dagster as dg
from filelock import Timeout

from hs_assets.defs import keys, queries
from hs_assets.defs.assets import build_assets
from hs_assets.defs.automation.release_events import report_release
from hs_assets.defs.invalidate import invalidate_lost
from hs_assets.defs.local.instance import dagster_home, local_instance, usable_database
from hs_assets.defs.logs import restore_quotes
from hs_assets.defs.planner import ChunkCache, Planner, Work
from hs_assets.defs.resources import build_resources
from hs_assets.evaluation.gate_answers import Handover
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.retry_state import retry_state_path
from hs_assets.release.webhook import send_events
from hs_assets.stages.local_parallel import begin_stage
from hs_assets.stages.table import VERSIONED_NAMES, chunked_stages, stages_until, versioned_stages
from hs_assets.stages.worker import Worker
from hs_assets.store.leases import lease
from hs_assets.store.locks import run_lock
from hs_assets.store.store import Damaged
from hs_assets.target.pin import pinned_target
from hs_assets.tools.gc_roots import record_gc_root, take_name
from hs_assets.tools.preflight import check_recipe, require_rows
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress

INTERRUPTS = (KeyboardInterrupt, dg.DagsterExecutionInterruptedError)


def run(pipeline: Pipeline, until: str, progress: Progress, home: Path | None = None) -> int:
    """Compute what is missing up to a stage, and return the number of Dagster runs of sources and stages that it took.

    Dagster's database and the recipe's lock are under `home`, which is by default HS_ASSETS_HOME.
    """
    stages = stages_until(until)
    take_name(pipeline)
    check_recipe(pipeline, stages)
    dagster_home(home)
    try:
        lock = run_lock(keys.recipe_name(pipeline.recipe), home).acquire(timeout=1)  # the sensor takes it briefly
    except Timeout:
        raise UserError(f"Recipe '{pipeline.recipe.name}' is being run by another process. Wait for it.") from None
    with lock:
        # This comes before the lease, so that a `gc` which this does not wait for has seen it.
        record_gc_root(pipeline, alone=False)
        with lease(pipeline.store):
            finished = list(_run_and_replan(pipeline, stages, progress, home))
    if finished:
        pipeline.store.delete(retry_state_path(pipeline.recipe))  # what the sensor gave up on may be fixed now
    # The step of a versioned stage sends the waiting events itself.
    has_sent_events = any(work.asset.path[-1] in VERSIONED_NAMES for work in finished)
    if not has_sent_events and (warning := send_events(pipeline)):
        logging.getLogger(__name__).warning(warning)
    return len(finished)


def _run_and_replan(
    pipeline: Pipeline, stages: tuple[str, ...], progress: Progress, home: Path | None
) -> Iterator[Work]:
    """Yield each run as it ends. After damage or a change of the target it plans again, once for each error."""
    errors_seen = set()
    while True:
        try:
            with (
                usable_database(home),
                closing(Handover()) as handover,
                closing(Worker(progress, handover if "release" in stages else None)) as worker,
                local_instance(home) as instance,
            ):
                yield from _Attempt(pipeline, stages, worker, instance).runs()
            return
        except UserError as error:
            restore_quotes(error)
            if str(error) in errors_seen or not (isinstance(error, Damaged) or _has_target_changed(pipeline)):
                raise
            errors_seen.add(str(error))
            logging.getLogger(__name__).warning("Planning again, because: %s", str(error).split(". ")[0])
            pipeline = pipeline.reopened()
            check_recipe(pipeline, stages)


def _has_target_changed(pipeline: Pipeline) -> bool:
    was_pinned = "target" in vars(pipeline)  # it is a cached property
    return was_pinned and pinned_target(pipeline.recipe, pipeline.store) != pipeline.target


class _Attempt:
    """One pass through the graph, with one worker."""

    def __init__(
        self, pipeline: Pipeline, stages: tuple[str, ...], worker: Worker, instance: dg.DagsterInstance
    ) -> None:
        self._pipeline = pipeline
        self._worker = worker
        self._instance = instance
        self._chunked = chunked_stages(pipeline.recipe, stages)
        self._versioned = versioned_stages(pipeline.recipe, stages)
        self._assets = build_assets([pipeline.recipe])
        self._chunk_cache = ChunkCache(thorough=True)
        self._has_run = False

    def runs(self) -> Iterator[Work]:
        """Run what is missing, and yield each run of a source or a stage as it ends."""
        queries.fail_dead_runs(self._instance, self._pipeline.recipe)
        invalidate_lost(self._pipeline, self._instance, self._chunk_cache)
        report_release(self._pipeline, self._instance)
        yield from map(self._materialize, self._planner().sources_to_read())
        record_gc_root(self._pipeline)
        while True:
            left_out = self._pipeline.left_out()
            yield from self._run_chunked_stages()
            yield from self._run_versioned_stages()
            if not self._pipeline.left_out() < left_out:  # or else an adaptation to a fine-tune needs more data
                break
        if self._has_run and (step := self._first_missing_step()):
            raise Damaged(f"The target, its template or the stored {step} changed during the run. Run again.")

    def _run_chunked_stages(self) -> Iterator[Work]:
        for stage in self._chunked:
            works = self._planner().stage_work(stage)
            begin_stage(stage, self._worker, self._pipeline, [chunk for work in works for chunk in work.chunks])
            yield from map(self._materialize, works)
            if stage.may_drop_every_row:
                require_rows(self._pipeline)

    def _run_versioned_stages(self) -> Iterator[Work]:
        planner = self._planner()
        if not self._versioned or not planner.has_all_chunks():
            return
        if planner.is_version_due():
            self._materialize(Work(keys.asset_key(keys.VERSION, self._pipeline.recipe)))
        for stage in self._versioned:
            planner = self._planner()
            version = planner.reported_version
            planned = planner.version_work(version, runs_here=True) if version else None
            if planned and planned[0] is stage:
                yield self._materialize(planned[1])

    def _first_missing_step(self) -> str | None:
        """Return the name of the first step that is not done, after a fresh look at the store."""
        planner = Planner(self._pipeline, self._instance)
        for stage in self._chunked:
            if planner.stage_work(stage):
                return stage.name
        if not self._versioned or not planner.has_all_chunks():
            return None
        if not planner.reported_version or planner.is_version_due():
            return keys.VERSION
        planned = planner.version_work(planner.reported_version, runs_here=True)
        return planned[0].name if planned and planned[0] in self._versioned else None

    def _planner(self) -> Planner:
        return Planner(self._pipeline, self._instance, self._chunk_cache)

    def _materialize(self, work: Work) -> Work:
        tags = {queries.LOCAL_RUN: keys.recipe_name(self._pipeline.recipe), **work.tags}
        if self._pipeline.from_scratch:
            tags[queries.FROM_SCRATCH] = "true"
        resources = build_resources(self._pipeline.store.url(""), self._worker)
        self._has_run = True
        dg.materialize(self._assets, queries.QUIET, self._instance, resources, tags=tags, selection=[work.asset])
        return work
