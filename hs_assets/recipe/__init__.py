"""The recipe, a YAML file that holds all of a draft's configuration."""

from hs_assets.recipe.loading import load_recipe, recipes_folder
from hs_assets.recipe.settings import Recipe

__all__ = ["Recipe", "load_recipe", "recipes_folder"]
