"""What Dagster's database says of materializations and runs. The calls that Dagster does not mark public are here."""

import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import dagster as dg
from dagster._core.errors import DagsterRunAlreadyExists
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus
from filelock import Timeout

from hs_assets.defs import keys
from hs_assets.recipe import Recipe
from hs_assets.store.locks import run_lock

# Tags of Dagster's.
DATA_VERSION = "dagster/data_version"  # the one tag that Dagster can give for all partitions in one query
PARTITION = "dagster/partition"
FIRST = "dagster/asset_partition_range_start"
LAST = "dagster/asset_partition_range_end"
BACKFILL = "dagster/backfill"
ROOT_BACKFILL = "dagster/root_backfill_id"  # on the runs of a backfill that re-executes another

# Our tags on runs.
RECIPE = "hs-assets/recipe"  # on the runs of the sensor and the schedule
REQUESTED_FOR = "hs-assets/for"  # on the sensor's runs: the state of the inputs when the run was requested
LOCAL_RUN = "hs-assets/local-run"  # on the runs of `hs-assets run`
FROM_SCRATCH = "hs-assets/from-scratch"  # on those of `hs-assets run --from-scratch`
LAUNCHED_BY = "hs-assets/launched-by"  # on the runs that a `version` step submits: the id of its run

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}

Status = dg.DagsterRunStatus
UNFINISHED = [Status.QUEUED, Status.NOT_STARTED, Status.STARTING, Status.STARTED, Status.CANCELING]


def data_versions(instance: dg.DagsterInstance, asset: dg.AssetKey) -> dict[str, str]:
    """Return the data version of each partition's latest materialization."""
    event = dg.DagsterEventType.ASSET_MATERIALIZATION
    by_partition = instance.event_log_storage.get_latest_tags_by_partition(asset, event, [DATA_VERSION])
    return {partition: tags[DATA_VERSION] for partition, tags in by_partition.items()}


def materialized_partitions(
    instance: dg.DagsterInstance, asset: dg.AssetKey, definition: dg.PartitionsDefinition, partitions: set[str]
) -> set[str]:
    """Return those of the partitions that the UI shows as materialized."""
    statuses = instance.get_status_by_partition(asset, sorted(partitions), definition) or {}
    return {partition for partition, status in statuses.items() if status == dg.AssetPartitionStatus.MATERIALIZED}


def latest(instance: dg.DagsterInstance, asset: dg.AssetKey) -> tuple[int, str | None]:
    """Return the id and the data version of an unpartitioned asset's latest materialization, or 0 and None."""
    records = instance.fetch_materializations(asset, limit=1).records
    if not records or not records[0].asset_materialization:
        return 0, None
    return records[0].storage_id, (records[0].asset_materialization.tags or {}).get(DATA_VERSION)


def latest_time(instance: dg.DagsterInstance, asset: dg.AssetKey) -> float:
    """Return the time of an asset's latest materialization, or 0."""
    event = instance.get_latest_materialization_event(asset)
    return event.timestamp if event else 0


def latest_metadata(instance: dg.DagsterInstance, asset: dg.AssetKey) -> dict[str, Any] | None:
    """Return the metadata values of an asset's latest materialization, or None if it has none."""
    event = instance.get_latest_materialization_event(asset)
    if not event or not event.asset_materialization:
        return None
    return {name: entry.value for name, entry in event.asset_materialization.metadata.items()}


def span(run: dg.DagsterRun | dg.RunRequest) -> tuple[str, str]:
    """Return the first and the last of a run's partitions, which are empty if it has none."""
    only = run.tags.get(PARTITION, "")
    return run.tags.get(FIRST, only), run.tags.get(LAST, only)


def runs(instance: dg.DagsterInstance, **filters: Any) -> list[dg.DagsterRun]:
    """Return the runs that match the arguments of a `RunsFilter`, newest first."""
    return [record.dagster_run for record in instance.get_run_records(dg.RunsFilter(**filters))]


def ended_since(
    instance: dg.DagsterInstance, recipe: Recipe, assets: set[dg.AssetKey], since: float
) -> list[dg.DagsterRun]:
    """Return the ended runs that automation launched for the recipe, or for another that shares one of these assets.

    A cancelled run is left out, since it was no attempt.
    """
    after = datetime.fromtimestamp(since, UTC)
    ended = runs(instance, statuses=[Status.SUCCESS, Status.FAILURE], updated_after=after)
    automated = [run for run in ended if run.tags.get(RECIPE)]
    return [run for run in automated if run.tags[RECIPE] == recipe.name or assets & set(run.asset_selection or ())]


