"""Finds mistakes before any work is spent: in the recipe, on this machine and in the rows."""

import uuid
from collections.abc import Collection

from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.source import Source
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.rows import REPEAT, SKIPPED, drop_stats_of
from hs_assets.stages.table import enabled_stages
from hs_assets.store import paths
from hs_assets.store.store import Record, Store
from hs_assets.training.trackers import require_trackers
from hs_assets.utils.errors import UserError


def check_recipe(pipeline: Pipeline, stages: Collection[str]) -> None:
    """Pin everything that the recipe takes from outside, and raise a UserError for a mistake in it.

    The checks do not depend on the machine.
    """
    pipeline.read_prompts()
    pipeline.start()
    require_trackers(pipeline.recipe)
    for stage in enabled_stages(pipeline.recipe, stages):
        stage.check_recipe(pipeline)


def check_machine(pipeline: Pipeline, stages: Collection[str]) -> None:
    """Raise a UserError if this machine cannot write to the store, reach the datasets or run the stages.

    A finished stage needs nothing, so its results can be used on a smaller machine.
    """
    require_writable(pipeline.store)
    for source in pipeline.sources:
        source.signature()
    for stage in enabled_stages(pipeline.recipe, stages):
        stage.check_machine(pipeline)


def require_rows(pipeline: Pipeline) -> None:
    """Raise a UserError if a dataset has no rows left. Call it after each stage that drops rows."""
    for source in pipeline.sources:
        stats, _ = drop_stats_of(pipeline, source)
        if not stats.kept:
            raise UserError(
                f"Dataset '{source.label}' has no usable row in {source.location}: {stats.explain()}. "
                + _how_to_keep_rows(pipeline, source, stats)
            )


def require_writable(store: Store) -> None:
    """Raise a UserError unless a record can be committed to the store, and deleted."""
    probe = paths.write_probe(uuid.uuid4().hex)
    store.publish(probe, Record())
    store.delete(probe)


def _how_to_keep_rows(pipeline: Pipeline, source: Source, stats: DropStats) -> str:
    if "no answer" in stats.dropped and not pipeline.recipe.answers.regenerate:
        return "Set `answers: {regenerate: true}` to let the target write the answers."
    if SKIPPED in stats.dropped:
        return f"Take a chunk out of datasets.{source.label}.skip_chunks."
    if REPEAT in stats.dropped:
        return "Give evaluation.prompts that are not the training data, or leave that key out."
    return "Raise tokens.max_length if the prompts are too long, or fix the rows that the chat template rejects."
