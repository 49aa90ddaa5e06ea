"""Materialize what a recipe lacks in this process, with no daemon."""

from contextlib import closing

import dagster as dg
from dagster._core.errors import DagsterExecutionInterruptedError
from filelock import Timeout

from hs_assets.conversations.ingest import Chunk
from hs_assets.defs import keys
from hs_assets.defs.assets import build_assets, worker_resource
from hs_assets.defs.instance import dagster_home, local_instance
from hs_assets.defs.planner import Planner
from hs_assets.defs.runs import LOCAL_RUN, fail_dead_runs, local_lock
from hs_assets.defs.spread import spread
from hs_assets.errors import UserError
from hs_assets.pipeline import STAGES, Pipeline
from hs_assets.planning.space import require_room
from hs_assets.progress import Progress
from hs_assets.stages import Worker
from hs_assets.states.vllm_runtime import vllm_installed
from hs_assets.status import REPEAT, SKIPPED, account_for
from hs_assets.store.ledger import ledger_path

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
INTERRUPTS = (KeyboardInterrupt, DagsterExecutionInterruptedError)


def run(pipeline: Pipeline, until: str, progress: Progress) -> int:
    """Returns the number of Dagster runs that it took, which is 0 when nothing was missing."""
    name, stages = keys.recipe_name(pipeline.recipe), STAGES[: STAGES.index(until) + 1]
    check(pipeline, stages)
    worker = Worker(progress)
    assets, resources, runs = build_assets([pipeline.recipe]), worker_resource(worker), 0
    dagster_home()
    try:
        lock = local_lock(pipeline.recipe).acquire(timeout=1)  # the sensor takes it for a moment
    except Timeout:
        raise UserError(f"Recipe '{pipeline.recipe.name}' is being run by another process. Wait for it.") from None
    with lock, closing(worker), local_instance() as instance:
        fail_dead_runs(instance, pipeline.recipe)
        for stage in ("source", *stages):
            planned = Planner(pipeline, instance).plan(stage)
            left = announce(pipeline, stage, [chunk for work in planned for chunk in work.chunks], progress)
            spread(pipeline, stage, left, progress, worker.close)
            for work in planned:
                tags = {LOCAL_RUN: name, **work.tags}
                dg.materialize(assets, QUIET, instance, resources, tags=tags, selection=[work.asset])
                runs += 1
            if stage == "tokens" or (stage == "answers" and pipeline.recipe.answers.regenerate):
                _require_rows(pipeline)
            if planned and stage != "source" and Planner(pipeline, instance).plan(stage):
                raise UserError("The target or its template changed during the run. Run again to catch up.")
    if runs:
        pipeline.store.delete(ledger_path(pipeline.recipe))  # what the sensor gave up on may be mended
    return runs


def check(pipeline: Pipeline, stages: tuple[str, ...]) -> None:
    """Meet the mistakes that can be known beforehand, before any work is spent."""
    for source in pipeline.sources:
        source.signature()
    pipeline.check()
    if "tokens" in stages or ("answers" in stages and pipeline.recipe.answers.regenerate):
        _ = pipeline.states
    if "evaluation" in stages and pipeline.recipe.evaluation.serve and not vllm_installed():
        raise UserError(f"{pipeline.recipe.file}: evaluation.serve is true, but vLLM is not installed. Install it.")


def announce(pipeline: Pipeline, stage: str, chunks: list[Chunk], progress: Progress) -> list[str]:
    """A chunked stage is one task, however many runs it takes. Returns the digests that are left to compute."""
    if stage == "conversations":
        return []
    distinct = {chunk.digest: chunk for chunk in chunks}.values()
    chunks_left = [chunk for chunk in distinct if not pipeline.artifact(stage, chunk.digest).committed()]
    if chunks_left and stage != "states":
        progress.start(stage, sum(chunk.rows for chunk in chunks_left), "rows")
    elif chunks_left:
        tokens = sum(pipeline.artifact("tokens", chunk.digest).manifest().facts["tokens"] for chunk in chunks_left)
        require_room(pipeline, tokens, len(chunks_left))
        progress.start(stage, tokens, "tokens")
    return [chunk.digest for chunk in chunks_left]


def _require_rows(pipeline: Pipeline) -> None:
    for source in pipeline.sources:
        account, _ = account_for(pipeline, source)
        if not account.kept:
            mend = "Raise tokens.max_length if prompts are too long, or mend what the chat template refuses."
            if "no answer" in account.dropped and not pipeline.recipe.answers.regenerate:
                mend = "Set `answers: {regenerate: true}` to let the target write the answers."
            elif SKIPPED in account.dropped:
                mend = f"Take a chunk out of datasets.{source.label}.skip_chunks."
            elif REPEAT in account.dropped:
                mend = "Give evaluation.prompts that are not the training data, or leave that key out."
            raise UserError(
                f"Dataset '{source.label}' has no usable row in {source.location}: {account.explain()}. {mend}"
            )
