"""The job that does what the sensor needs done and must not do itself, because it reads a model or data."""

import dagster as dg

from hs_assets.defs import keys, queries
from hs_assets.defs.automation.retries import MARK
from hs_assets.defs.invalidate import invalidate_lost
from hs_assets.defs.k8s import executor
from hs_assets.defs.k8s.config import op_tags
from hs_assets.defs.logs import discreet
from hs_assets.defs.planner import ChunkCache, Planner
from hs_assets.pipeline.pipeline import STAGE_NAMES, Pipeline
from hs_assets.pipeline.results import outcomes
from hs_assets.pipeline.retry_state import recipe_fingerprint
from hs_assets.recipe import Recipe
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.leases import lease
from hs_assets.store.store import Record
from hs_assets.tools.gc_roots import record_gc_root
from hs_assets.tools.preflight import check_recipe


class Prepared(Record):
    """The version that the sensor works towards."""

    settings: str
    data: str
    version: str
    results: dict[str, list[str]]  # by stage, the store paths of which any one will do


def prepared(pipeline: Pipeline) -> Prepared | None:
    """Nothing, if the recipe or its target has changed since."""
    record = pipeline.store.read(_path(pipeline.recipe), Prepared)
    return record if record and record.settings == settings_mark(pipeline) else None


def settings_mark(pipeline: Pipeline) -> str:
    return fingerprint(recipe_fingerprint(pipeline.recipe), pipeline.states.fingerprint)


def data_mark(pipeline: Pipeline, instance: dg.DagsterInstance) -> str:
    """Changes with every ingest, even one that found nothing: the evaluation prompts may have changed."""
    assets = [keys.asset_key("source", pipeline.recipe, source) for source in pipeline.sources]
    return fingerprint([queries.latest(instance, asset) for asset in assets])


def prepare(pipeline: Pipeline, instance: dg.DagsterInstance, automated: bool = False) -> str | None:
    """Pin the target and read the prompts. Once the states are complete, return the version for them.

    For the sensor, which is `automated`, a trickle of new rows makes no version.
    """
    record_gc_root(pipeline, alone=False)
    invalidate_lost(pipeline, instance, holdings := ChunkCache())
    settings, data = settings_mark(pipeline), data_mark(pipeline, instance)
    check_recipe(pipeline, STAGE_NAMES)
    min_new_share = pipeline.recipe.automation.min_new_share if automated else 0
    if not (version := Planner(pipeline, instance, holdings).version(min_new_share)):
        return None
    record = Prepared(settings=settings, data=data, version=version.name, results=outcomes(pipeline, version))
    pipeline.store.replace(_path(pipeline.recipe), record)
    return version.name


def prepare_job(recipe: Recipe) -> dg.JobDefinition:
    @dg.op(name=f"pin_{keys.recipe_name(recipe)}", out=dg.Out(dg.Nothing))
    def pin(context: dg.OpExecutionContext) -> None:
        with discreet(), lease((pipeline := Pipeline(recipe)).store):
            version = prepare(pipeline, context.instance, automated=MARK in context.run.tags)
            waits = version and pipeline.is_outdated(pipeline.versions()[-1])
        if waits:
            context.log.info("Too few rows are new for a version: see automation.min_new_share.")
        context.log.info(f"The version is {version}." if version else "No version yet: states are missing.")

    @dg.job(
        name=keys.prepare_job_name(recipe),
        description="Pins the target. Once the states are complete, makes a draft version if its inputs have changed.",
        **executor.job_options("source", op_tags(recipe, "source")),
    )
    def job() -> None:
        pin()

    return job


def _path(recipe: Recipe) -> str:
    return f"automation/{recipe.name}/prepared.json"
