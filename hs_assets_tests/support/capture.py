from hs_assets.engines.torch.capture import TorchForward


def tokenized(project, rows, **sections):
    """The pipeline, its pairs of tokens and states, and an engine with small batches."""
    project.data(rows)
    project.recipe(**sections)
    pipeline = project.tokenize()
    digests = [chunk.digest for chunk in pipeline.chunks(pipeline.sources[0])]
    engine = TorchForward.load(pipeline.target, pipeline.states)
    engine.batch_tokens = 128
    return pipeline, [(pipeline.artifact("tokens", d), pipeline.artifact("states", d)) for d in digests], engine


class Altered:
    def __init__(self, engine, change):
        self.batch_tokens, self._engine, self._change = engine.batch_tokens, engine, change

    def __call__(self, samples):
        return self._change(self._engine(samples))
