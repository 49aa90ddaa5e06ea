"""A whole engine in one module. `engines/test_table.py` adds it to a copy of the package.

It captures one conversation at a time in plain transformers, and gives the same answer to every prompt.
"""

import torch
from transformers import AutoModelForCausalLM

from hs_assets.engines.capture import SynchronousEngine
from hs_assets.engines.capture_check import CaptureCheck
from hs_assets.engines.generation import Reply

ANSWER = [40, 41, 42]


def why_unsupported(setup, task):
    return "it takes at most 1,000 tokens" if setup.max_length > 1000 else None


def load_capture(setup, spec, beside_trainer):
    forward = ToyForward(setup.target.load(AutoModelForCausalLM), spec.layers)
    return SynchronousEngine("toy", forward, CaptureCheck(setup.target, spec))


def load_generation(setup, options, progress):
    return ToyGenerationEngine()


class ToyForward:
    batch_tokens = 512

    def __init__(self, model, layers):
        self._model = model
        self._outputs = [*(layer + 1 for layer in layers), -1]  # transformers counts the embedding as 0

    @torch.no_grad()
    def __call__(self, samples):
        states = []
        for ids in samples:
            hidden = self._model(torch.tensor(ids, dtype=torch.long)[None], output_hidden_states=True).hidden_states
            states.append(torch.stack([hidden[output][0] for output in self._outputs], 1))
        return torch.cat(states)


class ToyGenerationEngine:
    concurrency = 4

    def __init__(self):
        self._finished = []

    def submit(self, key, request):
        self._finished.append((key, Reply(cut=False, token_ids=[*ANSWER, request.stop_ids[0]])))

    def collect(self):
        finished = self._finished
        self._finished = []
        return finished

    def close(self):
        pass
