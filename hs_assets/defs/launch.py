"""Completes a launch from the UI, such as "Materialize all".

A backfill covers only the partitions that exist when it is launched. New chunks appear when `source` runs, and a new
version when `version` does. So the `version` step runs what was selected and could not be named: it queues the same
runs as the sensor would, and follows them. It ends when they do and fails when one does, and so does the backfill.
"""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import dagster as dg

from hs_assets.defs import keys, queries
from hs_assets.defs.logs import MATERIALIZE_ALL
from hs_assets.defs.planner import MAX_RUNS, Planner, Work
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.registry.versions import Version
from hs_assets.stages.table import chunked_stages, versioned_stages
from hs_assets.tools.preflight import require_rows
from hs_assets.utils.errors import UserError

POLL_SECONDS = 2


class Launch:
    """The backfill that a `version` step is part of. Outside a backfill nothing is selected, and nothing is run."""

    def __init__(self, context: dg.AssetExecutionContext, pipeline: Pipeline) -> None:
        self._context = context
        self._instance = context.instance
        self._pipeline = pipeline
        self._recipe = pipeline.recipe
        self._selected = queries.backfill_selection(context.instance, context.run)
        self._finished: dict[tuple[dg.AssetKey, str], dg.DagsterRun] = {}  # by asset and partition

    def wait_for_turn(self) -> None:
        """Wait for an earlier launch of the recipe, as after a second click, and for `hs-assets run`."""
        if not self._selected:
            return
        asset = keys.asset_key(keys.VERSION, self._recipe)
        self._wait_while(lambda: [run for run in self._earlier_launches() if asset in (run.asset_selection or ())])
        if queries.is_run_locally(self._instance, self._recipe):
            self._context.log.info("Waiting for `hs-assets run`, which is working on this recipe.")
            while queries.is_run_locally(self._instance, self._recipe):
                time.sleep(POLL_SECONDS)

    def complete_chunks(self) -> None:
        """Compute the missing chunks of the selected stages. It looks again at the end, since more may have come."""
        while True:
            finished_before = len(self._finished)
            for stage in chunked_stages(self._recipe):
                assets = {keys.asset_key(stage.name, self._recipe, source) for source in self._pipeline.sources}
                if not assets & self._selected:
                    continue
                self._wait_for_runs_of(assets)
                size = stage.chunks_per_run(self._recipe)
                missing = Planner(self._pipeline, self._instance).stage_work(stage)
                self._run([part for work in missing if work.asset in self._selected for part in work.split(size)])
                if stage.may_drop_every_row and all(map(self._pipeline.has_been_read, self._pipeline.sources)):
                    require_rows(self._pipeline)
            if len(self._finished) == finished_before:
                return

    def complete_version(self, version: Version) -> None:
        """Take the version through the selected stages."""
        assets = {keys.asset_key(stage.name, self._recipe) for stage in versioned_stages(self._recipe)}
        while assets & self._selected:
            self._wait_for_runs_of(assets)
            planned = Planner(self._pipeline.reopened(), self._instance).version_work(version)
            if not planned:
                return
            _, work = planned
            if work.asset not in self._selected:
                return
            self._run([work])

    @property
    def goes_past_version(self) -> bool:
        """Whether a stage after `version` is selected."""
        return any(
            keys.asset_key(stage.name, self._recipe) in self._selected for stage in versioned_stages(self._recipe)
        )

    def _run(self, works: list[Work]) -> None:
        """Queue a run for each piece of work, and return when all have succeeded."""
        if not works:
            return
        for work in works:
            if earlier := self._finished.get((work.asset, work.partitions[0])):
                raise UserError(f"{_describe(work)} is still missing. {queries.why_it_failed(self._instance, earlier)}")
        self._require_a_free_slot()
        waiting = list(works)
        active: dict[str, Work] = {}
        with self._cancelling(active):
            while waiting or active:
                waiting = self._submit_some(waiting, active)
                time.sleep(POLL_SECONDS)
                self._collect(active)

    def _submit_some(self, waiting: list[Work], active: dict[str, Work]) -> list[Work]:
        """Queue as much as MAX_RUNS allows, add it to the active runs, and return the rest."""
        counts = Counter(work.asset for work in active.values())
        rest = []
        for work in waiting:
            if counts[work.asset] >= MAX_RUNS:
                rest.append(work)
                continue
            counts[work.asset] += 1
            # The steps of recipes that share an asset come to the same id, so only one of them queues the run.
            run_id = str(uuid.uuid5(uuid.UUID(self._context.run.run_id), f"{work.asset} {work.tags}"))
            active[run_id] = work
            tags = {queries.LAUNCHED_BY: self._context.run.run_id, **work.tags}
            queries.submit_run(self._context, run_id, work.asset, tags)
            self._context.log.info(f"Queued {_describe(work)} as run {run_id[:8]}.")
        return rest

    def _collect(self, active: dict[str, Work]) -> None:
        """Take the runs that have ended out of the active ones, and raise `UserError` if one did not succeed."""
        runs = {run.run_id: run for run in queries.runs(self._instance, run_ids=list(active))}
        for run_id, work in list(active.items()):
            run = runs.get(run_id)
            if run and not run.is_finished:
                continue
            del active[run_id]
            if not run or run.status == queries.Status.CANCELED:
                raise UserError(f"The run of {_describe(work)} was cancelled. {MATERIALIZE_ALL}")
            if not run.is_success:
                raise UserError(f"{_describe(work)} failed: {queries.why_it_failed(self._instance, run)}")
            self._finished |= {(work.asset, partition): run for partition in work.partitions}

    @contextmanager
    def _cancelling(self, active: dict[str, Work]) -> Iterator[None]:
        """Cancel the active runs if the step is cancelled. If it fails, those that have started may finish."""
        statuses = queries.UNFINISHED
        try:
            yield
        except UserError:
            statuses = [queries.Status.QUEUED]
            raise
        finally:
            if active:
                for run in queries.runs(self._instance, run_ids=list(active), statuses=statuses):
                    queries.cancel_run(self._instance, run.run_id)

    def _wait_for_runs_of(self, assets: set[dg.AssetKey]) -> None:
        """Wait for whatever runs of these assets others have launched, so that nothing is computed twice."""
        jobs = set(map(keys.job_name, assets))

        def unfinished() -> list[dg.DagsterRun]:
            runs = queries.runs(self._instance, statuses=queries.UNFINISHED)
            return [run for run in runs if run.job_name in jobs or assets & set(run.asset_selection or ())]

        self._wait_while(unfinished)

    def _wait_while(self, find_runs: Callable[[], list[dg.DagsterRun]]) -> None:
        runs = find_runs()
        if not runs:
            return
        self._require_a_free_slot()
        ids = ", ".join(run.run_id[:8] for run in runs[:5])
        self._context.log.info(f"Waiting for other runs: {ids}. If one has died, terminate it under Runs.")
        while find_runs():
            time.sleep(POLL_SECONDS)

    def _earlier_launches(self) -> list[dg.DagsterRun]:
        """Return the runs of backfills that started before this one, and have a `version` step."""
        records = self._instance.get_run_records(dg.RunsFilter(statuses=[queries.Status.STARTED]))
        earlier: list[dg.DagsterRun] = []
        for record in sorted(records, key=lambda record: (record.start_time or 0, record.storage_id)):
            run = record.dagster_run
            if run.run_id == self._context.run.run_id:
                return earlier
            if queries.BACKFILL in run.tags and any(key.path[-1] == keys.VERSION for key in run.asset_selection or ()):
                earlier.append(run)
        return []  # this run is being cancelled

    def _require_a_free_slot(self) -> None:
        """Refuse to wait if waiting launches would fill the run queue, since nothing could start then."""
        slots = queries.run_slots(self._instance)
        if slots is None:
            raise UserError(
                "A launch that makes new partitions needs Dagster's run queue. Remove `run_coordinator` from "
                "dagster.yaml, or switch on the sensor `reconcile` under Automation."
            )
        if len(self._earlier_launches()) + 1 >= slots:
            raise UserError(
                f"Dagster lets {slots} runs go at once, and this launch would take the last place while it waits for "
                "its own runs. Launch it again when another launch has ended, or raise max_concurrent_runs."
            )


def _describe(work: Work) -> str:
    first, last = work.partitions[0], work.partitions[-1]
    return f"{work.asset.to_user_string()} {first if first == last else f'{first} to {last}'}"
