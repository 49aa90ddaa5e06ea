"""Definitions for a folder of recipes."""

import logging
from pathlib import Path

import dagster as dg

from hs_assets.defs.assets import build_assets, worker_resource
from hs_assets.errors import UserError
from hs_assets.pipeline import sources_of
from hs_assets.recipe import Recipe, load_recipe


def definitions_for(folder: Path) -> dg.Definitions:
    """A broken recipe is reported and left out, so that it does not take the others down."""
    recipes: dict[str, Recipe] = {}
    problems: dict[str, str] = {}
    for file in sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() in (".yaml", ".yml")):
        try:
            recipe = load_recipe(file)
            sources_of(recipe)
            if (twin := recipes.setdefault(recipe.name, recipe)) is not recipe:
                raise UserError(f"{file} has the same name as {twin.file}. Rename one.")
        except UserError as error:
            logging.getLogger("hs_assets").error("Recipe left out: %s", error)
            problems[file.name] = str(error)
    return dg.Definitions(build_assets(recipes.values()), resources=worker_resource(), metadata=problems)
