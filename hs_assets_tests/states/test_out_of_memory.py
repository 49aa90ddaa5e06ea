"""An engine that runs out of memory."""

import pytest
import torch

from hs_assets.engines.capture import CaptureResult, SynchronousEngine
from hs_assets.engines.table import load_capture_engine
from hs_assets.stages.worker import Worker
from hs_assets.states.capture import capture
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.capture import tokenized
from hs_assets_tests.support.stores import live_states
from hs_assets_tests.support.tiny import sums


class Cramped(SynchronousEngine):
    """Reads ahead, as vLLM does. The allocator itself refuses a batch that is too large."""

    def __init__(self, pipeline, room):
        real = load_capture_engine(pipeline.target, pipeline.states, pipeline.recipe.states, 1024)
        super().__init__(real.name, real.forward, real.check)
        self.room = room

    def stream(self, requests, held_tokens):
        for request in list(requests):
            torch.empty(2**60 if sum(map(len, request.samples)) > self.room else 0, dtype=torch.uint8)
            yield CaptureResult(self.forward(request.samples))


def long(row):
    return row | {"answer": row["answer"] * 20}


@pytest.mark.slow
def test_smaller_batches_give_the_same_states_and_a_row_too_long_for_any_is_counted(project):
    rows = sums(0, 25)
    for number in (0, 15, 19, 24):  # the first of a chunk, the last, one between, and one alone
        rows[number] = long(rows[number])
    pipeline, pairs, engine = tokenized(project, rows, states={"codec": "bf16", "engine": "torch"})
    list(capture(pairs, pipeline.states, lambda: engine, Progress()))
    roomy = {name: sample for name, sample in live_states(pipeline).items() if len(sample[0]) < 100}
    pipeline.store.delete("states")
    manifests = list(capture(pairs, pipeline.states, lambda: Cramped(pipeline, 100), Progress()))
    torch.testing.assert_close(live_states(pipeline), roomy, rtol=0.01, atol=1e-3)
    assert [[drop["row"] for drop in manifest.facts["drops"]] for manifest in manifests] == [[0], [7], [3], [0]]
    assert all("layer_error" in manifest.facts["capture_check"] for manifest in manifests[:3])
    state = project.status()["rows"]
    assert (state["read"], state["kept"], state["dropped"]) == (25, 21, {"out of memory": 4})
    assert 0 < Worker().draft(pipeline, pipeline.inputs()).facts["samples"] < 21


@pytest.mark.parametrize(("rows", "room"), [(sums(0, 1), 0), (list(map(long, sums(0, 8))), 100)])
def test_a_device_that_is_too_full_drops_nothing(project, rows, room):
    pipeline, pairs, _ = tokenized(project, rows, states={"engine": "torch"})
    with pytest.raises(UserError, match=r"runs out of memory.*lower tokens\.max_length"):
        list(capture(pairs, pipeline.states, lambda: Cramped(pipeline, room), Progress()))
    assert project.count("states") == 0
