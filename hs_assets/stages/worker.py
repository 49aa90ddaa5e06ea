"""Computes the stages' results in this process. A result that is committed already is returned, and nothing is loaded.

torch is imported inside the methods that need it, so that loading definitions stays quick.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hs_assets.answers.regenerate import read_answers, regenerate
from hs_assets.answers.synthesize import Synthesizer
from hs_assets.answers.turns import Rewriter, Turns
from hs_assets.conversations.chunks import read_conversations
from hs_assets.conversations.conversation import Conversation
from hs_assets.conversations.source import Source
from hs_assets.conversations.synthesized import opening_of
from hs_assets.evaluation.gate_answers import Handover
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.results import served_evaluation, wanted_evaluation
from hs_assets.registry.eval_reports import EvaluationReport, commit_or_fail, commit_report
from hs_assets.registry.versions import DraftSpec
from hs_assets.registry.warm_start import local_copy
from hs_assets.stages.compile_cache import use_compile_cache
from hs_assets.store.artifacts import Manifest, Writer
from hs_assets.tokens.chunks import tokenize
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.training.trackers import tracked
from hs_assets.utils.errors import UserError
from hs_assets.utils.garbage_collection import collect_less_often
from hs_assets.utils.progress import Progress

if TYPE_CHECKING:
    from hs_assets.engines.capture import CaptureEngine
    from hs_assets.engines.generation import GenerationEngine
    from hs_assets.evaluation.answering import Answerer
    from hs_assets.training.launch import Node

Engine = TypeVar("Engine")


class Worker:
    """Keeps the target loaded from one call to the next. At most one engine is on the device at a time."""

    def __init__(self, progress: Progress | None = None, handover: Handover | None = None, processes: int = 1) -> None:
        """Give a `handover` if this worker will also run the gate. The evaluation then prepares the gate's answers.

        `processes` is the number of workers that share this machine.
        """
        self.expected_rows = 0  # the current stage's rows in all datasets, for which its engine is sized
        self._processes = processes
        self.progress = progress or Progress()
        self._handover = handover
        self._engines: dict[str, Any] = {}  # at most one, by the fingerprint of what it makes
        self._tokenizers: dict[str, ChatTokenizer] = {}
        self._cleanup = ExitStack()
        use_compile_cache()
        collect_less_often()

    def chat_tokenizer(self, pipeline: Pipeline) -> ChatTokenizer:
        """Return the recipe's tokenizer with its chat template, which is loaded once."""
        key = pipeline.tokens.fingerprint
        if key not in self._tokenizers:
            self._tokenizers[key] = ChatTokenizer.load(pipeline.target, pipeline.tokens)
        return self._tokenizers[key]

    def load(self, key: str, open_engine: Callable[[], AbstractContextManager[Engine]]) -> Engine:
        """Return the engine that is loaded under this key, or else free the device and open it."""
        if key not in self._engines:
            self.close()
            self._engines[key] = self._cleanup.enter_context(open_engine())
        return self._engines[key]

    def close(self) -> None:
        """Free the device."""
        self._engines.clear()
        self._cleanup.close()

    def answers(self, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        """Yield the manifest of each chunk's regenerated answers."""
        context_length = pipeline.target.context_length(pipeline.tokens.max_length)
        rewriter = cache(lambda: Rewriter(self.chat_tokenizer(pipeline), pipeline.answers, context_length))
        pairs = [
            (pipeline.artifact("conversations", digest), pipeline.artifact("answers", digest)) for digest in digests
        ]

        @cache
        def load_engine() -> "GenerationEngine":
            rows = sum(conversations.manifest().facts["rows"] for conversations, out in pairs if not out.committed())
            return self.generation_engine(pipeline, max(rows, self.expected_rows))

        @cache
        def synthesizer() -> Synthesizer:
            tokenizer = self.chat_tokenizer(pipeline)
            existing = _existing_prompts(pipeline)
            return Synthesizer(tokenizer, rewriter(), pipeline.answers.seed, context_length, existing)

        def rewrite(row: Conversation) -> Turns:
            return (rewriter() if opening_of(row) is None else synthesizer()).rewrite(row)

        try:
            yield from regenerate(pairs, rewrite, load_engine, self.progress)
        except BaseException:
            self.close()  # or the engine's unfinished requests would be taken for those of the next call
            raise

    def tokens(self, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        """Yield the manifest of each chunk's tokens."""
        for digest in digests:
            output = pipeline.artifact("tokens", digest)
            yield output.committed() or tokenize(
                _rows(pipeline, digest), self.chat_tokenizer(pipeline), output, self.progress
            )

    def states(self, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        """Yield the manifest of each chunk's hidden states."""
        from hs_assets.states.capture import capture

        sources = {chunk.digest: source for source in pipeline.sources for chunk in pipeline.chunks(source)}
        for source, group in groupby(digests, sources.get):
            pairs = [(pipeline.artifact("tokens", digest), pipeline.artifact("states", digest)) for digest in group]
            yield from capture(pairs, pipeline.states, partial(self._engine, pipeline, source), self.progress)

    def draft(self, pipeline: Pipeline, spec: DraftSpec) -> Manifest:
        """Return the manifest of a draft, after training it on this machine if need be."""
        draft = spec.draft(pipeline.store)
        if not draft.committed():
            from hs_assets.training.launch import local_node

            self.train(pipeline, spec, local_node(pipeline.recipe, self.progress))
        return draft.manifest()

    def train(self, pipeline: Pipeline, spec: DraftSpec, node: "Node") -> None:
        """Do one node's part of a draft's training. Only the first node writes to the trackers."""
        from hs_assets.training.launch import TrainingJob, launch

        _require_weights(pipeline, spec)
        self.close()
        job = TrainingJob(pipeline.store, pipeline.recipe, pipeline.target, spec)
        if node.index:
            launch(job, node, self.progress)
            return
        with tracked(self.progress, pipeline.store, pipeline.recipe, spec) as progress:
            launch(job, node, progress)

    def evaluation(self, pipeline: Pipeline, spec: DraftSpec) -> Manifest:
        """Return the manifest of a draft's evaluation. Raises `CheckFailed` if vLLM does not serve it as predicted."""
        pipeline.read_prompts()
        output = wanted_evaluation(pipeline, spec)
        if manifest := output.committed():
            return manifest
        _require_weights(pipeline, spec)
        draft = spec.draft(pipeline.store)
        with Writer(output) as writer, local_copy(draft) as folder:
            if output != served_evaluation(pipeline, spec):
                return commit_report(self.measure(pipeline, spec, folder, serve=False, ours=True), writer)
            try:
                report = self.measure(pipeline, spec, folder, serve=True, ours=True)
            except UserError as error:  # such as a draft that vLLM does not load
                report = EvaluationReport(
                    problems=[str(error).replace(str(folder), pipeline.store.url(draft.folder()))]
                )
            return commit_or_fail(report, spec, writer)

    def measure(
        self, pipeline: Pipeline, spec: DraftSpec, folder: Path, serve: bool, ours: bool = False
    ) -> EvaluationReport:
        """Return the report on the draft in a local folder, which was trained from `spec` if it is `ours`.

        In any case, `spec` gives the validation split and the draft length.
        """
        from hs_assets.evaluation.compare import expected_answers
        from hs_assets.evaluation.serving import measure
        from hs_assets.pipeline.evaluation_prompts import evaluation_prompts

        answerer = self.answerer(pipeline, spec, serve)
        prompts = evaluation_prompts(pipeline, answerer, [spec.draft(pipeline.store)] if ours else [])
        later_rows = (pipeline.prompts.later if pipeline.prompts else None) or []
        gate = None
        if ours and serve and self._handover and _has_other_release(pipeline, spec):
            gate = expected_answers(answerer, pipeline.store, pipeline.prompts)
            if gate:
                self._handover.hold(spec.fingerprint, gate)
        # The trainer reads its own config as it wrote it, so only a server can get the RoPE of our draft wrong.
        check_rope = serve or not ours
        return measure(answerer, folder, prompts, check_rope, later_rows, gate)

    def answerer(self, pipeline: Pipeline, spec: DraftSpec, serve: bool) -> "Answerer":
        """Return what has the target answer prompts for a draft, after freeing the device for it."""
        from hs_assets.evaluation.answering import Answerer

        self.close()
        return Answerer(pipeline.recipe, pipeline.target, spec, self.progress, serve, self._handover)

    def generation_engine(self, pipeline: Pipeline, rows: int) -> "GenerationEngine":
        """Return the engine that writes the recipe's answers. If it has to be loaded, it is set up for these rows."""
        from hs_assets.engines.table import open_generation_engine

        target = pipeline.target
        context_length = target.context_length(pipeline.tokens.max_length)
        open_engine = partial(
            open_generation_engine, pipeline.recipe, target, context_length, rows, self.progress, self._processes
        )
        return self.load(pipeline.answers.fingerprint, open_engine)

    def _engine(self, pipeline: Pipeline, source: Source | None) -> "CaptureEngine":
        """Return the engine that captures a source's states: the target, or a reader of the dump that the source is."""
        from hs_assets.engines.modelopt_dump import DumpEngine
        from hs_assets.engines.table import load_capture_engine

        target = pipeline.target
        spec = pipeline.states
        dump = None
        with suppress(UserError):  # a worker need not reach the source: the target gives the same states
            if source and source.is_dump():
                dump = source

        def open_engine() -> AbstractContextManager["CaptureEngine"]:
            if dump:
                self.progress.say("Loading the target")
                return closing(DumpEngine.load(target, spec, dump))
            settings = pipeline.recipe.states
            return closing(load_capture_engine(target, spec, settings, pipeline.tokens.max_length, self.progress))

        return self.load(spec.fingerprint + (dump.id if dump else ""), open_engine)


def _rows(pipeline: Pipeline, digest: str) -> Iterator[Conversation | None]:
    """Return a chunk's conversations, with the target's answers where the recipe regenerates them."""
    if pipeline.recipe.answers.regenerate:
        return read_answers(pipeline.artifact("answers", digest))
    return read_conversations(pipeline.artifact("conversations", digest))


def _existing_prompts(pipeline: Pipeline) -> Iterator[Conversation]:
    """Yield the rows that a synthesized prompt must not repeat: the evaluation's, and those synthesized already."""
    pipeline.read_prompts()
    if pipeline.prompts:
        yield from pipeline.prompts.rows
    for source in pipeline.sources:
        if not source.settings.synthesize:
            continue
        for chunk in pipeline.chunks(source):
            answers = pipeline.artifact("answers", chunk.digest)
            if answers.committed():
                yield from filter(None, read_answers(answers))


def _has_other_release(pipeline: Pipeline, spec: DraftSpec) -> bool:
    """Return whether another draft is released, with which the gate will compare this one."""
    return pipeline.releases().pointer.draft not in (None, spec.draft(pipeline.store).path)


def _require_weights(pipeline: Pipeline, spec: DraftSpec) -> None:
    if pipeline.target.pin.weights != spec.states.weights:
        raise UserError(
            f"This version was pinned to other weights than {pipeline.target.model} has now. "
            "Run or materialize the whole recipe, which makes a new version."
        )
