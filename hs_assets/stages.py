"""Each stage as one call. A stage that finds its result committed returns it and loads nothing.

torch is imported inside the functions that need it, so that loading definitions stays quick.
"""

import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hs_assets.conversations.chunks import read_conversations
from hs_assets.errors import UserError
from hs_assets.pipeline import Pipeline
from hs_assets.progress import Progress
from hs_assets.store.artifacts import Manifest
from hs_assets.tokens.chunks import tokenize
from hs_assets.tokens.samples import Sampler
from hs_assets.training.versions import Inputs

if TYPE_CHECKING:
    from hs_assets.states.capture import Engine
    from hs_assets.target.weights import TargetParts


class Worker:
    """Runs stages in this process, and keeps the target loaded from one call of `states` to the next."""

    def __init__(self, progress: Progress | None = None) -> None:
        self.progress = progress or Progress()
        self._engines: dict[str, Engine] = {}

    def conversations(self, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        """Ingest has written them. This only reports them."""
        for digest in digests:
            yield pipeline.artifact("conversations", digest).manifest()

    def tokens(self, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        sampler = None
        for digest in digests:
            out = pipeline.artifact("tokens", digest)
            if not (manifest := out.committed()):
                sampler = sampler or Sampler.load(pipeline.target, pipeline.tokens)
                conversations = read_conversations(pipeline.artifact("conversations", digest))
                manifest = tokenize(conversations, sampler, out, self.progress)
            yield manifest

    def states(self, pipeline: Pipeline, digests: list[str]) -> Iterator[Manifest]:
        from hs_assets.states.capture import capture

        pairs = ((pipeline.artifact("tokens", digest), pipeline.artifact("states", digest)) for digest in digests)
        return capture(pairs, pipeline.states, lambda: self._engine(pipeline), self.progress)

    def draft(self, pipeline: Pipeline, inputs: Inputs) -> Manifest:
        if manifest := inputs.draft(pipeline.store).committed():
            return manifest
        from hs_assets.training.loop import train

        return train(pipeline.store, inputs, self._parts(pipeline, inputs), self.progress)

    def evaluation(self, pipeline: Pipeline, inputs: Inputs) -> Manifest:
        if manifest := inputs.evaluation(pipeline.store).committed():
            return manifest
        from hs_assets.evaluation.acceptance import evaluate

        return evaluate(pipeline.store, inputs, self._parts(pipeline, inputs), self.progress)

    def _engine(self, pipeline: Pipeline) -> "Engine":
        from hs_assets.states.engines import load_engine

        if (key := pipeline.states.fingerprint) not in self._engines:
            self._unload()
            self._engines[key] = load_engine(
                pipeline.target, pipeline.states, pipeline.recipe.states, pipeline.tokens.max_length
            )
        return self._engines[key]

    def _parts(self, pipeline: Pipeline, inputs: Inputs) -> "TargetParts":
        from hs_assets.target.weights import read_parts

        if pipeline.target.pin.weights != inputs.states.weights:
            raise UserError(
                f"This version was pinned to other weights than {pipeline.target.model} has now. "
                "`hs-assets run` makes a new one."
            )
        self._unload()
        return read_parts(pipeline.target)

    def _unload(self) -> None:
        self._engines.clear()
        gc.collect()  # an engine and its model's hooks refer to each other
