import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.agreement import predict
from hs_assets.drafts.checkpoint_io import load_draft
from hs_assets.stages.worker import Worker
from hs_assets.target.weights import read_parts
from hs_assets.training.dataset import DraftDataset, pack
from hs_assets.training.split import validation_split
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.tiny import sums


@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.slow
def test_killed_and_resumed_training_equals_an_unbroken_run(project, dtype):
    project.data(sums(0, 24))
    project.recipe(draft={"epochs": 4, "batch_tokens": 128, "checkpoint_seconds": 0}, target={"dtype": dtype})
    pipeline = project.capture()
    artifact = pipeline.inputs().draft(pipeline.store)
    unbroken = Worker().draft(pipeline, pipeline.inputs())
    shutil.rmtree(project.store / "drafts")

    def past_the_first_epoch():
        names = pipeline.store.names(f"checkpoints/{pipeline.inputs().fingerprint}")
        return names and int(names[0]) > unbroken.facts["steps"] / 4

    project.kill_when(past_the_first_epoch, "run", "demo.yaml")
    assert not artifact.committed()
    project.run()
    resumed = artifact.manifest()
    assert resumed.facts["resumed_tokens"] > resumed.facts["tokens"] / 4
    assert resumed.files == unbroken.files  # their checksums
    assert resumed.facts["loss_curve"] == unbroken.facts["loss_curve"]
    assert not list((project.store / "checkpoints").iterdir())


def test_training_learns_and_reads_only_the_embedding_and_the_head(project, tmp_path):
    project.data(sums(0, 120))
    shutil.copytree(project.target, tmp_path / "model")
    project.recipe(
        draft={"epochs": 6, "batch_tokens": 128},
        target={"model": str(tmp_path / "model")},
        evaluation={"validation_share": 0.2},
    )
    pipeline = project.capture()
    inputs, file = pipeline.inputs(), Path(tmp_path, "model/model.safetensors")
    weights = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({k: v for k, v in weights.items() if "embed" in k or "lm_head" in k}, file)
    pipeline.store.guards.clear()  # which would refuse a target that has changed
    curve = Worker().draft(pipeline, inputs).facts["loss_curve"]
    assert curve[-1] < curve[0] - 0.3
    parts, corpus = read_parts(pipeline.target), DraftDataset(pipeline.store, inputs)
    draft = load_draft(pipeline.store.url(inputs.draft(pipeline.store).folder()), parts)
    batches = corpus.read([corpus.validation], torch.device("cpu"), torch.float32)
    assert predict(draft, parts.head, batches, Progress())["length"] > 1.3


def test_a_loss_that_is_not_finite_stops_the_run(project):
    project.data(sums(0, 24))
    project.recipe(draft={"learning_rate": 1e30, "batch_tokens": 64})
    pipeline = project.capture()
    with pytest.raises(UserError, match="loss is not finite"):
        Worker().draft(pipeline, pipeline.inputs())
    assert project.count("drafts") == 0


def test_the_split_is_stable_as_rows_arrive_and_follows_the_opening_turn(project):
    def held_out(rows):
        project.data(rows)
        pipeline = project.capture()
        corpus = DraftDataset(pipeline.store, pipeline.inputs())
        assert len(corpus.training) + len(corpus.validation) == len(rows)
        return sorted(corpus._index["split"][corpus.validation])

    project.recipe(evaluation={"validation_share": 0.3}, dataset={"chunk_rows": 100})
    before = held_out(sums(0, 30))
    assert held_out([row | {"answer": "Another answer."} for row in sums(0, 30)] + sums(0, 30)) == sorted(before * 2)


@given(st.lists(st.floats(0, 1, exclude_max=True), min_size=2, unique=True), st.floats(0.01, 0.99))
def test_each_side_of_the_split_gets_a_conversation(splits, share):
    assert 0 < validation_split(np.array(splits), share).sum() < len(splits)


@given(st.lists(st.integers(1, 50), min_size=1), st.integers(0, 80))
def test_packing_keeps_every_sample_once_and_within_the_batch(lengths, size):
    lengths, order = np.array(lengths), np.arange(len(lengths))[::-1]
    batches = pack(order, lengths, size)
    assert sorted(np.concatenate(batches)) == sorted(order)
    assert all(len(batch) == 1 or lengths[batch].sum() <= size for batch in batches)


def test_weights_set_how_often_each_dataset_is_seen(project):
    project.data(sums(0, 10), "rare.jsonl")
    project.data(sums(100, 130), "common.jsonl")
    project.recipe(datasets={"a": {"path": "rare.jsonl", "weight": 2.5}, "b": {"path": "common.jsonl", "weight": 0.5}})
    pipeline = project.capture()
    corpus, chunks = DraftDataset(pipeline.store, pipeline.inputs()), pipeline.inputs().chunks
    weights = np.repeat([{10: 2.5, 30: 0.5}[chunk.rows] for chunk in chunks], [chunk.rows for chunk in chunks])
    seen = np.array([np.bincount(corpus.epoch(0, epoch), minlength=40) for epoch in range(400)])
    assert np.abs(seen - weights)[:, corpus.training].max() == 0.5
    assert seen.mean(0)[corpus.training] == pytest.approx(weights[corpus.training], abs=0.1)
    assert not seen[:, corpus.validation].any()


@pytest.mark.parametrize("others", [0, 1])
def test_chats_that_all_open_alike_are_still_split_by_the_share(project, others):
    greeting = [{"role": "user", "content": "Hi"}]
    project.data(
        [{"messages": [*greeting, {"role": "assistant", "content": f"Hello {n}"}]} for n in range(100)]
        + sums(0, others)
    )
    project.recipe(evaluation={"validation_share": 0.2}, dataset={"chunk_rows": 200})
    pipeline = project.capture()
    assert 10 <= len(DraftDataset(pipeline.store, pipeline.inputs()).validation) <= 30
