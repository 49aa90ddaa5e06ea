"""Estimates a whole run from nothing for `hs-assets plan`, from a count of its tokens and a short profiling run."""

import math
from typing import Any

from hs_assets.conversations.catalog import chunk_digests
from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.source import Source
from hs_assets.drafts.vocabulary import default_vocabulary_size
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.space import free_bytes, state_bytes, stored_bytes
from hs_assets.recipe import Recipe
from hs_assets.recipe.draft import DraftSettings
from hs_assets.stages.requirements import require_engine
from hs_assets.stages.table import STAGE_NAMES
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.tools.evaluation_estimate import evaluation_cost
from hs_assets.tools.preflight import check_recipe
from hs_assets.tools.profiling_run import Rates, profile
from hs_assets.tools.token_estimate import TokenEstimate, estimate_tokens
from hs_assets.training.defaults import with_anchor_share
from hs_assets.training.schedule import default_batch_tokens
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress

GUESSED_ROW_TOKENS = 500.0  # used only to choose the profiling run's settings before the target has written any answer


def plan(pipeline: Pipeline, progress: Progress) -> dict[str, Any]:
    """Return the object that `plan --json` prints.

    Its figures are for a whole run from nothing. `next_run` says how the next run differs from that.
    If the target cannot run on this machine, `untimed` says why. Then there are no times, and the recorded answers
    stand in for the target's.
    """
    check_recipe(pipeline, STAGE_NAMES)
    recipe = pipeline.recipe
    tokenizer = ChatTokenizer.load(pipeline.target, pipeline.tokens)
    untimed = _why_target_cannot_run(pipeline)
    sizes = [_dataset_size(pipeline, source, tokenizer, untimed, progress) for source in pipeline.sources]
    rows = [size.rows for size in sizes]
    rates = None
    if not untimed:
        rates = profile(pipeline, tokenizer, _full_size_settings(recipe, sizes, tokenizer), rows, progress)

    tokens_per_row = [dataset.tokens_per_row for dataset in rates.answers] if rates else []
    tokens, trained_tokens = _total_tokens(recipe, sizes, tokens_per_row)
    datasets = zip(sizes, recipe.datasets.values(), strict=True)
    chunks = sum(math.ceil(size.rows / dataset.chunk_rows) for size, dataset in datasets)
    keeps_states = recipe.states.keep
    stages = _stage_costs(recipe, rates, rows, tokens, trained_tokens) if rates else {}
    if rates and (evaluation := evaluation_cost(pipeline, round(rates.fixed_seconds["states"]))):
        stages["evaluation"] = evaluation
    return {
        "rows": sum(rows),
        "chunks": chunks,
        "tokens": round(tokens),
        "bytes": state_bytes(pipeline.states, tokens, chunks) if keeps_states else 0,
        "stored_bytes": stored_bytes(pipeline) if keeps_states else 0,
        "free_bytes": free_bytes(pipeline.store),
        "read_bytes_per_second": state_bytes(pipeline.states, rates.training, 0) if rates and keeps_states else 0,
        "device": rates.device if rates else None,
        "stages": stages,
        "seconds": sum(cost["seconds"] + cost["start_seconds"] for cost in stages.values()) if rates else None,
        "untimed": untimed,
        "next_run": _how_next_run_differs(pipeline),
    }


def _how_next_run_differs(pipeline: Pipeline) -> list[str]:
    """Return a sentence for each way in which the next run differs from a whole run from nothing."""
    differences = [
        f"It keeps the stored chunks of dataset '{source.label}', and applies chunk_rows only to new rows."
        for source in pipeline.sources
        if any(chunk_digests(pipeline.store, source.id).values())
    ]
    if differences:
        differences.append("It computes only the results that the store lacks.")
    if left_out := pipeline.left_out():
        differences.append(
            f"It leaves out {len(left_out):,} of the {len(pipeline.all_digests()):,} stored chunks, since the draft is "
            "adapted to the target's new weights on a share of the rows. More are added if the draft needs them."
        )
    elif pipeline.recipe.refresh.enabled and (released := pipeline.releases().released):
        differences.append(f"It may warm-start from the released draft, {released.name}, and train on fewer rows.")
    return differences


