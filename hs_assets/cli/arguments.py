"""What several commands take. `--help` imports this, so it imports the pipeline only when one is asked for."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from hs_assets.pipeline.pipeline import Pipeline

RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe's YAML file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON.")]


def pipeline_of(recipe: Path, from_scratch: bool = False) -> "Pipeline":
    from hs_assets.pipeline.pipeline import Pipeline
    from hs_assets.recipe import load_recipe

    return Pipeline(load_recipe(recipe), from_scratch=from_scratch)


def query_of(recipe: Path) -> "Pipeline":
    """Return the pipeline for a command that changes nothing."""
    from hs_assets.pipeline.pipeline import Pipeline
    from hs_assets.recipe import load_recipe
    from hs_assets.store.read_only import ReadOnlyStore

    return Pipeline(load_recipe(recipe), ReadOnlyStore())
