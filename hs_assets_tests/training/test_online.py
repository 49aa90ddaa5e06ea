"""Online training, with no stored states. hs_assets_tests/vllm has the same for vLLM."""

import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hs_assets.engines.torch.capture import TorchForward
from hs_assets.recipe.methods import METHODS
from hs_assets.training import online
from hs_assets.training.loader import prefetch
from hs_assets.utils.errors import CheckFailed
from hs_assets_tests.support.online import drafted, pair, stop_and_resume_with_an_engine_apart
from hs_assets_tests.support.tiny import sums
from hs_assets_tests.support.training import DRAFT, assert_same


@pytest.mark.parametrize("method", METHODS)
def test_the_draft_is_the_one_from_stored_states(project, monkeypatch, method):
    monkeypatch.setattr(online, "WINDOW_TOKENS", 250)
    expected, pipeline = pair(project, DRAFT | {"type": method} | ({"depth": 1} if method[0] == "d" else {}))
    assert_same(drafted(pipeline), expected)
    assert not (project.store / "states").exists()


def test_the_recipe_has_no_states_asset_and_runs_to_its_evaluation(project):
    from hs_assets.defs.assets import build_assets

    project.data(sums(0, 11))
    project.recipe(draft=DRAFT, states={"keep": False, "engine": "torch"}, evaluation={"serve": False})
    assets = {asset.key.path[-1]: asset for asset in build_assets([project.pipeline().recipe])}
    assert "states" not in assets
    assert assets["draft"].dependency_keys == {assets["tokens"].key, assets["version"].key}
    project.run()
    status = project.status()
    assert "states" not in status["stages"] and status["drafts"][0]["predicted"]["length"] >= 1
    assert not (project.store / "states").exists()


def test_an_engine_that_runs_out_of_memory_is_asked_for_less(project, monkeypatch):
    expected, pipeline = pair(project)
    forward = TorchForward.__call__
    cramped = lambda engine, samples: torch.empty(2**60) if len(samples) > 1 else forward(engine, samples)  # noqa: E731
    monkeypatch.setattr(TorchForward, "__call__", cramped)
    assert_same(drafted(pipeline), expected)


def test_states_that_are_not_the_targets_stop_the_run(project, monkeypatch):
    _, pipeline = pair(project)
    forward = TorchForward.__call__
    monkeypatch.setattr(TorchForward, "__call__", lambda engine, samples: forward(engine, samples).roll(1, 1))
    with pytest.raises(CheckFailed):
        drafted(pipeline)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would need three GPUs")
@pytest.mark.slow
def test_ranks_share_an_engine_apart_and_sigterm_saves(project, monkeypatch):
    assert_same(*stop_and_resume_with_an_engine_apart(project, monkeypatch))


@given(st.lists(st.integers(1, 9), max_size=12), st.integers(1, 20))
def test_what_is_in_flight_stays_within_the_buffer(sizes, room):
    begun, taken = [], 0

    def work(place):
        begun.append(place)
        time.sleep(0.0001)
        return place

    for place in prefetch(work, range(len(sizes)), 4, room, sizes.__getitem__):
        waiting = np.array([sizes[other] for other in list(begun) if other >= place])
        assert place == taken and (waiting.sum() <= room or len(waiting) == 1)
        taken += 1
    assert taken == len(sizes)
