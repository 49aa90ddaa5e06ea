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
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.utils.errors import UserError, first_line
from hs_assets.utils.secrets import redact

RELOAD = "mutation($name: String!) { reloadRepositoryLocation(repositoryLocationName: $name) { __typename } }"
RELOAD_SECONDS = 3  # the reload goes on without us


def automated() -> bool:
    """Off unless asked for: a look at the UI should not start training every recipe in a folder."""
    return os.environ.get("HS_ASSETS_AUTOMATE", "").lower() in ("1", "true")


def reconcile_sensor(
    recipes: Sequence[Recipe], problems: dict[str, str], jobs: Sequence[Any], changed: Callable[[], set[str]]
) -> dg.SensorDefinition:
    """`changed` names the recipe files that are no longer as they were when these definitions were made."""
    holdings = ChunkCache()

    @dg.sensor(
        jobs=jobs or None,
        minimum_interval_seconds=_tick_seconds(),
        default_status=dg.DefaultSensorStatus.RUNNING if automated() else dg.DefaultSensorStatus.STOPPED,
        description="Takes new files and new recipes through to a draft, and retries what failed.",
    )
    def reconcile(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        notes, wanted = [f"Recipe left out: {problem}" for problem in problems.values()], []
        if stale := changed():
            notes.append(f"{', '.join(sorted(stale))} changed. {_reload(context)}")
        idle = [recipe for recipe in recipes if not queries.is_run_locally(context.instance, recipe)]
        in_hand = queries.InHand(context.instance)
        for recipe in idle:
            if recipe.automation.enabled and recipe.file.name not in stale:
                try:
                    reconciler = Reconciler(Pipeline(recipe), context.instance, in_hand, holdings)
                    wanted += reconciler.requests()
                    notes += [f"{recipe.name}: {note}" for note in reconciler.notes]
                except Exception as error:  # one recipe's store or files must not stop the others
                    notes.append(f"{recipe.name}: {error if isinstance(error, UserError) else repr(error)}")
        notes = list(map(redact, notes))  # Dagster keeps them with the tick
        for note in notes:
            context.log.warning(note)
        return dg.SensorResult(wanted, None if wanted else "\n".join(notes) or "Nothing to start.")

    return reconcile


def releases_sensor(recipes: Sequence[Recipe]) -> dg.SensorDefinition:
    """It starts no work, so it is on even where the other sensor is off."""

    @dg.sensor(
        minimum_interval_seconds=_tick_seconds(),
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Reports a rollback or `release --set`, made on any machine, as a materialization of `release`.",
    )
    def releases(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        notes = []
        for recipe in recipes:
            try:
                if version := report_release(Pipeline(recipe, ReadOnlyStore()), context.instance):
                    notes.append(f"{recipe.name}: the release is now {version}.")
            except UserError as error:  # one recipe's records must not stop the others
                notes.append(f"{recipe.name}: {redact(str(error))}")
        return dg.SkipReason("\n".join(notes) or "Dagster knows of every release.")

    return releases


def reap_sensor() -> dg.SensorDefinition:
    @dg.sensor(
        minimum_interval_seconds=_tick_seconds(),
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


def _tick_seconds() -> int:
    return int(os.environ.get("HS_ASSETS_TICK_SECONDS") or 30)


def _reload(context: dg.SensorEvaluationContext) -> str:
    url, origin = os.environ.get("HS_ASSETS_UI_URL"), context.code_location_origin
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
