"""Evaluates a draft from any folder on a recipe's target and prompts, for `hs-assets evaluate`."""

from pathlib import Path

from hs_assets.conversations.ingest import ingest
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.registry.eval_reports import EvaluationReport
from hs_assets.stages.worker import Worker
from hs_assets.utils.progress import Progress


def evaluate_folder(pipeline: Pipeline, folder: Path, progress: Progress) -> EvaluationReport:
    """Return the report on the draft in a local folder. No version is made, and nothing is released."""
    read_evaluation_prompts(pipeline, progress)
    return Worker(progress).measure(pipeline, pipeline.inputs(), folder, pipeline.serves())


def read_evaluation_prompts(pipeline: Pipeline, progress: Progress) -> None:
    """Read `evaluation.prompts` into the store, or else the datasets, whose validation split then gives the prompts."""
    pipeline.read_prompts()
    if not pipeline.prompts:
        for source in pipeline.sources:
            ingest(source, pipeline.store, progress)
