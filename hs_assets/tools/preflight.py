"""The mistakes that can be found before work is spent: in the recipe, on this machine and in the rows."""

import uuid
from collections.abc import Collection

from hs_assets.conversations.catalog import last_snapshot
from hs_assets.drafts.preflight import check_method
from hs_assets.engines.vllm.installation import vllm_installed
from hs_assets.pipeline.pipeline import Pipeline, data_stage_names, unskipped
from hs_assets.pipeline.rows import REPEAT, SKIPPED, drop_stats_of
from hs_assets.stages.requirements import require_engine, require_servable
from hs_assets.store.store import Record
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.training.trackers import require_trackers
from hs_assets.utils.errors import UserError


def check_recipe(pipeline: Pipeline, stages: Collection[str]) -> None:
    """Pin all that the recipe takes from outside, so that a mistake in it shows now. Any machine may do this."""
    pipeline.read_prompts()
    pipeline.start()
    require_trackers(pipeline.recipe)
    if "tokens" in stages or ("answers" in stages and pipeline.recipe.answers.regenerate):
        _ = pipeline.states
    if "draft" in stages:
        check_method(pipeline.recipe, pipeline.target)
        require_servable(pipeline)


def check_machine(pipeline: Pipeline, stages: Collection[str]) -> None:
    """What this machine lacks. A finished stage needs nothing, so its results can be taken to a smaller machine."""
    recipe, probe = pipeline.recipe, f"probes/{uuid.uuid4().hex}.json"
    pipeline.store.publish(probe, Record())
    pipeline.store.delete(probe)
    for source in pipeline.sources:
        source.signature()
    chunked = data_stage_names(recipe)
    left = [stage for stage in chunked if stage in stages and stage != "conversations" and _is_left(pipeline, stage)]
    if "answers" in left or "tokens" in left:
        ChatTokenizer.load(pipeline.target, pipeline.tokens)
    if "states" not in chunked and "draft" in stages and (left or not _is_trained(pipeline)):
        left.append("states")  # the trainer will run the engine
    for stage in left:
        require_engine(pipeline, stage)
    if "evaluation" in stages and recipe.evaluation.serve and not vllm_installed():
        raise UserError(f"{recipe.file}: evaluation.serve is true, but vLLM is not installed. Install it.")


def require_rows(pipeline: Pipeline) -> None:
    """After a stage that drops rows, and before the next."""
    for source in pipeline.sources:
        account, _ = drop_stats_of(pipeline, source)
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


def _is_left(pipeline: Pipeline, stage: str) -> bool:
    return any(
        not (snapshot := last_snapshot(source, pipeline.store))
        or not all(pipeline.artifact(stage, chunk.digest).committed() for chunk in unskipped(source, snapshot))
        for source in pipeline.sources
    )


def _is_trained(pipeline: Pipeline) -> bool:
    return any(newest.inputs.draft(pipeline.store).committed() for newest in pipeline.versions()[-1:])
