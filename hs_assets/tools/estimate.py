"""The cost of a whole recipe, from a census of its rows and a rehearsal of its stages."""

from typing import Any

from hs_assets.conversations.conversation import DropStats
from hs_assets.drafts.checkpoint_io import METHODS
from hs_assets.drafts.vocabulary import default_vocabulary_size
from hs_assets.pipeline.pipeline import STAGE_NAMES, Pipeline
from hs_assets.pipeline.space import free_bytes, state_bytes, stored_bytes
from hs_assets.recipe import Recipe
from hs_assets.recipe.draft import DraftSettings
from hs_assets.stages.requirements import require_engine
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.tools.preflight import check_recipe
from hs_assets.tools.profiling_run import Rates, rehearse
from hs_assets.tools.token_estimate import Census, take_census
from hs_assets.training.schedule import default_batch_tokens
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress

GUESSED_ROW = 500  # tokens, only to size the rehearsal's batches before the target has written any answer


def plan(pipeline: Pipeline, progress: Progress) -> dict[str, Any]:
    """Where the target cannot run there are no times, `untimed` says why, and recorded answers stand for its own."""
    check_recipe(pipeline, STAGE_NAMES)
    recipe, sampler, counts = pipeline.recipe, ChatTokenizer.load(pipeline.target, pipeline.tokens), []
    untimed, regenerates = _why_untimed(pipeline), recipe.answers.regenerate
    for source in pipeline.sources:
        progress.start(f"counting {source.label}", source.settings.limit, "rows")
        counts.append(take_census(source.conversations(DropStats()), sampler, pipeline.tokens.max_length, progress))
        if not counts[-1].tokens and not regenerates:
            raise UserError(
                f"Dataset '{source.label}' gives no tokens to train on. `hs-assets show {recipe.file} tokens` says why."
            )
        if not counts[-1].tokens and untimed:
            raise UserError(f"Dataset '{source.label}' has no answers, so only the target can size it. {untimed}")

    rates = None if untimed else rehearse(pipeline, sampler, _full_size(recipe, counts, sampler), progress)
    tokens, trained = _totals(recipe, counts, rates.tokens_per_row if rates and regenerates else None)
    rows, kept = sum(own.rows for own in counts), recipe.states.keep
    chunks = sum(-(-own.rows // d.chunk_rows) for own, d in zip(counts, recipe.datasets.values(), strict=True))
    return {
        "rows": rows,
        "chunks": chunks,
        "tokens": round(tokens),
        "bytes": state_bytes(pipeline.states, tokens, chunks) if kept else 0,
        "stored_bytes": stored_bytes(pipeline) if kept else 0,
        "free_bytes": free_bytes(pipeline.store),
        "read_bytes_per_second": state_bytes(pipeline.states, rates.training, 0) if rates and kept else 0,
        "device": rates and rates.device,
        "stages": _stages(recipe, rates, rows, tokens, trained) if rates else {},
        "untimed": untimed,
    }


def _why_untimed(pipeline: Pipeline) -> str | None:
    try:
        for stage in ("answers", "states") if pipeline.recipe.answers.regenerate else ("states",):
            require_engine(pipeline, stage)
    except UserError as error:
        return str(error)
    return None


def _totals(recipe: Recipe, counts: list[Census], tokens_per_row: float | None) -> tuple[float, float]:
    """Tokens captured, and tokens trained on."""
    each = [own.tokens if tokens_per_row is None else own.rows * tokens_per_row for own in counts]
    weighted = sum(tokens * dataset.weight for tokens, dataset in zip(each, recipe.datasets.values(), strict=True))
    return sum(each), weighted * recipe.draft.epochs * (1 - recipe.evaluation.validation_share)


def _full_size(recipe: Recipe, counts: list[Census], sampler: ChatTokenizer) -> DraftSettings:
    """With the batch and the vocabulary of the whole corpus, which the rehearsal's few rows would shrink."""
    draft, used = recipe.draft, len(set().union(*(own.answer_ids for own in counts))) or len(sampler.tokenizer)
    _, trained = _totals(recipe, counts, GUESSED_ROW if recipe.answers.regenerate else None)
    sizes = {
        "batch_tokens": draft.batch_tokens or default_batch_tokens(round(trained)),
        "vocab_size": draft.vocab_size
        or (None if METHODS[draft.type].full_vocabulary else default_vocabulary_size(used)),
    }
    return draft.model_copy(update=sizes)


def _stages(recipe: Recipe, rates: Rates, rows: int, tokens: float, trained: float) -> dict[str, dict[str, int]]:
    def cost(amount: float, rate: float, memory: int) -> dict[str, int]:
        return {"seconds": round(amount / rate), "tokens_per_second": round(rate), "memory": memory}

    stages = {"answers": {"seconds": round(rows / rates.answer_rows)}} if rates.answer_rows else {}
    if recipe.states.keep:
        stages["states"] = cost(tokens, rates.capture, rates.capture_memory)
        return stages | {"draft": cost(trained, rates.training, rates.training_memory)}
    both = 1 / (1 / rates.capture + 1 / rates.training)  # every epoch captures again
    return stages | {"draft": cost(trained, both, rates.capture_memory + rates.training_memory)}
