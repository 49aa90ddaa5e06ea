"""Materialize what a recipe lacks in this process, with no daemon."""

from contextlib import closing

import dagster as dg
from dagster._core.errors import DagsterExecutionInterruptedError
from filelock import FileLock, Timeout

from hs_assets.defs import keys
from hs_assets.defs.assets import build_assets, worker_resource
from hs_assets.defs.instance import dagster_home, local_instance
from hs_assets.defs.planner import Planner, Work
from hs_assets.errors import UserError
from hs_assets.pipeline import STAGES, Pipeline
from hs_assets.planning.space import require_room
from hs_assets.progress import Progress
from hs_assets.stages import Worker
from hs_assets.states.vllm_runtime import vllm_installed
from hs_assets.status import REPEAT, account_for

LOCAL_RUN = "hs-assets/local-run"
QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
INTERRUPTS = (KeyboardInterrupt, DagsterExecutionInterruptedError)


def run(pipeline: Pipeline, until: str, progress: Progress) -> int:
    """Returns the number of Dagster runs that it took, which is 0 when nothing was missing."""
    name, stages = keys.recipe_name(pipeline.recipe), STAGES[: STAGES.index(until) + 1]
    _check(pipeline, stages)
    worker = Worker(progress)
    assets, resources, runs = build_assets([pipeline.recipe]), worker_resource(worker), 0
    try:
        lock = FileLock(dagster_home() / f"{name}.lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Recipe '{pipeline.recipe.name}' is being run by another process. Wait for it.") from None
    with lock, closing(worker), local_instance() as instance:
        _fail_dead_runs(instance, name)
        planner = Planner(pipeline, instance)
        for stage in ("source", *stages):
            planned = planner.plan(stage)
            _announce(pipeline, stage, planned, progress)
            for work in planned:
                tags = {LOCAL_RUN: name, **work.tags}
                dg.materialize(assets, QUIET, instance, resources, tags=tags, selection=[work.asset])
                runs += 1
            if stage == "tokens" or (stage == "answers" and pipeline.recipe.answers.regenerate):
                _require_rows(pipeline)
            if planned and stage != "source" and planner.plan(stage):
                raise UserError("The target or its template changed during the run. Run again to catch up.")
    return runs


def _check(pipeline: Pipeline, stages: tuple[str, ...]) -> None:
    """Meet the mistakes that can be known beforehand, before any work is spent."""
    for source in pipeline.sources:
        source.signature()
    pipeline.read_prompts()
    if "tokens" in stages or ("answers" in stages and pipeline.recipe.answers.regenerate):
        _ = pipeline.states
    if "evaluation" in stages and pipeline.recipe.evaluation.serve and not vllm_installed():
        raise UserError(f"{pipeline.recipe.file}: evaluation.serve is true, but vLLM is not installed. Install it.")


def _fail_dead_runs(instance: dg.DagsterInstance, name: str) -> None:
    """We hold the recipe's lock, so a local run of it that seems unfinished was killed."""
    unfinished = [dg.DagsterRunStatus.NOT_STARTED, dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED]
    for dead in instance.get_runs(dg.RunsFilter(statuses=unfinished, tags={LOCAL_RUN: name})):
        instance.report_run_failed(dead, "Its process ended before it did.")


def _announce(pipeline: Pipeline, stage: str, planned: list[Work], progress: Progress) -> None:
    """A chunked stage is one task, however many runs it takes."""
    if stage not in ("answers", "tokens", "states") or not planned:
        return
    chunks = {chunk.digest: chunk for work in planned for chunk in work.chunks}.values()
    chunks_left = [chunk for chunk in chunks if not pipeline.artifact(stage, chunk.digest).committed()]
    if chunks_left and stage != "states":
        progress.start(stage, sum(chunk.rows for chunk in chunks_left), "rows")
    elif chunks_left:
        tokens = sum(pipeline.artifact("tokens", chunk.digest).manifest().facts["tokens"] for chunk in chunks_left)
        require_room(pipeline, tokens, len(chunks_left))
        progress.start(stage, tokens, "tokens")


def _require_rows(pipeline: Pipeline) -> None:
    for source in pipeline.sources:
        account, _ = account_for(pipeline, source)
        if not account.kept:
            mend = "Raise tokens.max_length if prompts are too long, or mend what the chat template refuses."
            if "no answer" in account.dropped and not pipeline.recipe.answers.regenerate:
                mend = "Set `answers: {regenerate: true}` to let the target write the answers."
            elif REPEAT in account.dropped:
                mend = "Give evaluation.prompts that are not the training data, or leave that key out."
            raise UserError(
                f"Dataset '{source.label}' has no usable row in {source.location}: {account.explain()}. {mend}"
            )
