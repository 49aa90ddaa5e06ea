"""The job that pins a recipe's target for the sensor, which must not read a model itself."""

import dagster as dg

from hs_assets.defs import keys
from hs_assets.defs.invalidate import invalidate_lost
from hs_assets.defs.k8s import executor
from hs_assets.defs.k8s.config import op_tags
from hs_assets.defs.logs import reporting_errors
from hs_assets.defs.planner import ChunkCache
from hs_assets.defs.resources import STORE, WORKER
from hs_assets.defs.steps import claimed_pipeline
from hs_assets.recipe import Recipe
from hs_assets.stages.table import STAGE_NAMES
from hs_assets.tools.preflight import check_recipe


def pin_job(recipe: Recipe, resources: dict[str, dg.ResourceDefinition]) -> dg.JobDefinition:
    """Return the recipe's job. Until it has run, the sensor does not know where tokens and states belong."""

    @dg.op(name=f"{keys.pin_job_name(recipe)}_op", out=dg.Out(dg.Nothing), required_resource_keys={STORE, WORKER})
    def pin(context: dg.OpExecutionContext) -> None:
        with reporting_errors(in_ui=True):
            pipeline = claimed_pipeline(context, recipe)
            invalidate_lost(pipeline, context.instance, ChunkCache())
            check_recipe(pipeline, STAGE_NAMES)

    @dg.job(
        name=keys.pin_job_name(recipe),
        description="Pins the target, reads the evaluation prompts and checks the recipe. The sensor launches it.",
        resource_defs=resources,
        **executor.job_options(keys.SOURCE, op_tags(recipe, keys.SOURCE)),
    )
    def job() -> None:
        pin()

    return job
