"""`hs-assets release`, `rollback` and `report`."""

import os
import sys
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hs_assets.cli.arguments import RecipeFile, open_pipeline, read_only_pipeline
from hs_assets.cli.text import printable
from hs_assets.utils.errors import UserError
from hs_assets.utils.output import output_file, output_path
from hs_assets.utils.secrets import redact

if TYPE_CHECKING:
    from hs_assets.pipeline.pipeline import Pipeline
    from hs_assets.registry.versions import Version


def release(
    recipe: Annotated[
        Path, typer.Argument(metavar="RECIPE", help="The recipe's YAML file or, without --set, its name in the store.")
    ],
    version: Annotated[
        str | None, typer.Option("--set", metavar="VERSION", help="Release this version, even if the gate refused it.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep a checked copy of the released draft in this folder.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep running, and update --out at each release.")] = False,
) -> None:
    """Print the released draft's folder, or copy the draft to where servers load it."""
    if watch and not out:
        raise UserError("--watch needs --out DIR, the folder to keep up to date.")
    folder = None if out is None else output_path(out).absolute()
    if version is not None:
        if folder:  # refuse a bad --out before the release changes
            from hs_assets.release.delivery import prepare_folder

            prepare_folder(folder)
        _set_release(recipe, version)
    if not folder:
        _print_released(recipe)
    elif watch:
        _watch(recipe, folder)
    else:
        _deliver(recipe, folder)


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
        str | None, typer.Option(metavar="FILE", help="Where to write it. Default: ./RECIPE-VERSION.html.")
    ] = None,
    index: Annotated[bool, typer.Option("--index", help="Write the list of versions and production's chart.")] = False,
) -> None:
    """Write a version's report as one HTML page."""
    from hs_assets.release.documents import render_page
    from hs_assets.release.findings import template_context
    from hs_assets.release.index import render_index

    if index and version:
        raise UserError(f"--index lists every version. Leave out either it or {version}.")
    pipeline = read_only_pipeline(recipe)
    if index:
        name, html = "index", render_index(pipeline.releases(), with_links=False)
    else:
        chosen = _trained_version(pipeline, version)
        name, html = chosen.name, render_page("report", template_context(pipeline, chosen))
    default_name = f"{pipeline.recipe.name}-{name}.html"
    file = (Path(default_name) if out is None else output_file(out, default_name)).absolute()
    try:
        if _holds_something_else(file):
            raise UserError(f"{file} exists, and is no HTML page. Give another --out.")
        file.write_text(html, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Give another --out.") from None
    print(printable(file.as_uri()))


def _holds_something_else(file: Path) -> bool:
    """Return whether the file exists, is not empty, and is no HTML page by its name or by its start."""
    if not os.path.isfile(file) or file.suffix.lower() in (".html", ".htm"):
        return False
    with open(file, "rb") as stream:
        start = stream.read(100).lstrip().lower()
    return bool(start) and not start.startswith(b"<!doctype html")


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
    from hs_assets.release.webhook import send_events

    pipeline = open_pipeline(recipe)
    pipeline.identity.refuse_namesake()
    before = pipeline.releases().pointer
    try:
        set_release(pipeline, version)
    finally:  # the release has changed even if the push to the hub then failed
        # This is said before anything slow, or someone who stops the command would roll back a second time.
        if (pointer := pipeline.releases().pointer) != before:
            _say(f"{pointer.released} is released. {pointer.why}")
        from hs_assets.defs.local.sync import sync_release

        sync_release(pipeline)
        if warning := send_events(pipeline):
            _say(warning)


def _print_released(recipe: Path) -> None:
    from hs_assets.release.delivery import open_releases
    from hs_assets.release.gate import released_folder

    print(released_folder(open_releases(recipe, _say)))


def _deliver(recipe: Path, folder: Path) -> None:
    from hs_assets.release.delivery import deliver, open_releases

    delivered = deliver(open_releases(recipe, _say), folder)
    _say(f"{folder} holds {delivered.version}.")
    print(folder)


def _watch(recipe: Path, folder: Path) -> None:
    """Follow the releases until SIGTERM or Ctrl-C. A lasting error is said once, and the folder keeps its draft."""
    from hs_assets.recipe.automation import tick_seconds
    from hs_assets.release.delivery import follow, open_releases
    from hs_assets.utils.signals import on_sigterm

    last_message = None
    warn_once = cache(_say)  # while an error lasts, the recipe is opened at every look
    with on_sigterm(sys.exit):
        for outcome in follow(lambda: open_releases(recipe, warn_once), folder, tick_seconds()):
            if isinstance(outcome, UserError):
                message = f"{outcome} {folder} is left as it is. Trying again."
            else:
                message = f"{folder} holds {outcome.version}."
                warn_once.cache_clear()
            if message != last_message:
                _say(message)
            last_message = message


def _say(message: str) -> None:
    print(printable(redact(message)), file=sys.stderr, flush=True)
