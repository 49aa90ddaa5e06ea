"""Decides, just before a step's Job is created, whether the step will use the GPUs that its op asks for.

It will not if its result is in the store already, as after a lost database, or if the gate has nothing to compare.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import dagster as dg

from hs_assets.conversations.catalog import digest_of
from hs_assets.defs import keys, queries
from hs_assets.defs.k8s.config import RECIPE_FILE, STAGE, pod_config
from hs_assets.defs.planner import Planner
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.results import served_evaluation
from hs_assets.recipe import load_recipe
from hs_assets.registry.warm_start import find_version
from hs_assets.release.verdict import may_load_target
from hs_assets.stages.base import ChunkedStage, VersionedStage
from hs_assets.stages.table import stage_named
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.target.pin import pinned_target
from hs_assets.utils.errors import UserError


def config_without_gpus(
    step_key: str, op_tags: Mapping[str, str], run: dg.DagsterRun, instance: dg.DagsterInstance
) -> dict[str, Any] | None:
    """Return the settings of a CPU pod for a step that will use no GPU, or None if its op's settings apply.

    The pod is placed like that of `source`, so that an autoscaler starts no GPU node for it.
    """
    if RECIPE_FILE not in op_tags:
        return None
    with suppress(UserError):  # the step meets the same error, and reports it
        pipeline = Pipeline(load_recipe(op_tags[RECIPE_FILE]), ReadOnlyStore())
        if not pinned_target(pipeline.recipe, pipeline.store):
            return None
        stage = stage_named(op_tags[STAGE])
        first, last = queries.span(run)
        if isinstance(stage, VersionedStage):
            needs_gpus = _version_needs_gpus(pipeline, stage, first)
        else:
            assert isinstance(stage, ChunkedStage)
            digests = _digests(pipeline, instance, step_key, first, last)
            needs_gpus = not digests or bool(stage.missing(pipeline, digests))
        if not needs_gpus:
            return pod_config(pipeline.recipe, keys.SOURCE, label=stage.name)
    return None


def _digests(pipeline: Pipeline, instance: dg.DagsterInstance, step_key: str, first: str, last: str) -> list[str]:
    """Return the digests of a step's chunks. A step's key begins with the name of its dataset."""
    return [
        digest_of(source, pipeline.store, partition)
        for source in pipeline.sources
        if step_key.startswith(keys.dataset_name(source))
        for partition in Planner(pipeline, instance).between(source, first, last)
    ]


def _version_needs_gpus(pipeline: Pipeline, stage: VersionedStage, name: str) -> bool:
    version = find_version(name, pipeline.versions())
    pipeline.read_prompts()  # as the step does. New prompts call for a new evaluation
    if stage.name == "evaluation" and pipeline.recipe.evaluation.serve is not False:
        # A prediction does not count, because a pod with a GPU would go on to serve the draft.
        return not served_evaluation(pipeline, version.inputs).committed()
    if stage.name == "release" and not may_load_target(pipeline, version):
        return False
    return not any(result.committed() for result in stage.acceptable(pipeline, version, runs_here=True))
