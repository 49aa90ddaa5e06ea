"""`hs-assets release`, `rollback` and `report`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hs_assets.cli.arguments import RecipeFile, open_pipeline, read_only_pipeline
from hs_assets.cli.text import printable
from hs_assets.utils.errors import UserError

if TYPE_CHECKING:
    from hs_assets.pipeline.pipeline import Pipeline
    from hs_assets.registry.versions import Version


def release(
    recipe: RecipeFile,
    version: Annotated[
        str | None, typer.Option("--set", metavar="VERSION", help="Release this version, even if the gate refused it.")
    ] = None,
) -> None:
    """Print the released draft's folder, for servers to load."""
    if version is not None:
        _set_release(recipe, version)
    _print_released(recipe)


def rollback(recipe: RecipeFile) -> None:
    """Return to the previously released draft, and print its folder."""
    _set_release(recipe, None)
    _print_released(recipe)


def report(
    recipe: RecipeFile,
    version: Annotated[
        str | None, typer.Argument(metavar="[VERSION]", help="The version to report on. Default: the newest.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The file to write. Default: ./RECIPE-VERSION.html.")
    ] = None,
) -> None:
    """Write a version's report as one HTML page."""
    from hs_assets.release.documents import render_report
    from hs_assets.release.findings import template_context

    pipeline = read_only_pipeline(recipe)
    chosen = _trained_version(pipeline, version)
    file = (out or Path(f"{pipeline.recipe.name}-{chosen.name}.html")).expanduser().absolute()
    html = render_report(template_context(pipeline, chosen))
    try:
        file.write_text(html, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Give another --out.") from None
    print(printable(file.as_uri()))


def _trained_version(pipeline: "Pipeline", name: str | None) -> "Version":
    """Return the version of that name, or else the newest whose draft is in the store."""
    from hs_assets.registry.warm_start import find_version

    versions = pipeline.versions()
    candidates = versions if name is None else [find_version(name, versions)]
    for version in reversed(candidates):
        if version.inputs.draft(pipeline.store).committed():
            return version
    raise UserError(f"The store holds no draft of {name or pipeline.recipe.name}. `hs-assets run` makes one.")


def _set_release(recipe: Path, version: str | None) -> None:
    """Release the version, or roll back if it is None."""
    from hs_assets.release.gate import set_release

    pipeline = open_pipeline(recipe)
    pipeline.identity.refuse_namesake()
    try:
        pointer = set_release(pipeline, version)
    finally:  # the release has changed even if the push to the hub then failed
        from hs_assets.defs.local.sync import sync_release

        sync_release(pipeline)
    print(f"{pointer.released} is released. {pointer.why}", file=sys.stderr)


def _print_released(recipe: Path) -> None:
    from hs_assets.cli.notes import WEIGHTS_NOTES
    from hs_assets.pipeline.drafts import ANOTHER_TARGET, EARLIER_WEIGHTS, released_for
    from hs_assets.release.gate import released_folder

    pipeline = read_only_pipeline(recipe)
    folder = released_folder(pipeline)
    weights = released_for(pipeline)
    if weights == ANOTHER_TARGET:
        raise UserError(
            f"{recipe}: {WEIGHTS_NOTES[weights]} Run the recipe to get a draft for its target, or choose a version "
            "that fits with `--set VERSION`. A recipe that names the earlier target still gets the released draft."
        )
    if weights == EARLIER_WEIGHTS:
        print(WEIGHTS_NOTES[weights], file=sys.stderr)
    print(folder)
