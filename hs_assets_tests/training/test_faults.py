"""Training that is stopped, runs out of memory, diverges or finds its checkpoint damaged."""

import pytest
import torch

from hs_assets.drafts.eagle3 import Eagle3
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.tiny import sums
from hs_assets_tests.support.training import DRAFT, Watcher, assert_same, trained

LOSS = Eagle3.loss
LONG = {"question": "What is long? " * 20, "answer": "This row is."}


@pytest.fixture
def pipeline(project):
    project.data(sums(0, 11))
    project.recipe(draft=DRAFT)
    return project.capture()


def checkpoints(project):
    return sorted(project.store.glob("checkpoints/*/*"))


def fail_in_backward(monkeypatch, when):
    """As a real failure does, it leaves some gradients added to and others not. The allocator's own error is raised."""

    def loss(draft, batch, step):
        hook = draft.fc.weight.register_hook(lambda grad: torch.empty(2**60) if when(batch) else grad)
        hooks.append(hook)
        if len(hooks) > 1:
            hooks.pop(0).remove()
        return LOSS(draft, batch, step)

    hooks = []
    monkeypatch.setattr(Eagle3, "loss", loss)


def test_sigterm_saves_the_step_and_a_damaged_checkpoint_is_skipped(project, pipeline):
    unbroken = trained(pipeline)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            trained(pipeline, progress=Watcher(1))
    assert [int(folder.name) for folder in checkpoints(project)] == [4, 6]
    file = next(checkpoints(project)[-1].glob("*/fc.weight.master.safetensors"))
    file.write_bytes(file.read_bytes()[:-4] + b"flip")
    resumed = trained(pipeline, progress=(watcher := Watcher()))
    assert "step 6 is unfinished or damaged" in watcher.said[0] and "after step 4" in watcher.said[1]
    assert_same(resumed, unbroken, bound=0)

    with pytest.raises(KeyboardInterrupt):
        trained(pipeline, progress=Watcher(1))
    (checkpoints(project)[0] / "manifest.json").write_text("{")
    assert_same(trained(pipeline), unbroken, bound=0)


def test_out_of_memory_splits_the_step_and_gives_the_same_draft(pipeline, monkeypatch):
    roomy = trained(pipeline)
    fail_in_backward(monkeypatch, lambda batch: len(batch.lengths) > 1)
    cramped = trained(pipeline, progress=(watcher := Watcher()))
    assert "Out of memory" in watcher.said[0] and cramped[1]["out_of_memory"] == []
    assert_same(cramped, roomy)


def test_a_sample_that_never_fits_is_dropped_and_counted_once_across_a_resume(project, monkeypatch):
    project.data([*sums(0, 3), LONG, *sums(3, 11)])
    project.recipe(draft=DRAFT, dataset={"chunk_rows": 100})
    pipeline = project.capture()
    fail_in_backward(monkeypatch, lambda batch: batch.lengths.max() > 80)
    unbroken = trained(pipeline)
    assert unbroken[1]["out_of_memory"] == [{"chunk": pipeline.inputs().chunks[0].digest, "row": 3}]
    with pytest.raises(KeyboardInterrupt):
        trained(pipeline, progress=Watcher(unbroken[1]["steps"] - 2))
    assert trained(pipeline)[1]["out_of_memory"] == unbroken[1]["out_of_memory"]


def test_a_device_that_fits_nothing_gives_no_draft(project, pipeline, monkeypatch):
    fail_in_backward(monkeypatch, lambda batch: True)
    monkeypatch.setattr("gc.collect", lambda: 0)  # for speed
    with pytest.raises(UserError, match="do not fit the device even alone"):
        trained(pipeline)
    assert project.count("drafts") == 0


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_step_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(project, monkeypatch, what):
    def spoilt(draft, batch, step):
        loss = LOSS(draft, batch, step)
        if step == 3 and what == "gradient":
            loss.register_hook(lambda grad: grad * torch.nan)
        return loss + torch.inf if step == 3 and what == "loss" else loss

    project.data(sums(0, 11))
    project.recipe(draft=DRAFT | {"checkpoint_seconds": 0})
    pipeline = project.capture()
    unbroken = trained(pipeline)
    monkeypatch.setattr(Eagle3, "loss", spoilt)
    with pytest.raises(UserError, match=f"The {what} is not finite at step 4"):
        trained(pipeline)
    assert (int(checkpoints(project)[-1].name), project.count("drafts")) == (3, 0)
    monkeypatch.setattr(Eagle3, "loss", LOSS)
    assert_same(trained(pipeline), unbroken, bound=0)
