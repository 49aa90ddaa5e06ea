"""Several ranks, as real processes that talk through gloo on loopback."""

import multiprocessing
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from hs_assets.drafts.eagle3 import Eagle3
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe.methods import METHODS
from hs_assets.stages.worker import Worker
from hs_assets.states.shards import Shard
from hs_assets.target.weights import read_parts
from hs_assets.training.dataset import DraftDataset
from hs_assets.training.distributed import Ranks
from hs_assets.training.launch import Node, engine_gpus, join_process_group
from hs_assets.training.schedule import Schedule, default_batch_tokens
from hs_assets.training.trainer import train
from hs_assets.utils.environment import LOOPBACK
from hs_assets.utils.processes import ChildKilled, ProcessSupervisor
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.tiny import sums
from hs_assets_tests.support.training import DRAFT, Watcher, assert_same, take, trained

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="two ranks would share one GPU")
CASES = {name: {"type": name, "optimizer": "adamw"} for name in METHODS} | {"muon": {"optimizer": "muon"}}
CASES |= {name: CASES[name] | {"depth": 2} for name in ("dflash", "dspark")}
CASES["eagle3"] |= {"state_weight": 16}


def as_a_rank(rank, folder, recipes, progress):
    """Train every recipe under ddp and fsdp. Rank 1 has too little memory for two samples of EAGLE3 at once."""
    join_process_group(dist.FileStore(f"{folder}/ranks"), rank, 2, "ddp")
    read, read_into, loss = [], Shard.read_into, Eagle3.loss

    def cramped(draft, batch, step):
        if rank and len(batch.lengths) > 1:
            raise torch.OutOfMemoryError
        return loss(draft, batch, step)

    Shard.read_into = lambda shard, entry, *rest: read.append(entry["tokens"]) or read_into(shard, entry, *rest)
    Eagle3.loss = cramped
    for pipeline in map(Pipeline, recipes):
        for parallel in ("ddp", "fsdp"):
            ranks, inputs, name = Ranks(rank, 2, parallel), pipeline.inputs(), f"{pipeline.recipe.name}-{parallel}"
            read.clear()
            if train(pipeline.store, inputs, read_parts(pipeline.target), Progress(), ranks=ranks):
                torch.save(take(pipeline.store, inputs), Path(folder, name))
            Path(folder, f"{name}-{rank}").write_text(str(sum(read)))


@pytest.mark.slow
@on_cpu
def test_two_ranks_give_the_weights_of_one_and_each_reads_its_share(project, tmp_path):
    project.data([row | {"answer": row["answer"] * (1 + 11 * (n == 4) + n % 2)} for n, row in enumerate(sums(0, 9))])
    for name, keys in CASES.items():
        project.recipe(name, draft=DRAFT | keys | {"batch_tokens": 140}, dataset={"chunk_rows": 5})
    pipelines = [project.capture(name) for name in CASES]
    with ProcessSupervisor(Progress()) as children:
        for rank in range(2):
            children.start(f"Rank {rank}", LOOPBACK, as_a_rank, rank, tmp_path, [one.recipe for one in pipelines])
        children.wait()
    for name, pipeline in zip(CASES, pipelines, strict=True):
        alone, corpus = trained(pipeline), DraftDataset(pipeline.store, pipeline.inputs())
        steps, lengths = Schedule(corpus, pipeline.inputs().settings), corpus.lengths
        assert {1, 3} <= set(np.diff(steps.starts))  # so a rank has at times less than the other, or nothing
        shares = [
            sum(lengths[Ranks(n, 2).local_samples(steps[s], lengths)].sum() for s in range(len(steps))) for n in (0, 1)
        ]
        assert sum(shares) == alone[1]["tokens"]
        for parallel in ("ddp", "fsdp"):
            together = torch.load(tmp_path / f"{name}-{parallel}")
            assert together[1]["ranks"] == 2
            assert_same(together, alone)
            # Clipping and AdamW both hide a gradient that is summed and not averaged. Its norm shows it.
            assert together[1]["gradient_norm"] == pytest.approx(alone[1]["gradient_norm"], rel=1e-3)
            if name not in ("eagle3", "muon"):  # which read again what did not fit
                read = [int((tmp_path / f"{name}-{parallel}-{rank}").read_text()) for rank in range(2)]
                assert read == [shares[0] + lengths[corpus.training].sum(), shares[1]]  # rank 0 calibrates


