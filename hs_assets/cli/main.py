"""The commands. Each imports what it needs when it runs, so that `--help` and `status` start quickly."""

import json
import os
import shlex
import sys
import warnings
from pathlib import Path
from typing import Annotated, Literal

import typer

from hs_assets.cli import release
from hs_assets.cli.arguments import AsJson, RecipeFile, open_pipeline, read_only_pipeline
from hs_assets.cli.compare import compare
from hs_assets.cli.gc import gc
from hs_assets.cli.init import init, schema
from hs_assets.cli.run import run
from hs_assets.cli.text import counted, printable
from hs_assets.cli.verify import verify
from hs_assets.utils.errors import UserError
from hs_assets.utils.garbage_collection import collect_less_often
from hs_assets.utils.output import output_path

INTERRUPTED = 130  # what Typer exits with on Ctrl-C
QUIET_LIBRARIES = {
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
}

app = typer.Typer(
    help="Train a speculative-decoding draft model from conversations.",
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
    """Estimate a run's tokens, disk space, memory and time."""
    pipeline = open_pipeline(recipe)
    from hs_assets.cli.display import display
    from hs_assets.cli.plan import print_plan
    from hs_assets.tools.estimate import plan

    with display() as progress:
        estimate = plan(pipeline, progress)
    if as_json:
        print(json.dumps(estimate, indent=2))
    else:
        print_plan(estimate, pipeline.recipe)


@app.command()
def evaluate(
    recipe: RecipeFile,
    draft: Annotated[str, typer.Option(metavar="PATH", help="The draft's folder, in vLLM's or speculators' format.")],
    as_json: AsJson = False,
) -> None:
    """Evaluate any draft on the recipe's target and prompts. Nothing is released."""
    pipeline = open_pipeline(recipe)
    folder = Path(os.path.expanduser(draft)).absolute()
    if not os.path.isdir(folder):
        raise UserError(
            f"--draft {draft} is not a folder. `hs-assets status` lists the recipe's drafts, "
            "and `hf download` fetches one from the hub."
        )
    from hs_assets.cli import summary
    from hs_assets.cli.display import display
    from hs_assets.tools.evaluate import evaluate_folder

    with display() as progress:
        report = evaluate_folder(pipeline, folder, progress)
    metrics = report.describe(pipeline.recipe, pipeline.target, str(folder))
    if as_json:
        print(json.dumps({"path": str(folder), **metrics}, indent=2))
    else:
        print(printable(f"Draft {folder}" + ("" if metrics["served"] else " (not run in vLLM)")))
        summary.print_evaluation(metrics)
        summary.print_serving_commands(metrics)
    if report.problems:
        raise UserError(f"The draft failed its evaluation. {' '.join(report.problems)}")


@app.command()
def status(recipe: RecipeFile, as_json: AsJson = False) -> None:
    """Show progress, kept and dropped rows, and drafts."""
    from hs_assets.cli.notes import print_notes
    from hs_assets.cli.summary import print_status
    from hs_assets.tools.status import status

    state = status(read_only_pipeline(recipe))
    if as_json:
        print(json.dumps(state, indent=2))
    else:
        print_status(state)
        print_notes(state)


@app.command()
def show(
    recipe: RecipeFile,
    what: Literal["conversations", "answers", "tokens"],
    limit: Annotated[int | None, typer.Option(min=1, help="How many to show. Default: 5, or all with --json.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show conversations, the target's answers, or training tokens."""
    from hs_assets.cli.show import show_answers, show_conversations, show_tokens

    print_rows = {"conversations": show_conversations, "answers": show_answers, "tokens": show_tokens}[what]
    print_rows(read_only_pipeline(recipe), limit or (None if as_json else 5), as_json)


@app.command()
def export(
    recipe: RecipeFile,
    format: Annotated[Literal["modelopt", "specforge", "speculators"], typer.Option(help="The trainer to export for.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write to.")],
) -> None:
    """Write the stored hidden states in another trainer's format."""
    from hs_assets.cli.display import display
    from hs_assets.tools.stored_states import export_states

    folder = output_path(out)
    with display() as progress:
        count = export_states(read_only_pipeline(recipe), format, folder, progress)
    print(printable(f"{counted(count, 'samples')} in {out}"))


@app.command()
def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 3000,
    automate: Annotated[bool, typer.Option("--automate", help="Turn on the sensor and the schedules.")] = False,
) -> None:
    """Start Dagster's UI and daemon on localhost. It serves the recipes in HS_ASSETS_RECIPES."""
    from hs_assets.defs.local.ui import serve

    serve(port, automate)


for command in (compare, release.release, release.rollback, release.report, verify, gc, schema):
    app.command()(command)


def main() -> None:
    """Run the command line. A UserError or Ctrl-C ends it with a message and no traceback."""
    sys.unraisablehook = _report_unless_interrupt
    collect_less_often()
    try:
        _run_command()
    except KeyboardInterrupt:  # a second Ctrl-C, while the first is being handled
        sys.exit(INTERRUPTED)


def _report_unless_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Report an error in a finalizer or in Python's shutdown, unless it is a Ctrl-C, or Dagster's form of one."""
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
            print(printable(_stop_message(sys.argv[1:])), file=sys.stderr)
        raise


def _stop_message(arguments: list[str]) -> str:
    if arguments[:1] not in (["run"], ["export"]) or "--trial" in arguments:
        return "Stopped."
    return f"Stopped. Committed work is kept, and the same command resumes: {shlex.join(['hs-assets', *arguments])}"
