"""`hs-assets run`: a whole recipe, a trial of it, or one task of a job array."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from hs_assets.cli.arguments import RecipeFile, pipeline_of
from hs_assets.cli.text import counted
from hs_assets.utils.errors import UserError

if TYPE_CHECKING:
    from hs_assets.pipeline.pipeline import Pipeline

Stage = Literal["conversations", "answers", "tokens", "states", "draft", "evaluation", "release"]


def run(
    recipe: RecipeFile,
    until: Annotated[Stage | None, typer.Option(help="The last stage. Default: all.")] = None,
    trial: Annotated[bool, typer.Option("--trial", help="Take a few dozen rows through, in a place apart.")] = False,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Take every Nth chunk, as task I of N.")] = None,
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Train on all rows anew, and forget removed ones.")
    ] = False,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="Take the recipe's name over, as after a lost home or a moved file.")
    ] = False,
) -> None:
    """Compute what is missing. The same command resumes."""
    from hs_assets.pipeline.pipeline import STAGE_NAMES
    from hs_assets.tools.gc_roots import take_name
    from hs_assets.tools.preflight import check_machine

    pipeline, last = pipeline_of(recipe, from_scratch), until or STAGE_NAMES[-1]
    if shard is not None and trial:
        raise UserError("A trial is too small to share out. Leave out --shard or --trial.")
    stages = STAGE_NAMES[: STAGE_NAMES.index(last) + 1]
    if adopt and trial:
        raise UserError("A trial takes no name. Leave out --adopt or --trial.")
    if not trial:
        if not adopt:
            pipeline.identity.require_name()
        check_machine(pipeline, stages)
        take_name(pipeline, adopt)
    if shard is not None:
        return _run_shard(pipeline, last, shard)
    if not trial:
        return _run(pipeline, last)
    from hs_assets.tools.trial import trial_of

    with trial_of(pipeline) as small:
        check_machine(small, stages)
        _run(small, last)
    print(f"\nThe trial passed. It shows that the recipe works up to `{last}`, not how good its draft will be.")


def _run_shard(pipeline: "Pipeline", until: str, shard: str) -> None:
    from hs_assets.cli.display import display
    from hs_assets.tools.job_array import parse_shard, run_shard

    with display() as progress:
        count = run_shard(pipeline, until, *parse_shard(shard), progress)
    print(f"Shard {shard} is done: {counted(count, 'chunks')}. `hs-assets run` adopts them.")


def _run(pipeline: "Pipeline", until: str) -> None:
    from hs_assets.cli import summary
    from hs_assets.cli.display import display
    from hs_assets.cli.notes import print_notes
    from hs_assets.defs.local import run as local
    from hs_assets.pipeline.pipeline import CHUNKED_NAMES, Pipeline
    from hs_assets.tools.status import status

    try:
        with display() as progress:
            runs = local.run(pipeline, until, progress)
    except local.INTERRUPTS:
        raise KeyboardInterrupt from None
    if not runs:
        print("Nothing to do: everything is up to date.")
    state = status(Pipeline(pipeline.recipe))  # the target may have changed on the way
    summary.print_rows(state["rows"])
    for draft in () if until in CHUNKED_NAMES else state["drafts"]:
        if draft["released"] or draft is state["drafts"][-1]:
            summary.print_draft(draft)
    print_notes(state)
