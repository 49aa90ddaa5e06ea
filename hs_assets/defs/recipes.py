"""The Dagster definitions for a folder of recipes."""

import logging
from pathlib import Path
from typing import Any

import dagster as dg

from hs_assets.defs import keys
from hs_assets.defs.assets import build_assets
from hs_assets.defs.automation.pin import pin_job
from hs_assets.defs.automation.schedule import schedules_of
from hs_assets.defs.automation.sensors import reap_sensor, reconcile_sensor, releases_sensor
from hs_assets.defs.k8s import executor as executors
from hs_assets.defs.resources import build_resources
from hs_assets.pipeline.pipeline import sources_of
from hs_assets.recipe import Recipe, load_recipe
from hs_assets.release.documents import escape_markdown
from hs_assets.utils.errors import UserError
from hs_assets.utils.secrets import redact


def definitions_for(folder: Path) -> dg.Definitions:
    """Return the assets, jobs, schedules and sensors of the recipes in a folder.

    A broken recipe does not take the others down. It becomes one asset in the graph, which shows its error.
    """
    folder = folder.absolute()
    listing = _listing(folder)
    loaded, schedules, problems = _load([folder / name for name in listing])
    recipes = keys.with_variants(loaded)
    assets = build_assets(recipes)
    resources = build_resources()
    jobs = [*map(_asset_job, assets), *(pin_job(recipe, resources) for recipe in recipes)]

    def changed_files() -> set[str]:
        return {name for name, _ in listing.items() ^ _listing(folder).items()}

    return dg.Definitions(
        [*assets, *(_broken_recipe(name, problem) for name, problem in problems.items())],
        schedules,
        [reconcile_sensor(recipes, problems, jobs, changed_files), releases_sensor(recipes), reap_sensor()],
        resources=resources,
        executor=executors.executor,
        metadata=problems,
    )


def _load(files: list[Path]) -> tuple[list[Recipe], list[dg.ScheduleDefinition], dict[str, str]]:
    """Return the sound recipes, their schedules, and the error of each broken one by its file's name."""
    recipes: dict[str, Recipe] = {}
    schedules = []
    problems = {}
    for file in files:
        try:
            recipe = load_recipe(file)
            sources_of(recipe)
            recipe_schedules = schedules_of(recipe)
            if recipe.name in recipes:
                other = recipes[recipe.name].file
                raise UserError(f"{recipe.file} has the same name as {other}. Give one a name of its own.")
        except UserError as error:
            problems[file.name] = redact(str(error))
            logging.getLogger("hs_assets").error("Recipe left out: %s", problems[file.name])
            continue
        recipes[recipe.name] = recipe
        schedules += recipe_schedules
    return list(recipes.values()), schedules, problems


def _broken_recipe(file_name: str, problem: str) -> dg.AssetSpec:
    """Return an asset that only shows a recipe's error. It cannot be materialized, so it fails no other's launch."""
    return dg.AssetSpec(
        keys.broken_recipe_key(file_name),
        description=f"{escape_markdown(problem)}\n\nFix the file, then press Reload definitions.",
        group_name=keys.BROKEN_RECIPES,
        kinds={"yaml"},
    )


def _listing(folder: Path) -> dict[str, object]:
    """Return the name of each recipe file, with a value that changes when the file does."""
    listing: dict[str, object] = {}
    for file in sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() in (".yaml", ".yml")):
        try:
            stat = file.stat()
            listing[file.name] = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        except OSError:
            listing[file.name] = None
    return listing


def _asset_job(asset: dg.AssetsDefinition) -> Any:
    """Return the job of one asset, which the sensor and the `version` step launch."""
    options = executors.job_options(asset.key.path[-1], asset.op.tags)
    return dg.define_asset_job(keys.job_name(asset.key), [asset.key], **options)
