"""Tokenized chunks and small engines, for tests of `capture`."""

from hs_assets.engines.capture import CaptureResult, SynchronousEngine
from hs_assets.engines.torch.capture import TorchForward


def tokenized(project, rows, **sections):
    """Return the pipeline, its pairs of tokens and states, and an engine with small batches."""
    project.data(rows)
    project.recipe(**sections)
    pipeline = project.tokenize()
    digests = [chunk.digest for chunk in pipeline.chunks(pipeline.sources[0])]
    pairs = [(pipeline.artifact("tokens", digest), pipeline.artifact("states", digest)) for digest in digests]
    return pipeline, pairs, SmallBatches(TorchForward.load(pipeline.target, pipeline.states))


class SmallBatches(SynchronousEngine):
    """The torch engine with no capture check. A test may also call it for the states of one batch."""

    def __init__(self, forward):
        super().__init__("torch", forward, None)
        self.batch_tokens = 128

    def __call__(self, samples):
        return self.forward(samples)


class Altered(SynchronousEngine):
    """An engine whose states pass through `change`."""

    def __init__(self, engine, change, check=None):
        super().__init__(engine.name, engine, check)
        self._change = change

    def stream(self, requests, held_tokens):
        for result in super().stream(requests, held_tokens):
            yield CaptureResult(self._change(result.states))
