"""The schedules. One reads the datasets, and the sensor takes what is new to a draft. The other reads production."""

from collections.abc import Iterator

import dagster as dg

from hs_assets.defs import keys, queries
from hs_assets.defs.automation.sensors import automation_is_on
from hs_assets.defs.k8s import executor
from hs_assets.defs.k8s.config import op_tags
from hs_assets.pipeline.pipeline import sources_of
from hs_assets.recipe import Recipe
from hs_assets.utils.errors import UserError


def schedules_of(recipe: Recipe) -> list[dg.ScheduleDefinition]:
    """Return the recipe's schedules. Raises `UserError` for a bad cron expression."""
    name = keys.recipe_name(recipe)
    schedules = []
    if recipe.automation.enabled and recipe.automation.cron:
        sources = [keys.asset_key(keys.SOURCE, recipe, source) for source in sources_of(recipe)]
        description = "Reads what is new in the recipe's datasets. The sensor does the rest."
        schedules.append(_schedule(recipe, "automation", f"nightly_{name}", f"ingest_{name}", sources, description))
    if recipe.monitor.metrics_url and recipe.monitor.cron:
        assets = [keys.asset_key(keys.MONITOR, recipe)]
        description = "Reads production's acceptance."
        schedules.append(_schedule(recipe, "monitor", f"monitor_{name}", f"read_metrics_{name}", assets, description))
    return schedules


def _schedule(
    recipe: Recipe, section: str, name: str, job_name: str, assets: list[dg.AssetKey], description: str
) -> dg.ScheduleDefinition:
    """Return a schedule that materializes the assets at the `cron` of a section of the recipe."""
    cron = getattr(recipe, section).cron
    options = executor.job_options(keys.SOURCE, op_tags(recipe, keys.SOURCE))

    def run_requests(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest]:
        in_flight = queries.InFlight(context.instance)
        for asset in assets:  # a run for each, so that a source that is down does not hold up the others
            if not in_flight.has(asset):
                yield dg.RunRequest(asset.to_user_string(), asset_selection=[asset], tags={queries.RECIPE: recipe.name})

    try:
        return dg.ScheduleDefinition(
            name=name,
            job=dg.define_asset_job(job_name, assets, **options),
            execution_fn=run_requests,
            cron_schedule=cron,
            execution_timezone=recipe.automation.timezone,
            default_status=dg.DefaultScheduleStatus.RUNNING if automation_is_on() else dg.DefaultScheduleStatus.STOPPED,
            description=description,
        )
    except dg.DagsterInvalidDefinitionError:
        raise UserError(
            f"{recipe.file}: '{section}.cron' cannot be {cron!r}. Write five fields, such as '0 2 * * *'."
        ) from None
