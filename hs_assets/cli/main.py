"""The commands. Each imports what it needs when it runs, so that `--help` and `status` start quickly."""

import json
import os
import shlex
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from hs_assets.cli import release
from hs_assets.cli.arguments import AsJson, RecipeFile, pipeline_of, query_of
from hs_assets.cli.gc import gc
from hs_assets.cli.init import init, schema
from hs_assets.cli.run import run
from hs_assets.cli.text import counted, printable
from hs_assets.cli.verify import verify
from hs_assets.utils.errors import UserError

INTERRUPTED = 130  # what Typer exits with on Ctrl-C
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
    context_settings={"max_content_width": 120},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"hs-assets {version('hs-assets')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None: ...


app.command()(init)
app.command()(run)


@app.command()
def plan(recipe: RecipeFile, as_json: AsJson = False) -> None:
    """Estimate tokens, bytes, memory and time."""
    pipeline = pipeline_of(recipe)
    from hs_assets.cli.display import display
    from hs_assets.cli.plan import print_plan
    from hs_assets.tools.estimate import plan

    with display() as progress:
        planned = plan(pipeline, progress)
    if as_json:
        print(json.dumps(planned, indent=2))
    else:
        print_plan(planned, pipeline.recipe)


@app.command()
def evaluate(
    recipe: RecipeFile,
    draft: Annotated[str, typer.Option(metavar="PATH", help="A draft's folder, in vLLM's or speculators' format.")],
    as_json: AsJson = False,
) -> None:
    """Score anyone's draft on the recipe's target and prompts. No version is made or released."""
    pipeline, folder = pipeline_of(recipe), Path(draft).expanduser().absolute()
    if not os.path.isdir(folder):
        raise UserError(
            f"--draft {draft} is not a folder. `hs-assets status` lists ours, and `hf download` gets others."
        )
    from hs_assets.cli import summary
    from hs_assets.cli.display import display
    from hs_assets.conversations.ingest import ingest
    from hs_assets.stages.worker import Worker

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
        summary.print_evaluation(found)
        summary.print_command(found)
    if measured.problems:
        raise UserError(f"The draft failed its evaluation. {' '.join(measured.problems)}")


@app.command()
def status(recipe: RecipeFile, as_json: AsJson = False) -> None:
    """Show progress, the fate of every row, sizes and drafts."""
    from hs_assets.cli.notes import print_notes
    from hs_assets.cli.summary import print_status
    from hs_assets.tools.status import status

    state = status(query_of(recipe))
    if as_json:
        print(json.dumps(state, indent=2))
    else:
        print_status(state)
        print_notes(state)


@app.command()
def show(
    recipe: RecipeFile,
    what: Literal["conversations", "answers", "tokens"],
    limit: Annotated[int | None, typer.Option(min=1, help="How many. Default: 5, or all with --json.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show rows, the target's answers, or the tokens to be trained."""
    from hs_assets.cli.show import show_answers, show_conversations, show_tokens

    display = {"conversations": show_conversations, "answers": show_answers, "tokens": show_tokens}[what]
    display(query_of(recipe), limit or (None if as_json else 5), as_json)


@app.command()
def export(
    recipe: RecipeFile,
    format: Annotated[Literal["modelopt", "specforge", "speculators"], typer.Option(help="Whose format.")],
    out: Annotated[Path, typer.Option(help="The folder to write to.")],
) -> None:
    """Write the stored states in another trainer's format."""
    from hs_assets.api import require_states

    require_states(pipeline := query_of(recipe))
    pipeline.read_prompts()
    chunks = [chunk for source in pipeline.sources for chunk in pipeline.pinned_chunks(source)]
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
    print(printable(f"{counted(count, 'samples')} in {out}"))


@app.command()
def ui(
    port: Annotated[int, typer.Option(min=1, max=65535)] = 3000,
    automate: Annotated[bool, typer.Option("--automate", help="Switch the sensor and the schedules on.")] = False,
) -> None:
    """Start Dagster's UI and daemon on loopback. It serves the recipes in HS_ASSETS_RECIPES."""
    from hs_assets.defs.local.ui import serve

    serve(port, automate)


for command in (release.release, release.rollback, release.report, verify, gc, schema):
    app.command()(command)


def main() -> None:
    sys.unraisablehook = _report_unless_interrupt
    try:
        _run_command()
    except KeyboardInterrupt:  # a second one, while the first is being answered
        sys.exit(INTERRUPTED)


def _report_unless_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Keep quiet about a Ctrl-C that lands in a finalizer or in Python's shutdown. Dagster has its own kind."""
    if issubclass(unraisable.exc_type, Exception):
        sys.__unraisablehook__(unraisable)


def _run_command() -> None:
    for name, value in QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    try:
        app()
    except UserError as error:
        from hs_assets.utils.secrets import redact

        print(printable(f"Error: {redact(str(error))}"), file=sys.stderr)
        sys.exit(1)
    except SystemExit as ended:
        if ended.code == INTERRUPTED:
            resumes = {"run", "export"} & set(sys.argv[1:2]) and "--trial" not in sys.argv
            how = f" Committed work is kept, and the same command resumes: {shlex.join(['hs-assets', *sys.argv[1:]])}"
            print(printable(f"Stopped.{how if resumes else ''}"), file=sys.stderr)
        raise
