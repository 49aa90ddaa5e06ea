"""The stages with one result for each chunk: conversations, answers, tokens and states."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from hs_assets.conversations.catalog import Chunk
from hs_assets.conversations.chunks import read_identities
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.space import require_room
from hs_assets.recipe import Recipe
from hs_assets.stages import compaction
from hs_assets.stages.base import CheckResult, CheckSpec, ChunkedStage
from hs_assets.stages.requirements import require_engine, require_tokenizer
from hs_assets.stages.worker import Worker
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact, Manifest
from hs_assets.tokens import chunks as tokens
from hs_assets.utils.progress import Progress

OUTLINE_CHARACTERS = 2000
CAPTURE_ERRORS = ("layer_error", "norm_error", "logprob_error")


class _StoresConversations(ChunkedStage):
    """A stage whose result is a table of conversations, in which a removed row leaves a tombstone."""

    def stored_rows(self, artifact: Artifact) -> set[int]:
        return {row for row, (key, _) in enumerate(read_identities(artifact)) if key}

    def remove_rows(self, artifact: Artifact, rows: set[int]) -> None:
        compaction.replace_without(artifact, rows, compaction.rewrite_conversations)


class ConversationsStage(_StoresConversations):
    """Reports the chunks that ingest has written, so that each has a partition of its own."""

    name = "conversations"
    description = "Rows in one form, whatever format the files had."
    kind = "parquet"
    needs_target = False

    def fingerprint(self, pipeline: Pipeline) -> str:
        return ""  # a chunk's digest says it all

    def folder(self, pipeline: Pipeline) -> str:
        return paths.conversations.folder()

    def stored_folders(self, pipeline: Pipeline) -> list[str]:
        return [self.folder(pipeline)]

    def chunks_per_run(self, recipe: Recipe) -> int:
        return 1024

    def begin(self, pipeline: Pipeline, chunks: list[Chunk], progress: Progress) -> None:
        """Show nothing, since nothing is computed."""

    def run(self, worker: Worker, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        for digest in digests:
            yield self.output(pipeline, digest).manifest()


class AnswersStage(_StoresConversations):
    """Has the target write every answer again."""

    name = "answers"
    description = "The conversations with every answer written by the target."
    may_drop_every_row = True

    def enabled(self, recipe: Recipe) -> bool:
        return recipe.answers.regenerate

    def fingerprint(self, pipeline: Pipeline) -> str:
        return pipeline.answers.fingerprint

    def check_recipe(self, pipeline: Pipeline) -> None:
        pipeline.pin_specs()

    def check_machine(self, pipeline: Pipeline) -> None:
        if self.has_work(pipeline):
            require_tokenizer(pipeline)
            require_engine(pipeline, self.name)

    def run(self, worker: Worker, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        return worker.answers(pipeline, digests)


class TokensStage(ChunkedStage):
    """Applies the chat template and the tokenizer, and makes the loss mask."""

    name = "tokens"
    description = "Token ids from the target's chat template, with a mask over what it would generate."
    kind = "huggingface"
    may_drop_every_row = True
    row_index = tokens.FILE

    def fingerprint(self, pipeline: Pipeline) -> str:
        return pipeline.tokens.fingerprint

    def chunks_per_run(self, recipe: Recipe) -> int:
        return 16

    def check_recipe(self, pipeline: Pipeline) -> None:
        pipeline.pin_specs()

    def check_machine(self, pipeline: Pipeline) -> None:
        if self.has_work(pipeline):
            require_tokenizer(pipeline)

    def run(self, worker: Worker, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        return worker.tokens(pipeline, digests)

    def metadata(self, worker: Worker, pipeline: Pipeline, digest: str) -> dict[str, Any]:
        sample = next(tokens.read_samples(self.output(pipeline, digest)), None)
        if sample is None:
            return {}
        return {"sample": _outline(sample, worker.chat_tokenizer(pipeline).tokenizer)}

    def remove_rows(self, artifact: Artifact, rows: set[int]) -> None:
        compaction.replace_without(artifact, rows, compaction.rewrite_tokens)


class StatesStage(ChunkedStage):
    """Runs the target over the tokens, and stores its hidden states."""

    name = "states"
    description = "The target's hidden states for every token."
    check = CheckSpec(
        "capture_check",
        "The states give the log-probabilities that the engine gave, and the first layer matches transformers.",
    )
    row_index = compaction.STATES_INDEX

    def enabled(self, recipe: Recipe) -> bool:
        return recipe.states.keep

    def fingerprint(self, pipeline: Pipeline) -> str:
        return pipeline.states.fingerprint

    def check_machine(self, pipeline: Pipeline) -> None:
        if self.has_work(pipeline):
            require_engine(pipeline, self.name)

    def begin(self, pipeline: Pipeline, chunks: list[Chunk], progress: Progress) -> None:
        """Refuse a disk that would fill on the way, and count progress in tokens."""
        manifests = [pipeline.artifact("tokens", chunk.digest).manifest() for chunk in chunks]
        require_room(pipeline, sum(map(tokens.distinct_tokens, manifests)), len(chunks))
        progress.start(self.name, sum(manifest.facts["tokens"] for manifest in manifests), "tokens")

    def run(self, worker: Worker, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        return worker.states(pipeline, digests)

    def check_result(self, manifests: dict[str, Manifest]) -> CheckResult:
        """Return the largest errors, or a warning of what went unchecked. A chunk that failed was never committed."""
        checks = {key: one.facts.get("capture_check", {}) for key, one in manifests.items() if one.facts["tokens"]}
        if not checks:
            return CheckResult(False, "Not run: these chunks have no tokens.", is_warning=True)
        errors = {name: [check[name] for check in checks.values() if name in check] for name in CAPTURE_ERRORS}
        metadata = {"chunks": checks} | {name: max(values) for name, values in errors.items() if values}
        unmeasured = [name for name, values in errors.items() if len(values) < len(checks)]
        if unmeasured:
            description = f"Not measured for this target: {', '.join(unmeasured)}."
            return CheckResult(False, description, is_warning=True, metadata=metadata)
        return CheckResult(True, metadata=metadata)

    def remove_rows(self, artifact: Artifact, rows: set[int]) -> None:
        from hs_assets.states.compaction import rewrite_states  # it loads torch

        compaction.replace_without(artifact, rows, rewrite_states)


def _outline(sample: tokens.StoredSample, tokenizer: Any) -> str:
    """Return a sample without its text: its special tokens, counts of the others, and ⟦ ⟧ around what is trained."""
    ids = sample.input_ids.tolist()
    special = {token for token in set(ids) if not tokenizer.decode([token], skip_special_tokens=True)}
    outline = ""
    for is_trained, pairs in groupby(zip(ids, sample.loss_mask, strict=True), lambda pair: pair[1]):
        text = ""
        for is_special, group in groupby((token for token, _ in pairs), lambda token: token in special):
            stretch = list(group)
            text += tokenizer.decode(stretch) if is_special else f"({len(stretch)})"
        outline += f"⟦{text}⟧" if is_trained else text
    return outline if len(outline) <= OUTLINE_CHARACTERS else outline[:OUTLINE_CHARACTERS] + "…"
