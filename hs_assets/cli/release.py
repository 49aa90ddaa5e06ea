"""The commands about released drafts."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from hs_assets.cli.arguments import RecipeFile, pipeline_of, query_of
from hs_assets.cli.text import printable
from hs_assets.errors import UserError


def release(
    recipe: RecipeFile,
    version: Annotated[
        str | None, typer.Option("--set", metavar="VERSION", help="First release this one, whatever the gate said.")
    ] = None,
) -> None:
    """Print the folder that servers should load."""
    from hs_assets.release.gate import move, released_folder

    pipeline = query_of(recipe) if version is None else pipeline_of(recipe)
    if version is not None:
        pointer = move(pipeline, version)
        print(f"{pointer.released} is released. {pointer.why}", file=sys.stderr)
    print(released_folder(pipeline))


def rollback(recipe: RecipeFile) -> None:
    """Release the draft before the released one, and print its folder."""
    from hs_assets.release.gate import move, released_folder

    pointer = move(pipeline := pipeline_of(recipe), None)
    print(f"{pointer.released} is released. {pointer.why}", file=sys.stderr)
    print(released_folder(pipeline))


def report(
    recipe: RecipeFile,
    version: Annotated[str | None, typer.Argument(metavar="[VERSION]", help="Default: the newest.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: RECIPE-VERSION.html, here.")] = None,
) -> None:
    """Write a version's report as one HTML page."""
    from hs_assets.release.documents import page
    from hs_assets.release.findings import facts_of
    from hs_assets.training.origin import find_version

    pipeline = query_of(recipe)
    versions = pipeline.versions()
    wanted = versions if version is None else [find_version(version, versions)]
    if not (chosen := next((own for own in reversed(wanted) if own.inputs.draft(pipeline.store).committed()), None)):
        raise UserError(f"The store holds no draft of {version or pipeline.recipe.name}. `hs-assets run` makes one.")
    file = (out or Path(f"{pipeline.recipe.name}-{chosen.name}.html")).expanduser().absolute()
    text = page(facts_of(pipeline, chosen))
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Give another --out.") from None
    print(printable(file.as_uri()))
