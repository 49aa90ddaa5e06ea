"""Runs a draft method's check of a recipe, before any states are captured."""

from pkgutil import resolve_name

from hs_assets.recipe import Recipe
from hs_assets.target.pin import Target


def check_method(recipe: Recipe, target: Target) -> None:
    """Raise `UserError` if the recipe's draft method knows that it cannot be trained or served for this target."""
    check = recipe.draft.method.recipe_check
    if check:
        resolve_name(check)(recipe, target)
