"""Training with no stored states. hs_assets_tests/vllm has the same for vLLM."""

import multiprocessing
import os
import re
import tempfile
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hs_assets.drafts.methods import METHODS
from hs_assets.errors import CheckFailed
from hs_assets.stages import Worker
from hs_assets.states.torch_engine import TorchEngine
from hs_assets.training import live
from hs_assets.training.feeds import ahead
from hs_assets_tests.tiny import sums
from hs_assets_tests.training.helpers import DRAFT, Watcher, assert_same, take, trained


def pair(project, draft=DRAFT, cluster=None, **states):
    """The draft from stored states, and a pipeline for the same draft that keeps none, in a store that holds none."""
    project.data(sums(0, 11))
    states = {"engine": "torch", **states}
    project.recipe("stored", draft=draft, states={"engine": states["engine"], "codec": "bf16"})
    stored = project.capture("stored")
    expected = trained(stored)
    stored.store.delete("states")
    project.recipe(draft=draft, states={"keep": False, **states}, cluster=cluster or {})
    return expected, project.tokenize()


def drafted(pipeline, progress=None):
    Worker(progress).draft(pipeline, pipeline.inputs())
    return take(pipeline.store, pipeline.inputs())


@pytest.mark.parametrize("method", METHODS)
def test_the_draft_is_the_one_from_stored_states(project, monkeypatch, method):
    monkeypatch.setattr(live, "WINDOW_TOKENS", 250)
    expected, pipeline = pair(project, DRAFT | {"type": method} | ({"depth": 1} if method[0] == "d" else {}))
    assert_same(drafted(pipeline), expected)
    assert not (project.store / "states").exists()


def test_the_recipe_has_no_states_asset_and_runs_to_its_evaluation(project):
    from hs_assets.defs.assets import build_assets

    project.data(sums(0, 11))
    project.recipe(draft=DRAFT, states={"keep": False, "engine": "torch"}, evaluation={"serve": False})
    assets = {asset.key.path[-1]: asset for asset in build_assets([project.pipeline().recipe])}
    assert "states" not in assets and assets["draft"].dependency_keys == {assets["tokens"].key}
    project.run()
    status = project.status()
    assert "states" not in status["stages"] and status["drafts"][0]["predicted"]["length"] >= 1
    assert not (project.store / "states").exists()


def test_an_engine_that_runs_out_of_memory_is_asked_for_less(project, monkeypatch):
    expected, pipeline = pair(project)
    forward = TorchEngine.__call__
    cramped = lambda engine, samples: torch.empty(2**60) if len(samples) > 1 else forward(engine, samples)  # noqa: E731
    monkeypatch.setattr(TorchEngine, "__call__", cramped)
    assert_same(drafted(pipeline), expected)


def test_states_that_are_not_the_targets_stop_the_run(project, monkeypatch):
    _, pipeline = pair(project)
    forward = TorchEngine.__call__
    monkeypatch.setattr(TorchEngine, "__call__", lambda engine, samples: forward(engine, samples).roll(1, 1))
    with pytest.raises(CheckFailed):
        drafted(pipeline)


def stop_and_resume_with_an_engine_apart(project, monkeypatch, **states):
    """Two ranks share one engine until SIGTERM. One rank then goes on, with the engine in its own process."""
    draft, buffer = DRAFT | {"epochs": 8}, 200 * 4 * 64 * 4  # 200 tokens
    states |= {"buffer_gib": buffer / 2**30}
    expected, pipeline = pair(project, draft, {"gpus": {"draft": 2}}, gpus=[2], **states)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    scratch = tempfile.TemporaryDirectory()  # a short path, for the sockets
    before, sizes, done = files_in(project.folder), [], threading.Event()

    def watch():
        while not done.wait(0.05):
            files = files_in(project.folder) | files_in(scratch.name)
            sizes.append({file: size for file, size in files.items() if file not in before})

    def stop():
        done.set()
        Watcher().action()

    threading.Thread(target=watch, daemon=True).start()
    with scratch, monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tempfile, "tempdir", scratch.name)
        drafted(pipeline, Watcher(8, stop))
    most = max(sizes, key=lambda files: sum(files.values()))
    assert not multiprocessing.active_children() and sum(most.values()) < buffer, most
    project.recipe(draft=draft, states={"keep": False, **states})
    resumed = drafted(project.pipeline())
    assert resumed[1]["resumed_tokens"] > 2 * 200
    return resumed, expected


def files_in(folder):
    """But for checkpoints, compiled kernels, and the C++ header that torch preprocesses for those."""
    files = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {
        file: os.path.getsize(file)
        for file in files
        if not re.search(r"/checkpoints/|/compiled/|/header\.\w+$", file) and os.path.isfile(file)
    }


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would need three GPUs")
@pytest.mark.slow
def test_ranks_share_an_engine_apart_and_sigterm_saves(project, monkeypatch):
    assert_same(*stop_and_resume_with_an_engine_apart(project, monkeypatch))


@given(st.lists(st.integers(1, 9), max_size=12), st.integers(1, 20))
def test_what_is_under_way_stays_within_the_buffer(sizes, room):
    begun, taken = [], 0

    def work(place):
        begun.append(place)
        time.sleep(0.0001)
        return place

    for place in ahead(work, range(len(sizes)), 4, room, sizes.__getitem__):
        waiting = np.array([sizes[own] for own in list(begun) if own >= place])
        assert place == taken and (waiting.sum() <= room or len(waiting) == 1)
        taken += 1
    assert taken == len(sizes)
