"""The arguments that several commands share. `--help` imports this module, so the pipeline is imported lazily."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from hs_assets.pipeline.pipeline import Pipeline

RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="The recipe's YAML file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]


def open_pipeline(recipe: Path, from_scratch: bool = False) -> "Pipeline":
    """Return the recipe's pipeline, for a command that may write to the store."""
    from hs_assets.pipeline.pipeline import Pipeline
    from hs_assets.recipe import load_recipe
    from hs_assets.store.store import Store

    return Pipeline(load_recipe(recipe), Store(), from_scratch=from_scratch)


def read_only_pipeline(recipe: Path) -> "Pipeline":
    """Return the recipe's pipeline, for a command that changes nothing."""
    from hs_assets.pipeline.pipeline import Pipeline
    from hs_assets.recipe import load_recipe
    from hs_assets.store.read_only import ReadOnlyStore

    return Pipeline(load_recipe(recipe), ReadOnlyStore())
