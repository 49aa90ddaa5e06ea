"""Attempts at work that several recipes share."""

import time
from types import SimpleNamespace

import pytest

from hs_assets.defs.automation import retries
from hs_assets.defs.local.instance import local_instance
from hs_assets_tests.support.daemon import AT_ONCE, Daemon, describe
from hs_assets_tests.support.tiny import sums

NAMES = ("first", "second")


@pytest.fixture
def daemon(project):
    """For two recipes with one dataset and one target, which wait a minute after a failure."""
    project.data(sums(0, 8))
    for name in NAMES:
        project.recipe(name, automation=AT_ONCE | {"retry_seconds": 60, "max_attempts": 2})
    with local_instance() as instance:
        yield Daemon(project, instance)


@pytest.mark.parametrize("stage", ["source", "tokens"])
def test_recipes_that_share_an_asset_wait_and_give_up_together(project, daemon, monkeypatch, stage):
    daemon.settle(until=stage)
    for seconds in (61, 10_000):
        [request] = daemon.tick()
        assert describe(request).split()[0] == stage
        daemon.instance.report_run_failed(daemon.queue(request))
        assert daemon.tick() == []
        monkeypatch.setattr(retries, "time", SimpleNamespace(time=lambda ahead=seconds: time.time() + ahead))
    assert daemon.tick() == []
    for name in NAMES:
        [given_up] = project.status(name)["given_up"]
        assert (given_up["stage"], given_up["attempts"]) == (stage, 2)
