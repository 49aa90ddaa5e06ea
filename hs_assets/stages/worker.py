"""Each stage as one call. A stage that finds its result committed returns it and loads nothing.

torch is imported inside the functions that need it, so that loading definitions stays quick.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from hs_assets.answers.regenerate import read_answers, regenerate
from hs_assets.answers.turns import Rewriter
from hs_assets.conversations.chunks import read_conversations
from hs_assets.conversations.conversation import Conversation
from hs_assets.conversations.source import Source
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.results import served_evaluation, wanted_evaluation
from hs_assets.registry.eval_prompts import interleave
from hs_assets.registry.eval_reports import EvaluationReport, commit_or_fail, commit_report
from hs_assets.registry.versions import DraftSpec
from hs_assets.store.artifacts import Manifest, Writer
from hs_assets.store.store import home
from hs_assets.tokens.chunks import tokenize
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.training.trackers import tracked
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress

if TYPE_CHECKING:
    from hs_assets.engines.capture import CaptureEngine
    from hs_assets.engines.generation import GenerationEngine
    from hs_assets.training.launch import Node, TrainingJob


class Worker:
    """Runs stages in this process, and keeps the target loaded from one call of a stage to the next."""

    def __init__(self, progress: Progress | None = None) -> None:
        self.progress = progress or Progress()
        self._loaded: dict[str, Any] = {}  # one engine or back end, by the fingerprint of what it makes
        self._samplers: dict[str, ChatTokenizer] = {}
        self._cleanup = ExitStack()
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):  # so that compiled kernels outlast a run
            os.environ.setdefault(name, str(home() / "compiled"))

    def sampler(self, pipeline: Pipeline) -> ChatTokenizer:
        if (key := pipeline.tokens.fingerprint) not in self._samplers:
            self._samplers[key] = ChatTokenizer.load(pipeline.target, pipeline.tokens)
        return self._samplers[key]

    def conversations(self, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        """Ingest has written them. This only reports them."""
        for digest in digests:
            yield pipeline.artifact("conversations", digest).manifest()

    def answers(self, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        rewriter, context = None, pipeline.target.context_length(pipeline.tokens.max_length)
        for digest in digests:
            out = pipeline.artifact("answers", digest)
            if not (manifest := out.committed()):
                rewriter = rewriter or Rewriter(self.sampler(pipeline), pipeline.answers, context)
                rows, backend = pipeline.artifact("conversations", digest), partial(self._backend, pipeline, context)
                try:
                    manifest = regenerate(rows, out, rewriter, cache(backend), self.progress)
                except BaseException:
                    self.close()  # or its unfinished requests would be taken for another chunk's
                    raise
            yield manifest

    def tokens(self, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        for digest in digests:
            out = pipeline.artifact("tokens", digest)
            if not (manifest := out.committed()):
                rows: Iterator[Conversation | None] = read_conversations(pipeline.artifact("conversations", digest))
                if pipeline.recipe.answers.regenerate:
                    rows = read_answers(pipeline.artifact("answers", digest))
                manifest = tokenize(rows, self.sampler(pipeline), out, self.progress)
            yield manifest

    def states(self, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        from hs_assets.states.capture import capture

        for source, own in groupby(digests, _sources_by_digest(pipeline).get):
            pairs = [(pipeline.artifact("tokens", digest), pipeline.artifact("states", digest)) for digest in own]
            yield from capture(pairs, pipeline.states, partial(self._engine, pipeline, source), self.progress)

    def draft(self, pipeline: Pipeline, inputs: DraftSpec) -> Manifest:
        if not inputs.draft(pipeline.store).committed():
            from hs_assets.training.launch import local_node

            self.train(pipeline, inputs, local_node(pipeline.recipe, self.progress))
        return inputs.draft(pipeline.store).manifest()

    def train(self, pipeline: Pipeline, inputs: DraftSpec, node: "Node") -> None:
        """One node's part of the draft's training."""
        from hs_assets.training.launch import launch

        job, shown = self._job(pipeline, inputs), self.progress
        with nullcontext(shown) if node.index else tracked(shown, job.store, job.recipe, inputs) as progress:
            launch(job, node, progress)

    def evaluation(self, pipeline: Pipeline, inputs: DraftSpec) -> Manifest:
        pipeline.read_prompts()
        out = wanted_evaluation(pipeline, inputs)
        if manifest := out.committed():
            return manifest
        _require_weights(pipeline, inputs)
        draft = inputs.draft(pipeline.store)
        with Writer(out) as writer, TemporaryDirectory() as folder:
            for name in draft.manifest().files:  # vLLM needs a local folder, and `open` checks each file
                with draft.open(name) as stored, open(Path(folder, name), "wb") as copy:
                    shutil.copyfileobj(stored, copy)
            if out != served_evaluation(pipeline, inputs):
                return commit_report(self.measure(pipeline, inputs, Path(folder), serve=False, ours=True), writer)
            try:
                report = self.measure(pipeline, inputs, Path(folder), serve=True, ours=True)
            except UserError as error:  # such as a draft that vLLM does not load
                report = EvaluationReport(problems=[str(error).replace(folder, pipeline.store.url(draft.folder()))])
            return commit_or_fail(report, inputs, writer)

    def measure(
        self, pipeline: Pipeline, inputs: DraftSpec, folder: Path, serve: bool, ours: bool = False
    ) -> EvaluationReport:
        """Return the report on the draft in a local folder, which is that of `inputs` if it is `ours`.

        `inputs` give the validation split and the draft length.
        """
        from hs_assets.evaluation.answering import Answerer
        from hs_assets.evaluation.held_out import given_prompts, held_out_prompts
        from hs_assets.evaluation.serving import measure

        self.close()
        answerer = Answerer(pipeline.recipe, pipeline.target, inputs, self.progress, serve)
        sampler, longest, count = answerer.sampler, answerer.longest_prompt, answerer.budget.samples
        if pipeline.prompts:
            prompts = given_prompts(pipeline.prompts.rows, sampler, longest, count)
        else:
            trained = [inputs.draft(pipeline.store)] if ours else []
            datasets = held_out_prompts(pipeline.store, inputs, sampler, longest, count, trained)
            prompts = list(interleave(datasets.values()))[:count]
        # The trainer reads its own config as it wrote it, so only a server can get the RoPE of our draft wrong.
        return measure(answerer, folder, prompts, check_rope=serve or not ours)

    def close(self) -> None:
        """Free the device."""
        self._loaded.clear()
        self._cleanup.close()

    def _backend(self, pipeline: Pipeline, context: int) -> "GenerationEngine":
        from hs_assets.engines.table import open_generation_engine

        if (key := pipeline.answers.fingerprint) not in self._loaded:
            self.close()
            backend = open_generation_engine(pipeline.recipe, pipeline.target, context, self.progress)
            self._loaded[key] = self._cleanup.enter_context(backend)
        return self._loaded[key]

    def _engine(self, pipeline: Pipeline, source: Source | None) -> "CaptureEngine":
        from hs_assets.engines.modelopt_dump import DumpEngine
        from hs_assets.engines.table import load_capture_engine

        dump, target, spec = None, pipeline.target, pipeline.states
        with suppress(UserError):  # a worker need not reach the source: the target gives the same states
            dump = source if source and source.is_dump() else None
        if (key := spec.fingerprint + (dump.id if dump else "")) not in self._loaded:
            self.close()
            engine: CaptureEngine
            if dump:
                self.progress.say("Loading the target")
                engine = DumpEngine.load(target, spec, dump)
            else:
                engine = load_capture_engine(
                    target, spec, pipeline.recipe.states, pipeline.tokens.max_length, self.progress
                )
            self._loaded[key] = self._cleanup.enter_context(closing(engine))
        return self._loaded[key]

    def _job(self, pipeline: Pipeline, inputs: DraftSpec) -> "TrainingJob":
        from hs_assets.training.launch import TrainingJob

        _require_weights(pipeline, inputs)
        self.close()
        return TrainingJob(pipeline.store, pipeline.recipe, pipeline.target, inputs)


def _require_weights(pipeline: Pipeline, inputs: DraftSpec) -> None:
    if pipeline.target.pin.weights != inputs.states.weights:
        raise UserError(
            f"This version was pinned to other weights than {pipeline.target.model} has now. "
            "`hs-assets run` makes a new one."
        )


def _sources_by_digest(pipeline: Pipeline) -> dict[str, Source]:
    return {chunk.digest: source for source in pipeline.sources for chunk in pipeline.chunks(source)}
