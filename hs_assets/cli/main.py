"""The commands. Each imports what it needs when it runs, so that `--help` and `status` start quickly."""

import json
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from hs_assets.cli.arguments import AsJson, RecipeFile, pipeline_of
from hs_assets.cli.text import printable
from hs_assets.errors import UserError

if TYPE_CHECKING:
    from hs_assets.pipeline import Pipeline

QUIET_LIBRARIES = {
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
}

app = typer.Typer(
    help="From conversations to a trained speculative-decoding draft.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Stage = Literal["conversations", "answers", "tokens", "states", "draft", "evaluation", "release"]


@app.command()
def run(
    recipe: RecipeFile,
    until: Annotated[Stage | None, typer.Option(help="The last stage. Default: all.")] = None,
    trial: Annotated[bool, typer.Option("--trial", help="Take a few dozen rows through, in a place apart.")] = False,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Take every Nth chunk, as task I of N.")] = None,
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Train on all rows anew, and forget removed ones.")
    ] = False,
) -> None:
    """Compute what is missing. The same command resumes."""
    from hs_assets.pipeline import STAGES

    pipeline, last = pipeline_of(recipe, from_scratch), until or STAGES[-1]
    if shard is not None and trial:
        raise UserError("A trial is too small to share out. Leave out --shard or --trial.")
    if shard is not None:
        return _run_shard(pipeline, last, shard)
    if not trial:
        return _run(pipeline, last)
    from hs_assets.cli.trial import trial_of

    with trial_of(pipeline) as small:
        _run(small, last)
    print(f"\nThe trial passed. It says that the recipe works as far as its {last}, not how good its draft will be.")


def _run_shard(pipeline: "Pipeline", until: str, shard: str) -> None:
    from hs_assets.cli.display import display
    from hs_assets.defs.shard import parse_shard, run_shard

    with display() as progress:
        count = run_shard(pipeline, until, *parse_shard(shard), progress)
    print(f"Shard {shard} is done: {count:,} chunks. `hs-assets run` adopts them.")