def why_it_failed(instance: dg.DagsterInstance, run: dg.DagsterRun) -> str:
    """Return the first error of a run that ended without its result."""
    failures = instance.all_logs(
        run.run_id, of_type={dg.DagsterEventType.STEP_FAILURE, dg.DagsterEventType.RUN_FAILURE}
    )
    if not failures:
        return (
            f"Run {run.run_id[:8]} succeeded, but its result is not seen here. Do all pods share one store and files?"
        )
    error = getattr(failures[0].get_dagster_event().event_specific_data, "error", None)
    if error and error.cls_name == "DagsterExecutionStepExecutionError":
        error = error.cause
    # The names of these classes tell a user nothing.
    message = re.sub(r"^(hs_assets\.[\w.]+|[\w.]+\.Failure): ", "", error.message) if error else failures[0].message
    return f"{message.strip()[:1000]} (run {run.run_id[:8]})"


class InFlight:
    """What unfinished runs and backfills are going to compute, whoever launched them."""

    def __init__(self, instance: dg.DagsterInstance) -> None:
        unfinished = [BulkActionStatus.REQUESTED, BulkActionStatus.CANCELING, BulkActionStatus.FAILING]
        backfills = instance.get_backfills(BulkActionsFilter(statuses=unfinished))
        self.backfilled = {asset for backfill in backfills for asset in backfill.asset_selection or ()}
        self.jobs: set[str] = set()
        self._asset_spans: dict[dg.AssetKey, list[tuple[str, str]]] = defaultdict(list)
        self._job_spans: dict[str, list[tuple[str, str]]] = defaultdict(list)  # of runs that take all of their job
        for run in runs(instance, statuses=UNFINISHED):
            self.jobs.add(run.job_name)
            self.add(run)

    def add(self, run: dg.DagsterRun | dg.RunRequest) -> None:
        """Count a run, or a request that is about to become one."""
        if run.asset_selection is None:
            self._job_spans[run.job_name or ""].append(span(run))
        for asset in run.asset_selection or ():
            self._asset_spans[asset].append(span(run))

    def spans(self, asset: dg.AssetKey) -> list[tuple[str, str]]:
        """Return the first and the last partition of each of the asset's unfinished runs."""
        return self._asset_spans[asset] + self._job_spans[keys.job_name(asset)]

    def has(self, asset: dg.AssetKey) -> bool:
        """Return whether a run or a backfill of the asset is unfinished."""
        return asset in self.backfilled or bool(self.spans(asset))


def backfill_selection(instance: dg.DagsterInstance, run: dg.DagsterRun) -> set[dg.AssetKey]:
    """Return the assets that were selected for the run's backfill, including those that had no partition then."""
    backfill_id = run.tags.get(ROOT_BACKFILL) or run.tags.get(BACKFILL)
    backfill = instance.get_backfill(backfill_id) if backfill_id else None
    return set(backfill.asset_selection or ()) if backfill else set()


def run_slots(instance: dg.DagsterInstance) -> float | None:
    """Return how many runs the queue lets go at once, which may be infinite, or None if runs are not queued."""
    queue = instance.get_concurrency_config().run_queue_config
    if queue is None:
        return None
    return queue.max_concurrent_runs if queue.max_concurrent_runs >= 0 else float("inf")


def submit_run(context: dg.AssetExecutionContext, run_id: str, asset: dg.AssetKey, tags: Mapping[str, str]) -> None:
    """Queue a run of the asset's job from within a step, as the daemon does for a sensor.

    This does nothing if a run with that id exists.
    """
    instance, parent = context.instance, context.run
    job = context.repository_def.get_job(keys.job_name(asset))
    assert parent.remote_job_origin and parent.job_code_origin  # the daemon launched it
    try:
        instance.create_run_for_job(
            job,
            run_id=run_id,
            status=Status.NOT_STARTED,
            tags={**job.run_tags, **tags},
            asset_selection=frozenset([asset]),
            remote_job_origin=parent.remote_job_origin.repository_origin.get_job_origin(job.name),
            job_code_origin=parent.job_code_origin.repository_origin.get_job_origin(job.name),
        )
    except DagsterRunAlreadyExists:
        return
    instance.submit_run(run_id, workspace=None)  # the queue needs none


def cancel_run(instance: dg.DagsterInstance, run_id: str) -> None:
    """Take a run out of the queue, or stop it if it has started."""
    instance.run_coordinator.cancel_run(run_id)


def fail_dead_runs(instance: dg.DagsterInstance, recipe: Recipe) -> None:
    """Mark the recipe's unfinished local runs as failed. Only the holder of its lock knows that they were killed."""
    for run in runs(instance, statuses=UNFINISHED, tags={LOCAL_RUN: keys.recipe_name(recipe)}):
        instance.report_run_failed(run, "Its process ended before it did.")


def is_run_locally(instance: dg.DagsterInstance, recipe: Recipe) -> bool:
    """Return whether `hs-assets run` is working on the recipe. If not, the runs that a killed one left are failed."""
    lock = run_lock(keys.recipe_name(recipe))
    if not Path(lock.lock_file).exists():
        return False
    try:
        with lock.acquire(blocking=False):
            fail_dead_runs(instance, recipe)
    except Timeout:
        return True
    return False