def _why_target_cannot_run(pipeline: Pipeline) -> str | None:
    try:
        if pipeline.recipe.answers.regenerate:
            require_engine(pipeline, "answers")
        require_engine(pipeline, "states")
    except UserError as error:
        return str(error)
    return None


def _dataset_size(
    pipeline: Pipeline, source: Source, tokenizer: ChatTokenizer, untimed: str | None, progress: Progress
) -> TokenEstimate:
    """Return a dataset's rows and tokens. Raises a UserError if there is nothing to estimate the tokens from."""
    recipe = pipeline.recipe
    progress.start(f"counting {source.label}", source.settings.limit, "rows")
    size = estimate_tokens(source.conversations(DropStats()), tokenizer, pipeline.tokens.max_length, progress)
    if not size.tokens and not recipe.answers.regenerate:
        raise UserError(
            f"Dataset '{source.label}' gives no tokens to train on. `hs-assets show {recipe.file} tokens` says why."
        )
    if not size.tokens and untimed:
        raise UserError(f"Dataset '{source.label}' has no answers, so only the target can size it. {untimed}")
    return size


def _total_tokens(recipe: Recipe, sizes: list[TokenEstimate], tokens_per_row: list[float]) -> tuple[float, float]:
    """Return the tokens that are captured, and the tokens that are trained on over all epochs.

    `tokens_per_row` is each dataset's mean with the target's answers. If it is empty, the recorded answers count.
    """
    counts = [size.tokens for size in sizes]
    if tokens_per_row:
        counts = [size.rows * mean for size, mean in zip(sizes, tokens_per_row, strict=True)]
    weighted = sum(count * dataset.weight for count, dataset in zip(counts, recipe.datasets.values(), strict=True))
    if tokens_per_row:  # with new answers, a log's requests are trained apart but still share their states
        counts = [count * (1 - size.repeated_prompt_share) for count, size in zip(counts, sizes, strict=True)]
    return sum(counts), weighted * recipe.draft.epochs * (1 - recipe.evaluation.validation_share)


def _full_size_settings(recipe: Recipe, sizes: list[TokenEstimate], tokenizer: ChatTokenizer) -> DraftSettings:
    """Return the draft's settings with the batch size, vocabulary size and anchor share of the real run."""
    draft = recipe.draft
    _, trained_tokens = _total_tokens(
        recipe, sizes, [GUESSED_ROW_TOKENS] * len(sizes) if recipe.answers.regenerate else []
    )
    batch_tokens = draft.batch_tokens or default_batch_tokens(round(trained_tokens))
    vocab_size = draft.vocab_size
    if not vocab_size and not draft.method.full_vocabulary:
        used_ids = set().union(*(size.answer_ids for size in sizes))
        vocab_size = default_vocabulary_size(len(used_ids) or len(tokenizer.tokenizer))
    sized = draft.model_copy(update={"batch_tokens": batch_tokens, "vocab_size": vocab_size})
    return with_anchor_share(sized, trained_tokens)


def _stage_costs(
    recipe: Recipe, rates: Rates, rows: list[int], tokens: float, trained_tokens: float
) -> dict[str, dict[str, int]]:
    """Return each timed stage's seconds of work and of start-up, its speed and its memory."""
    costs = {}
    if rates.answers:
        datasets = zip(rows, rates.answers, strict=True)
        costs["answers"] = {"seconds": round(sum(count / dataset.rows_per_second for count, dataset in datasets))}
    costs["tokens"] = {"seconds": round(sum(rows) / rates.tokenizing)}
    if recipe.states.keep:
        costs["states"] = _cost(tokens, rates.capture, rates.capture_memory)
        costs["draft"] = _cost(trained_tokens, rates.training, rates.training_memory)
    else:  # every epoch captures the states again
        combined_rate = 1 / (1 / rates.capture + 1 / rates.training)
        costs["draft"] = _cost(trained_tokens, combined_rate, rates.capture_memory + rates.training_memory)
    fixed = dict(rates.fixed_seconds)
    if not recipe.states.keep:
        fixed["draft"] += fixed["states"]
    for name, cost in costs.items():
        cost["start_seconds"] = round(fixed.get(name, 0))
    return costs


def _cost(tokens: float, rate: float, memory: int) -> dict[str, int]:
    return {"seconds": round(tokens / rate), "tokens_per_second": round(rate), "memory": memory}
