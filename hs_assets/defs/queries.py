"""What Dagster's database says of materializations and runs. The queries that Dagster does not mark public are here."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import dagster as dg
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus
from filelock import FileLock, Timeout

from hs_assets.defs import keys
from hs_assets.recipe import Recipe
from hs_assets.store.store import home

DATA_VERSION = "dagster/data_version"  # the one tag that Dagster can give for all partitions in one query
PARTITION = "dagster/partition"
FIRST, LAST = "dagster/asset_partition_range_start", "dagster/asset_partition_range_end"
RECIPE = "hs-assets/recipe"  # on the runs of the sensor and the schedule
LOCAL_RUN = "hs-assets/local-run"

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}

Status = dg.DagsterRunStatus
UNFINISHED = [Status.QUEUED, Status.NOT_STARTED, Status.STARTING, Status.STARTED, Status.CANCELING]


def data_versions(instance: dg.DagsterInstance, asset: dg.AssetKey) -> dict[str, str]:
    """Of each partition's latest materialization."""
    event = dg.DagsterEventType.ASSET_MATERIALIZATION
    tags = instance.event_log_storage.get_latest_tags_by_partition(asset, event, [DATA_VERSION])
    return {partition: own[DATA_VERSION] for partition, own in tags.items()}


def materialized_partitions(
    instance: dg.DagsterInstance, asset: dg.AssetKey, definition: dg.PartitionsDefinition, partitions: set[str]
) -> set[str]:
    """Those that the UI shows as materialized."""
    statuses = instance.get_status_by_partition(asset, sorted(partitions), definition) or {}
    return {partition for partition, status in statuses.items() if status == dg.AssetPartitionStatus.MATERIALIZED}


def latest(instance: dg.DagsterInstance, asset: dg.AssetKey) -> tuple[int, str | None]:
    """The number and the data version of an unpartitioned asset's latest materialization."""
    for record in instance.fetch_materializations(asset, limit=1).records:
        if record.asset_materialization:
            return record.storage_id, (record.asset_materialization.tags or {}).get(DATA_VERSION)
    return 0, None


def span(run: dg.DagsterRun | dg.RunRequest) -> tuple[str, str]:
    """The first and the last of a run's partitions, which are empty if it has none."""
    only = run.tags.get(PARTITION, "")
    return run.tags.get(FIRST, only), run.tags.get(LAST, only)


def ended_since(
    instance: dg.DagsterInstance, recipe: Recipe, assets: set[dg.AssetKey], since: float
) -> list[dg.DagsterRun]:
    """The runs that automation launched for the recipe, or for another that shares one of these assets.

    One that was cancelled is no attempt.
    """
    after = datetime.fromtimestamp(since, UTC)
    ended = _runs(instance, statuses=[Status.SUCCESS, Status.FAILURE], updated_after=after)
    automated = [run for run in ended if run.tags.get(RECIPE)]
    return [run for run in automated if run.tags[RECIPE] == recipe.name or assets & set(run.asset_selection or ())]


def why_it_failed(instance: dg.DagsterInstance, run: dg.DagsterRun) -> str:
    kinds = {dg.DagsterEventType.STEP_FAILURE, dg.DagsterEventType.RUN_FAILURE}
    for entry in instance.all_logs(run.run_id, of_type=kinds):
        error = getattr(entry.get_dagster_event().event_specific_data, "error", None)
        if error and error.cls_name == "DagsterExecutionStepExecutionError":
            error = error.cause
        message = re.sub(r"^hs_assets\.[\w.]+: ", "", error.message) if error else entry.message
        return f"{message.strip()[:1000]} (run {run.run_id[:8]})"
    return f"Run {run.run_id[:8]} succeeded, but its result is not seen here. Do all pods share one store and files?"


class InHand:
    """What unfinished runs and backfills are going to compute, whoever launched them."""

    def __init__(self, instance: dg.DagsterInstance) -> None:
        going = [BulkActionStatus.REQUESTED, BulkActionStatus.CANCELING, BulkActionStatus.FAILING]
        backfills = instance.get_backfills(BulkActionsFilter(statuses=going))
        self.backfilled = {asset for backfill in backfills for asset in backfill.asset_selection or ()}
        self.spans: dict[dg.AssetKey, list[tuple[str, str]]] = defaultdict(list)
        self.jobs: set[str] = set()
        for run in _runs(instance, statuses=UNFINISHED):
            self.jobs.add(run.job_name)
            for asset in run.asset_selection or ():
                self.spans[asset].append(span(run))
            if run.asset_selection is None:  # all of a job
                self.spans[dg.AssetKey(run.job_name)].append(span(run))

    def of(self, asset: dg.AssetKey) -> list[tuple[str, str]]:
        return self.spans[asset] + self.spans[dg.AssetKey(keys.job_name(asset))]

    def has(self, asset: dg.AssetKey) -> bool:
        return asset in self.backfilled or bool(self.of(asset))


def local_lock(recipe: Recipe) -> FileLock:
    return FileLock(home() / "dagster" / f"{keys.recipe_name(recipe)}.lock")


def fail_dead_runs(instance: dg.DagsterInstance, recipe: Recipe) -> None:
    """For the holder of the recipe's lock, who knows that a local run of it that seems unfinished was killed."""
    for dead in _runs(instance, statuses=UNFINISHED, tags={LOCAL_RUN: keys.recipe_name(recipe)}):
        instance.report_run_failed(dead, "Its process ended before it did.")


def is_run_locally(instance: dg.DagsterInstance, recipe: Recipe) -> bool:
    """Whether `hs-assets run` is at work on the recipe. What a killed one left is cleared away."""
    if not os.path.exists((lock := local_lock(recipe)).lock_file):
        return False
    with suppress(Timeout), lock.acquire(blocking=False):
        fail_dead_runs(instance, recipe)
        return False
    return True


def _runs(instance: dg.DagsterInstance, **filters: Any) -> list[dg.DagsterRun]:
    """Newest first."""
    return [record.dagster_run for record in instance.get_run_records(dg.RunsFilter(**filters))]
