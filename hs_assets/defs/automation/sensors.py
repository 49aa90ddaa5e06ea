"""The sensors: one keeps every recipe up to date, one reports rollbacks, and one removes pods that outlive a run."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import dagster as dg
import requests

from hs_assets.defs import queries
from hs_assets.defs.automation.reconcile import Reconciler
from hs_assets.defs.automation.release_events import report_release
from hs_assets.defs.k8s import executor
from hs_assets.defs.planner import ChunkCache
from hs_assets.defs.resources import STORE, store_of
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.recipe.automation import tick_seconds
from hs_assets.release.webhook import send_events
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.utils.errors import UserError, first_line
from hs_assets.utils.secrets import redact

RELOAD = "mutation($name: String!) { reloadRepositoryLocation(repositoryLocationName: $name) { __typename } }"
RELOAD_SECONDS = 3  # to wait for an answer. The reload continues after that


def automation_is_on() -> bool:
    """Return whether the sensor and the schedules start switched on. A look at the UI must not start training."""
    return os.environ.get("HS_ASSETS_AUTOMATE", "").lower() in ("1", "true")


def reconcile_sensor(
    recipes: Sequence[Recipe], problems: dict[str, str], jobs: Sequence[Any], changed_files: Callable[[], set[str]]
) -> dg.SensorDefinition:
    """Return the sensor that keeps every recipe up to date.

    `changed_files` names the recipe files that are no longer as they were when these definitions were made.
    """
    chunk_cache = ChunkCache()

    @dg.sensor(
        jobs=jobs or None,
        minimum_interval_seconds=tick_seconds(),
        default_status=dg.DefaultSensorStatus.RUNNING if automation_is_on() else dg.DefaultSensorStatus.STOPPED,
        description="Takes new files and new recipes through to a draft, and retries what failed.",
        required_resource_keys={STORE},
    )
    def reconcile(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        notes = [f"Recipe left out: {problem}" for problem in problems.values()]
        changed = changed_files()
        if changed:
            notes.append(f"{', '.join(sorted(changed))} changed. {_reload(context)}")
        idle = [recipe for recipe in recipes if not queries.is_run_locally(context.instance, recipe)]
        in_flight = queries.InFlight(context.instance)
        run_requests = []
        for recipe in idle:
            if not recipe.automation.enabled or recipe.file.name in changed:
                continue
            try:
                reconciler = Reconciler(Pipeline(recipe, store_of(context)), context.instance, in_flight, chunk_cache)
                run_requests += reconciler.requests()
                notes += [f"{recipe.name}: {note}" for note in reconciler.notes]
            except Exception as error:  # one recipe's records or files must not stop the others
                notes.append(f"{recipe.name}: {error if isinstance(error, UserError) else repr(error)}")
        notes = list(map(redact, notes))  # Dagster keeps them with the tick
        for note in notes:
            context.log.warning(note)
        if run_requests:
            return dg.SensorResult(run_requests)
        return dg.SensorResult([], "\n".join(notes) or "Nothing to start.")

    return reconcile


def releases_sensor(recipes: Sequence[Recipe]) -> dg.SensorDefinition:
    """Return the sensor that reports rollbacks. It starts no work, so it is on even where `reconcile` is off."""

    @dg.sensor(
        minimum_interval_seconds=tick_seconds(),
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Reports a rollback or `release --set`, made on any machine, as a materialization of `release`. "
        "Also sends the events that `release.webhook` has yet to get.",
        required_resource_keys={STORE},
    )
    def releases(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        notes = []
        for recipe in recipes:
            try:
                pipeline = Pipeline(recipe, ReadOnlyStore(store_of(context).url("")))
                if version := report_release(pipeline, context.instance):
                    notes.append(f"{recipe.name}: the release is now {version}.")
                writable = Pipeline(recipe, store_of(context))
                if not pipeline.identity.holder() and (warning := send_events(writable, pauses=())):
                    notes.append(f"{recipe.name}: {warning}")  # the next tick is the retry
            except UserError as error:  # one recipe's records must not stop the others
                notes.append(f"{recipe.name}: {redact(str(error))}")
        return dg.SkipReason("\n".join(notes) or "Dagster knows of every release.")

    return releases


def reap_sensor() -> dg.SensorDefinition:
    """Return the sensor that deletes the pods which outlive their run."""

    @dg.sensor(
        minimum_interval_seconds=tick_seconds(),
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="On Kubernetes, deletes the pods of runs that were cancelled or have died.",
    )
    def reap(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        if not executor.on_kubernetes(context.instance):
            return dg.SkipReason("Runs are not pods here.")
        from hs_assets.defs.k8s import pods

        names = pods.reap(context.instance)
        return dg.SkipReason(f"Deleted {', '.join(names)}." if names else "No pod has outlived its run.")

    return reap


def _reload(context: dg.SensorEvaluationContext) -> str:
    """Ask the web server to reload the definitions, and return a sentence on how that went."""
    url = os.environ.get("HS_ASSETS_UI_URL")
    origin = context.code_location_origin
    if not url or not origin:
        return "Reload the definitions in the UI, or set HS_ASSETS_UI_URL to have that done."
    query = {"query": RELOAD, "variables": {"name": origin.location_name}}
    try:
        with requests.Session() as session:
            session.trust_env = False  # a proxy for the internet does not reach the web server
            session.post(f"{url.rstrip('/')}/graphql", json=query, timeout=RELOAD_SECONDS).raise_for_status()
    except requests.ReadTimeout:
        pass
    except requests.RequestException as error:
        return f"Cannot reload the definitions through HS_ASSETS_UI_URL: {first_line(error)}"
    return "Reloading the definitions."
