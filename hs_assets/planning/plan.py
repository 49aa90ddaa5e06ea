"""The cost of a whole recipe, from a census of its rows and a rehearsal of its stages."""

from typing import Any

from hs_assets.conversations.conversation import Account
from hs_assets.drafts.methods import METHODS
from hs_assets.drafts.vocabulary import default_size
from hs_assets.errors import UserError
from hs_assets.pipeline import Pipeline
from hs_assets.planning.census import take_census
from hs_assets.planning.rehearsal import rehearse
from hs_assets.planning.space import free_bytes, state_bytes
from hs_assets.progress import Progress
from hs_assets.tokens.samples import Sampler
from hs_assets.training.schedule import default_batch_tokens

GUESSED_ROW = 500  # tokens, only to size the rehearsal's batches before the target has written any answer


def plan(pipeline: Pipeline, progress: Progress) -> dict[str, Any]:
    recipe, spec, sampler = pipeline.recipe, pipeline.states, Sampler.load(pipeline.target, pipeline.tokens)
    counts = []
    for source in pipeline.sources:
        progress.start(f"counting {source.label}", source.settings.limit, "rows")
        counts.append(take_census(source.conversations(Account()), sampler, pipeline.tokens.max_length, progress))
        if not counts[-1].tokens and not recipe.answers.regenerate:
            raise UserError(
                f"Dataset '{source.label}' gives no tokens to train on. `hs-assets show {recipe.file} tokens` says why."
            )

    def totals(tokens_per_row: float) -> tuple[float, float]:
        """Tokens captured, and tokens trained on."""
        each = [own.rows * tokens_per_row if recipe.answers.regenerate else own.tokens for own in counts]
        weighted = sum(tokens * source.settings.weight for tokens, source in zip(each, pipeline.sources, strict=True))
        return sum(each), weighted * recipe.draft.epochs * (1 - recipe.evaluation.validation_share)

    used = len(set().union(*(own.answer_ids for own in counts))) or len(sampler.tokenizer)
    whole = METHODS[recipe.draft.type].whole_vocabulary
    sizes = {
        "batch_tokens": recipe.draft.batch_tokens or default_batch_tokens(round(totals(GUESSED_ROW)[1])),
        "vocab_size": recipe.draft.vocab_size or (None if whole else default_size(used)),
    }
    rates = rehearse(pipeline, sampler, recipe.draft.model_copy(update=sizes), progress)
    rows, (tokens, trained) = sum(own.rows for own in counts), totals(rates.tokens_per_row)
    chunks = sum(
        -(-own.rows // source.settings.chunk_rows) for own, source in zip(counts, pipeline.sources, strict=True)
    )
    stages: dict[str, dict[str, float]] = (
        {"answers": {"seconds": rows / rates.answer_rows}} if rates.answer_rows else {}
    )
    stages["states"] = {
        "seconds": tokens / rates.capture,
        "tokens_per_second": rates.capture,
        "memory": rates.capture_memory,
    }
    stages["draft"] = {
        "seconds": trained / rates.training,
        "tokens_per_second": rates.training,
        "memory": rates.training_memory,
    }
    if not (kept := recipe.states.keep):  # every epoch captures again
        rate, memory = 1 / (1 / rates.capture + 1 / rates.training), rates.capture_memory + rates.training_memory
        stages["draft"] = {"seconds": trained / rate, "tokens_per_second": rate, "memory": memory}
        del stages["states"]
    return {
        "rows": rows,
        "chunks": chunks,
        "tokens": round(tokens),
        "bytes": state_bytes(spec, tokens, chunks) if kept else 0,
        "stored_bytes": _stored_bytes(pipeline) if kept else 0,
        "free_bytes": free_bytes(pipeline.store),
        "read_bytes_per_second": state_bytes(spec, rates.training, 0) if kept else 0,
        "device": rates.device,
        "stages": {name: {key: round(value) for key, value in own.items()} for name, own in stages.items()},
    }


def _stored_bytes(pipeline: Pipeline) -> int:
    chunks = (chunk for source in pipeline.sources for chunk in pipeline.chunks(source))
    return sum(
        manifest.bytes for chunk in chunks if (manifest := pipeline.artifact("states", chunk.digest).committed())
    )