def _run(pipeline: "Pipeline", until: str) -> None:
    from sqlalchemy.exc import DatabaseError

    from hs_assets.cli import report
    from hs_assets.cli.display import display
    from hs_assets.defs import local
    from hs_assets.defs.instance import dagster_home
    from hs_assets.pipeline import CHUNKED
    from hs_assets.status import status

    try:
        with display() as progress:
            runs = local.run(pipeline, until, progress)
    except local.INTERRUPTS:
        print("Stopped. Committed work is kept, and the same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None
    except DatabaseError as error:
        raise UserError(
            f"Dagster's database cannot be used: {error.orig}. If it is damaged, delete {dagster_home()} and run "
            "again: it is rebuilt from the store, and nothing is recomputed."
        ) from None
    if not runs:
        print("Nothing to do: everything is up to date.")
    state = status(pipeline)
    report.print_rows(state["rows"])
    if until not in CHUNKED:
        if lost := pipeline.versions()[-1].inputs.draft(pipeline.store).losses():
            raise lost[0]
        report.print_draft(state["drafts"][-1])


@app.command()
def plan(recipe: RecipeFile, as_json: AsJson = False) -> None:
    """Estimate tokens, bytes, memory and time, before anything is spent."""
    pipeline = pipeline_of(recipe)
    from hs_assets.cli.display import display
    from hs_assets.cli.plan import print_plan
    from hs_assets.planning.plan import plan

    with display() as progress:
        planned = plan(pipeline, progress)
    if as_json:
        print(json.dumps(planned, indent=2))
    else:
        print_plan(planned)


@app.command()
def evaluate(
    recipe: RecipeFile,
    draft: Annotated[str, typer.Option(metavar="PATH", help="A draft's folder, in vLLM's or speculators' format.")],
    as_json: AsJson = False,
) -> None:
    """Score anyone's draft on the recipe's target and prompts. No version is made or released."""
    pipeline, folder = pipeline_of(recipe), Path(draft).expanduser().absolute()
    if not os.path.isdir(folder):
        raise UserError(f"--draft {draft} is not a folder. Give a local one: `hf download` fetches one from the hub.")
    from hs_assets.cli import report
    from hs_assets.cli.display import display
    from hs_assets.conversations.ingest import ingest
    from hs_assets.stages import Worker

    with display() as progress:
        pipeline.read_prompts()
        for source in () if pipeline.prompts else pipeline.sources:
            ingest(source, pipeline.store, progress)
        measured = Worker(progress).measure(pipeline, pipeline.inputs(), folder, pipeline.serves())
    found = measured.describe(pipeline.recipe, pipeline.target, str(folder))
    if as_json:
        print(json.dumps({"path": str(folder), **found}, indent=2))
    else:
        print(printable(f"Draft {folder}" + ("" if found["served"] else " (not run in vLLM)")))
        report.print_evaluation(found)
    if measured.problems:
        raise UserError(f"The draft failed its evaluation. {' '.join(measured.problems)}")


@app.command()
def status(recipe: RecipeFile, as_json: AsJson = False) -> None:
    """Show progress, the fate of every row, sizes and drafts."""
    from hs_assets.cli import report
    from hs_assets.status import status

    state = status(pipeline_of(recipe))
    if as_json:
        print(json.dumps(state, indent=2))
        return
    report.print_rows(state["rows"])
    report.print_stages(state["stages"])
    for draft in state["drafts"]:
        report.print_draft(draft)
    for trouble in state["given_up"]:
        print(printable(f"\n{trouble['message']}"))


@app.command()
def show(
    recipe: RecipeFile,
    what: Literal["conversations", "answers", "tokens"],
    limit: Annotated[int | None, typer.Option(min=1, help="How many. Default: 5, or all with --json.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show rows as they are read or as the target answered them, or samples with their trained tokens in colour."""
    from hs_assets.cli.show import show_answers, show_conversations, show_tokens

    display = {"conversations": show_conversations, "answers": show_answers, "tokens": show_tokens}[what]
    display(pipeline_of(recipe), limit or (None if as_json else 5), as_json)


@app.command()
def export(
    recipe: RecipeFile,
    format: Annotated[Literal["modelopt", "specforge", "speculators"], typer.Option(help="Whose format.")],
    out: Annotated[Path, typer.Option(help="The folder to write to.")],
) -> None:
    """Write the stored states in another trainer's format."""
    pipeline = pipeline_of(recipe)
    pipeline.read_prompts()
    by_source = [pipeline.pinned_chunks(source) for source in pipeline.sources]
    chunks = [chunk for own in by_source for chunk in own]
    if not all(by_source) or not all(pipeline.artifact("states", chunk.digest).committed() for chunk in chunks):
        raise UserError(f"The states are not all there yet. First run: hs-assets run {recipe} --until states")
    from hs_assets.cli.display import display
    from hs_assets.conversations.ingest import current_snapshot
    from hs_assets.states.export import export

    stale = []
    for source in pipeline.sources:
        with suppress(UserError):  # states can be exported where their source is out of reach
            stale += [] if current_snapshot(source, pipeline.store) else [source.label]
    if stale:
        raise UserError(f"Dataset '{stale[0]}' has changed. First run: hs-assets run {recipe} --until states")

    with display() as progress:
        count = export(format, pipeline.store, pipeline.states, pipeline.target, chunks, out, progress)
    print(printable(f"{count:,} samples in {out}"))


@app.command()
def ui(
    port: Annotated[int, typer.Option(min=1, max=65535)] = 3000,
    automate: Annotated[bool, typer.Option("--automate", help="Switch the sensor and the schedules on.")] = False,
) -> None:
    """Start Dagster's UI and daemon on loopback, for the recipes in HS_ASSETS_RECIPES."""
    from hs_assets.defs.ui import serve

    serve(port, automate)


def main() -> None:
    for name, value in QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    try:
        app()
    except UserError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(1)
