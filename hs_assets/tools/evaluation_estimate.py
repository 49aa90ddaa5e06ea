"""Calculates how long the evaluation takes on a GPU. Running it would take longer than the rest of `hs-assets plan`."""

import math

import torch

from hs_assets.evaluation.answering import EvaluationBudget
from hs_assets.evaluation.timing import REPEATS
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.target.weights import stored_bytes

VLLM_START_SECONDS = 45  # with a draft, once its kernels have been compiled
STEP_SECONDS = 0.003  # of the host, in each decoding step
WEIGHT_BYTES_PER_SECOND = 2.5e12  # that an H100 or an H200 reads in a decoding step


def evaluation_cost(pipeline: Pipeline, capture_start_seconds: int) -> dict[str, int] | None:
    """Return the evaluation's seconds of work and of start-up, or None unless it serves the draft on a GPU."""
    if not torch.cuda.is_available() or not pipeline.serves():
        return None
    recipe = pipeline.recipe
    budget = EvaluationBudget.of(recipe, recipe.draft.steps)
    waves = sum(math.ceil(budget.min_timed_requests / concurrency) for concurrency in budget.concurrency)
    timed_lengths = 1 + len(budget.draft_lengths)
    steps = budget.max_tokens + REPEATS * timed_lengths * waves * budget.timed_tokens
    bytes_per_gpu = stored_bytes(pipeline.target) / max(1, recipe.gpus("evaluation"))
    step_seconds = STEP_SECONDS + bytes_per_gpu / WEIGHT_BYTES_PER_SECOND
    return {"seconds": round(steps * step_seconds), "start_seconds": VLLM_START_SECONDS + capture_start_seconds}
