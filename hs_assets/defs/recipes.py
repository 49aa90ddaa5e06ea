"""Definitions for a folder of recipes."""

import logging
from pathlib import Path
from typing import Any

import dagster as dg

from hs_assets.defs import keys
from hs_assets.defs.assets import build_assets, worker_resource
from hs_assets.defs.automation.prepare import prepare_job
from hs_assets.defs.automation.schedule import nightly_schedule
from hs_assets.defs.automation.sensors import reap_sensor, reconcile_sensor, releases_sensor
from hs_assets.defs.k8s import executor as executors
from hs_assets.pipeline.pipeline import sources_of
from hs_assets.recipe import Recipe, load_recipe
from hs_assets.utils.errors import UserError


def definitions_for(folder: Path) -> dg.Definitions:
    """A broken recipe is reported and left out, so that it does not take the others down."""
    folder = folder.absolute()
    loaded, schedules = _listing(folder), []
    recipes: dict[str, Recipe] = {}
    problems: dict[str, str] = {}
    for name in loaded:
        try:
            recipe = load_recipe(folder / name)
            sources_of(recipe)
            schedule = nightly_schedule(recipe)
            if (twin := recipes.setdefault(recipe.name, recipe)) is not recipe:
                raise UserError(f"{recipe.file} has the same name as {twin.file}. Give one a name of its own.")
            schedules += [schedule] if schedule else []
        except UserError as error:
            logging.getLogger("hs_assets").error("Recipe left out: %s", error)
            problems[name] = str(error)
    usable = keys.with_variants(list(recipes.values()))
    assets = build_assets(usable)
    jobs = [*map(_job, assets), *map(prepare_job, usable)]

    def changed() -> set[str]:
        return {name for name, _ in loaded.items() ^ _listing(folder).items()}

    return dg.Definitions(
        assets,
        schedules,
        [reconcile_sensor(usable, problems, jobs, changed), releases_sensor(usable), reap_sensor()],
        resources=worker_resource(),
        executor=executors.executor,
        metadata=problems,
    )


def _listing(folder: Path) -> dict[str, object]:
    """Each recipe file, with what changes when it does."""
    listing: dict[str, object] = {}
    for file in sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() in (".yaml", ".yml")):
        try:
            stat = file.stat()
            listing[file.name] = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        except OSError:
            listing[file.name] = None
    return listing


def _job(asset: dg.AssetsDefinition) -> Any:
    """What the sensor launches."""
    options = executors.job_options(asset.key.path[-1], asset.op.tags)
    return dg.define_asset_job(keys.job_name(asset.key), [asset.key], **options)
