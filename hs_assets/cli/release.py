"""The commands about released drafts."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hs_assets.cli.arguments import RecipeFile, pipeline_of, query_of
from hs_assets.cli.text import printable
from hs_assets.utils.errors import UserError

if TYPE_CHECKING:
    from hs_assets.pipeline.pipeline import Pipeline


def release(
    recipe: RecipeFile,
    version: Annotated[
        str | None, typer.Option("--set", metavar="VERSION", help="First release this one, whatever the gate said.")
    ] = None,
) -> None:
    """Print the folder that servers should load."""
    if version is not None:
        _move(recipe, version)
    _print_released(recipe)


def rollback(recipe: RecipeFile) -> None:
    """Release the draft before the released one, and print its folder."""
    _move(recipe, None)
    _print_released(recipe)


def _move(recipe: Path, version: str | None) -> None:
    """Release the version, or else the draft before the released one, and tell this home's Dagster if it has one."""
    from hs_assets.release.gate import set_release

    pipeline = pipeline_of(recipe)
    pipeline.identity.refuse_namesake()
    try:
        pointer = set_release(pipeline, version)
    finally:  # a push that failed comes after the release
        _tell_dagster(pipeline)
    print(f"{pointer.released} is released. {pointer.why}", file=sys.stderr)


def _tell_dagster(pipeline: "Pipeline") -> None:
    from hs_assets.defs.automation.release_events import report_release
    from hs_assets.defs.local.instance import has_local_database, local_instance, usable_database

    # A rollback must not fail for Dagster's sake: the sensor or the next run reports it.
    if has_local_database():
        with suppress(UserError), usable_database(), local_instance() as instance:
            report_release(pipeline, instance)


def _print_released(recipe: Path) -> None:
    from hs_assets.cli.notes import WEIGHTS
    from hs_assets.pipeline.drafts import ANOTHER_TARGET, EARLIER_WEIGHTS, released_for
    from hs_assets.release.gate import released_folder

    pipeline = query_of(recipe)
    folder, weights = released_folder(pipeline), released_for(pipeline)
    if weights == ANOTHER_TARGET:
        raise UserError(
            f"{recipe}: {WEIGHTS[weights]} Run the recipe to get a draft for its target, or choose a version that fits "
            "with `--set VERSION`. A recipe that names the earlier target still gets the released draft."
        )
    if weights == EARLIER_WEIGHTS:
        print(WEIGHTS[weights], file=sys.stderr)
    print(folder)


def report(
    recipe: RecipeFile,
    version: Annotated[str | None, typer.Argument(metavar="[VERSION]", help="Default: the newest.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: RECIPE-VERSION.html, here.")] = None,
) -> None:
    """Write a version's report as one HTML page."""
    from hs_assets.registry.warm_start import find_version
    from hs_assets.release.documents import render_report
    from hs_assets.release.findings import template_context

    pipeline = query_of(recipe)
    versions = pipeline.versions()
    wanted = versions if version is None else [find_version(version, versions)]
    if not (chosen := next((own for own in reversed(wanted) if own.inputs.draft(pipeline.store).committed()), None)):
        raise UserError(f"The store holds no draft of {version or pipeline.recipe.name}. `hs-assets run` makes one.")
    file = (out or Path(f"{pipeline.recipe.name}-{chosen.name}.html")).expanduser().absolute()
    text = render_report(template_context(pipeline, chosen))
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Give another --out.") from None
    print(printable(file.as_uri()))
