"""What the tests of training share."""

import os
import signal

import safetensors.torch
import torch

from hs_assets.drafts.checkpoint_io import WEIGHTS
from hs_assets.target.weights import read_parts
from hs_assets.training.trainer import train
from hs_assets.utils.progress import Progress

# A rate this low keeps AdamW from blowing rounding up, and still moves every weight far more than rounding does.
DRAFT = {"epochs": 2, "batch_tokens": 100, "learning_rate": 1e-3}


class Watcher(Progress):
    """Calls `action` once so many steps have been reported."""

    def __init__(self, steps=None, action=lambda: os.kill(os.getpid(), signal.SIGTERM)):
        self.steps = steps
        self.action = action
        self.said = []
        self.amounts = []
        self.metrics = {}

    def start(self, label, total, unit, done=0):
        self.total, self.done = total, done

    def say(self, message):
        self.said.append(message)

    def measure(self, step, metrics):
        self.metrics[step] = metrics

    def advance(self, amount, note=""):
        self.amounts.append(amount)
        if len(self.amounts) == self.steps:
            self.action()


def take(store, inputs):
    """A committed draft's tensors and facts. It is removed, so that it can be trained again."""
    draft = inputs.draft(store)
    taken = safetensors.torch.load(draft.read(WEIGHTS)), draft.manifest().facts
    store.delete(draft.path)
    return taken


def trained(pipeline, inputs=None, progress=None, **options):
    inputs = inputs or pipeline.inputs()
    train(pipeline.store, inputs, read_parts(pipeline.target), progress or Progress(), **options)
    return take(pipeline.store, inputs)


def assert_same(ours, expected, bound=2e-4):
    """Within rounding: each tensor's distance, against its size. Halving one step's loss is four times over."""
    assert ours[0].keys() == expected[0].keys()
    for name, tensor in expected[0].items():
        assert ours[0][name].dtype == tensor.dtype
        assert (ours[0][name].double() - tensor.double()).norm() <= bound * tensor.double().norm(), name
    torch.testing.assert_close(ours[1]["loss_curve"], expected[1]["loss_curve"], rtol=5 * bound, atol=0)
