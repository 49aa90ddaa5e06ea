import multiprocessing
import os
import re
import tempfile
import threading

import pytest

from hs_assets.stages.worker import Worker
from hs_assets_tests.support.tiny import sums
from hs_assets_tests.support.training import DRAFT, Watcher, take, trained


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
