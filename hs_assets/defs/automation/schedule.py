"""The nightly refresh. It only ingests: the sensor takes what is new from there to a draft."""

from collections.abc import Iterator

import dagster as dg

from hs_assets.defs import keys, queries
from hs_assets.defs.automation.sensors import automation_is_on
from hs_assets.defs.k8s import executor
from hs_assets.defs.k8s.config import op_tags
from hs_assets.pipeline.pipeline import sources_of
from hs_assets.recipe import Recipe
from hs_assets.utils.errors import UserError


def nightly_schedule(recipe: Recipe) -> dg.ScheduleDefinition | None:
    """Return the recipe's schedule, or None if it has none. Raises `UserError` for a bad `automation.cron`."""
    settings = recipe.automation
    name = keys.recipe_name(recipe)
    if not settings.enabled or not settings.cron:
        return None
    sources = [keys.asset_key(keys.SOURCE, recipe, source) for source in sources_of(recipe)]
    options = executor.job_options(keys.SOURCE, op_tags(recipe, keys.SOURCE))

    def nightly(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest]:
        in_flight = queries.InFlight(context.instance)
        for asset in sources:  # a run for each, so that a source that is down does not hold up the others
            if not in_flight.has(asset):
                yield dg.RunRequest(asset.to_user_string(), asset_selection=[asset], tags={queries.RECIPE: recipe.name})

    try:
        return dg.ScheduleDefinition(
            name=f"nightly_{name}",
            job=dg.define_asset_job(f"ingest_{name}", sources, **options),
            execution_fn=nightly,
            cron_schedule=settings.cron,
            execution_timezone=settings.timezone,
            default_status=dg.DefaultScheduleStatus.RUNNING if automation_is_on() else dg.DefaultScheduleStatus.STOPPED,
            description="Reads what is new in the recipe's datasets. The sensor does the rest.",
        )
    except dg.DagsterInvalidDefinitionError:
        raise UserError(
            f"{recipe.file}: 'automation.cron' cannot be {settings.cron!r}. Write five fields, such as '0 2 * * *'."
        ) from None
