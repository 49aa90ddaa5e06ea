"""`hs-assets run`: a whole recipe, a trial of it, or one task of a job array."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hs_assets.cli.arguments import RecipeFile, open_pipeline
from hs_assets.cli.text import counted
from hs_assets.utils.errors import UserError

if TYPE_CHECKING:
    from hs_assets.pipeline.pipeline import Pipeline


def run(
    recipe: RecipeFile,
    until: Annotated[
        str | None, typer.Option(metavar="STAGE", help="Stop after this stage, such as tokens, states or draft.")
    ] = None,
    trial: Annotated[
        bool, typer.Option("--trial", help="Test the recipe on a few dozen rows, in a scratch store.")
    ] = False,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Compute every Nth chunk, as task I of a job array of N.")
    ] = None,
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Train on all rows with no warm start from the released draft.")
    ] = False,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="Take over the recipe's name, after a lost home or a moved file.")
    ] = False,
) -> None:
    """Compute whatever the recipe is missing. Run it again to resume."""
    from hs_assets.stages.table import stages_until
    from hs_assets.tools.gc_roots import take_name
    from hs_assets.tools.preflight import check_machine

    stages = stages_until(until)
    if trial and shard is not None:
        raise UserError("A trial is too small to split into shards. Leave out --shard or --trial.")
    if trial and adopt:
        raise UserError("A trial takes no name. Leave out --adopt or --trial.")
    pipeline = open_pipeline(recipe, from_scratch)
    if trial:
        _run_trial(pipeline, stages)
        return
    if not adopt:
        pipeline.identity.require_name()
    check_machine(pipeline, stages)
    take_name(pipeline, adopt)
    if shard is None:
        _run_and_summarize(pipeline, stages[-1])
    else:
        _run_shard(pipeline, stages[-1], shard)


def _run_trial(pipeline: "Pipeline", stages: tuple[str, ...]) -> None:
    from hs_assets.defs.keys import recipe_name
    from hs_assets.tools.preflight import check_machine
    from hs_assets.tools.trial import trial_of

    with trial_of(pipeline, recipe_name(pipeline.recipe)) as trial:
        check_machine(trial.pipeline, stages)
        _run_and_summarize(trial.pipeline, stages[-1], trial.home)
    print(f"\nThe trial passed. It shows that the recipe works up to `{stages[-1]}`, not how good its draft will be.")


def _run_shard(pipeline: "Pipeline", until: str, shard: str) -> None:
    from hs_assets.cli.display import display
    from hs_assets.tools.job_array import parse_shard, run_shard

    with display() as progress:
        count = run_shard(pipeline, until, *parse_shard(shard), progress)
    print(f"Shard {shard} is done: {counted(count, 'chunks')}. The next `hs-assets run` uses them.")


def _run_and_summarize(pipeline: "Pipeline", until: str, home: Path | None = None) -> None:
    from hs_assets.cli import summary
    from hs_assets.cli.display import display
    from hs_assets.cli.notes import print_notes
    from hs_assets.defs.local import run as local
    from hs_assets.stages.table import VERSIONED_NAMES
    from hs_assets.tools.status import status

    try:
        with display() as progress:
            runs = local.run(pipeline, until, progress, home)
    except local.INTERRUPTS:
        raise KeyboardInterrupt from None
    if not runs:
        print("Nothing to do: everything is up to date.")
    state = status(pipeline.reopened())  # the target may have changed during the run
    summary.print_rows(state["rows"])
    if until in VERSIONED_NAMES:
        for draft in state["drafts"]:
            if draft["released"] or draft is state["drafts"][-1]:
                summary.print_draft(draft)
    print_notes(state)