@on_cpu
@pytest.mark.slow
def test_a_run_killed_on_two_ranks_resumes_on_one_and_sees_each_sample_once_an_epoch(project, monkeypatch):
    def kill_a_rank():
        next(child for child in multiprocessing.active_children() if child.name == "Rank 1").kill()

    draft = DRAFT | {"epochs": 4}
    project.data(sums(0, 11))
    project.recipe(draft=draft)
    pipeline = project.capture()
    inputs, unbroken = pipeline.inputs(), trained(pipeline)
    project.recipe(draft=draft | {"checkpoint_seconds": 0}, cluster={"gpus": {"draft": 2}, "parallel": "fsdp"})
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    with pytest.raises(ChildKilled, match="Rank 1 ended with signal 9"):
        Worker(Watcher(5, kill_a_rank)).draft(project.pipeline(), project.pipeline().inputs())
    assert not multiprocessing.active_children()

    seen, loss = {}, Eagle3.loss

    def noted(draft, batch, step):
        seen[step] = [ids.tobytes() for ids in np.split(batch.input_ids, np.cumsum(batch.lengths)[:-1])]
        return loss(draft, batch, step)

    monkeypatch.setattr(Eagle3, "loss", noted)
    project.recipe(draft=draft)
    Worker().draft(project.pipeline(), inputs)
    resumed, after = take(pipeline.store, inputs), dict(seen)
    assert 5 <= min(after) < resumed[1]["steps"] and resumed[1]["ranks"] == 1
    assert_same(resumed, unbroken)
    trained(pipeline)
    assert after == {step: samples for step, samples in seen.items() if step >= min(after)}
    assert (
        list(Counter(sample for samples in seen.values() for sample in samples).values()) == [4] * resumed[1]["samples"]
    )


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_group_of_one_stops_and_resumes_in_the_other_way(project, tmp_path, monkeypatch, optimizer):
    """On a GPU this goes through NCCL, in bfloat16 and compiled."""
    project.data(sums(0, 11))
    project.recipe(draft=DRAFT | {"optimizer": optimizer}, target={"dtype": "bfloat16"}, states={"engine": "torch"})
    pipeline = project.capture()
    alone = trained(pipeline)
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    join_process_group(dist.FileStore(str(tmp_path / "ranks")), 0, 1, "auto")
    try:
        for first, second in (("ddp", "fsdp"), ("fsdp", "auto")):
            with pytest.raises(KeyboardInterrupt):
                trained(pipeline, progress=Watcher(2), ranks=Ranks(0, 1, first))
            resumed = trained(pipeline, ranks=Ranks(0, 1, second))
            assert resumed[1]["resumed_tokens"]
            assert_same(resumed, alone, bound=0.02 if torch.cuda.is_available() else 0)
    finally:
        dist.destroy_process_group()


@given(st.lists(st.integers(1, 500), max_size=40), st.integers(1, 9))
def test_shares_hold_every_sample_once_and_differ_by_a_sample_at_most(lengths, size):
    lengths, samples = np.array(lengths, np.int64), np.arange(len(lengths))[::-1]
    shares = [Ranks(rank, size).local_samples(samples, lengths) for rank in range(size)]
    assert sorted(np.concatenate(shares)) == sorted(samples)
    assert np.ptp([lengths[share].sum() for share in shares]) <= lengths.max(initial=0)


def test_the_default_batch_grows_with_the_corpus():
    sizes = {10**5: 400, 10**8: 8192, 3 * 10**9: 57344, 10**12: 2**19}
    assert {tokens: default_batch_tokens(tokens) for tokens in sizes} == sizes


@pytest.mark.parametrize(
    ("states", "ranks", "groups"),
    [
        ({"engine": "torch"}, 4, []),
        ({"engine": "vllm"}, 1, []),
        ({"engine": "vllm"}, 2, [[0], [1]]),
        ({"engine": "vllm", "engine_args": {"tensor_parallel_size": 4}}, 2, [[0, 1, 2, 3]]),
        ({"engine_args": {"tensor_parallel_size": 2}, "gpus": [2, 3, 6, 7]}, 1, [[2, 3], [6, 7]]),
    ],
)
def test_engines_get_the_gpus_that_the_recipe_names(project, states, ranks, groups):
    project.recipe(states={"keep": False, **states})
    assert engine_gpus(project.pipeline().recipe, Node(ranks)) == groups
