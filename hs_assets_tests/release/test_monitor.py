"""The monitor, against scripted servers whose pages prometheus_client writes. vllm/test_loop.py uses a real vLLM."""

import shutil
import socket
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Counter, generate_latest

from hs_assets.defs import keys, queries
from hs_assets.defs.local.instance import local_instance
from hs_assets.registry.production import Counts, Production, Reading, refresh_request
from hs_assets.release import gate, scrape
from hs_assets.release.index import render_index
from hs_assets.release.monitor import take_reading
from hs_assets.stages.worker import Worker
from hs_assets_tests.support.daemon import AT_ONCE, Daemon
from hs_assets_tests.support.endpoint import endpoint
from hs_assets_tests.support.nights import write_recipe
from hs_assets_tests.support.tiny import sums


class Server:
    def __init__(self):
        self.is_up, self.has_start_time, self.headers = True, True, {}
        self.left_out = None  # the lines that hold this
        self.restart()

    def restart(self):
        self.registry = CollectorRegistry()
        self.steps = Counter("vllm:spec_decode_num_drafts", "", ["engine"], registry=self.registry).labels("0")
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        accepted = Counter(name, "", ["engine", "position"], registry=self.registry)
        self.accepted = [accepted.labels("0", position) for position in (0, 1)]

    def decode(self, steps, *accepted):
        self.steps.inc(steps)
        for counter, count in zip(self.accepted, accepted, strict=False):
            counter.inc(count)

    def __call__(self, *_):
        lines = generate_latest(self.registry).splitlines(keepends=True)
        lines = [line for line in lines if not self.left_out or self.left_out not in line]
        page = b"".join(line for line in lines if self.has_start_time or b"_created" not in line)
        return (200, page, self.headers) if self.is_up else None


@pytest.fixture
def watch(project):
    with ExitStack() as stack:

        def watch(*servers, **sections):
            urls = [stack.enter_context(endpoint(server)) for server in servers]
            write_recipe(project, monitor={"metrics_url": urls, "min_steps": 100, "patience": 2}, **sections)

        yield watch


def read(project):
    pipeline = project.pipeline()
    return take_reading(pipeline, pipeline.releases())[0]


def counted(project):
    reading = read(project).readings[-1]
    return reading.steps, *reading.accepted


@pytest.mark.parametrize("has_start_time", [True, False])
def test_replicas_are_added_up_through_restarts_and_outages(released, watch, has_start_time):
    one, other = Server(), Server()
    one.has_start_time = other.has_start_time = has_start_time
    watch(one, other)
    one.decode(900, 9, 9)
    assert counted(released) == (0,)
    one.decode(10, 8, 4)
    other.decode(20, 10, 5)
    assert counted(released) == (30, 18, 9)

    one.restart()
    one.decode(5, 4, 3)
    other.decode(7, 1, 1)
    other.is_up = False
    assert counted(released) == (5, 4, 3)
    [problem] = released.status()["production"]["problems"]
    assert "cannot be reached" in problem
    other.is_up = True
    assert counted(released) == (7, 1, 1)
    assert released.status()["production"]["problems"] == []


def test_replicas_behind_a_load_balancer_are_told_apart(released, watch):
    servers = [Server(), Server()]
    servers[1].decode(500, 400, 300)
    watch(lambda *_: servers.reverse() or servers[0]())
    assert [counted(released), counted(released)] == [(0,), (0,)]
    for server in servers:
        server.decode(10, 2, 1)
    assert [counted(released), counted(released)] == [(10, 2, 1), (10, 2, 1)]


def test_every_address_of_a_host_is_a_replica(monkeypatch):
    found = [(socket.AF_INET, ("127.0.0.2", 0)), (socket.AF_INET6, ("::1", 0)), (socket.AF_INET, ("127.0.0.1", 0))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    urls = scrape._replica_urls("http://me:word@vllm:8000/metrics")
    assert urls == ["http://me:word@127.0.0.1:8000/metrics", "http://me:word@127.0.0.2:8000/metrics"]


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ((404, b""), "status 404"),
        ((200, b"<html>\xff"), "no counters of speculative decoding"),
        ((200, f"{scrape.STEPS} NaN\n{scrape.ACCEPTED} 1".encode()), "cannot be read"),
        ((200, f"{scrape.STEPS}{{engine=".encode()), "cannot be read"),
    ],
)
def test_a_page_that_is_not_vllms_is_named_without_its_url(reply, problem):
    with endpoint(lambda *_: reply) as url:
        engines, [said] = scrape.scrape([f"{url}?key=hunter2"])
    assert engines == [] and problem in said and "hunter2" not in said


@pytest.mark.parametrize("mistyped", ["http://127.0.0..1/metrics", "http://me:€@127.0.0.1:1/metrics"])
def test_a_url_that_requests_cannot_use_does_not_stop_the_reading_of_the_others(mistyped):
    with endpoint(Server()) as url:
        [engine], [said] = scrape.scrape([mistyped, url])
    assert engine.host in url and "cannot be reached" in said


def test_a_server_of_another_draft_is_not_counted(twice_released, watch):
    stale, swapping = Server(), Server()
    swapping.headers = {"x-draft-version": "v0002"}
    watch(stale, swapping)
    read(twice_released)
    gate.set_release(twice_released.pipeline(), None)
    swapping.headers = {"x-draft-version": "v0001"}
    for expected in [(0,), (10, 2, 1)]:  # the first ten steps may be either draft's
        stale.decode(1000)
        swapping.decode(10, 2, 1)
        assert counted(twice_released) == expected
    [problem] = twice_released.status()["production"]["problems"]
    assert "does not serve v0001 yet" in problem


def test_only_a_lasting_drop_counts_and_it_ends_with_a_good_window(released, watch, cli):
    server = Server()
    watch(server)
    read(released)
    dropped = []
    for decoded in [(100, 0), (100, 100, 100), (100, 0), (60, 0), (60, 0), (0,), (100, 100, 100)]:
        server.decode(*decoded)
        dropped.append(bool(read(released).drop))
        assert bool(refresh_request(released.pipeline().releases())) == dropped[-1]
    assert dropped == [False, False, False, False, True, True, False]
    promised = 1 + sum(released.status()["drafts"][0]["predicted"]["per_position"][:2])
    assert f"length of 3.00 in production, against {promised:.2f}" in cli("status", "demo.yaml")[1]


def test_a_version_with_no_evaluation_shows_what_production_accepted(released, watch):
    shutil.rmtree(released.store / "evaluations")
    server = Server()
    watch(server)
    read(released)
    server.decode(100, 80, 50)
    read(released)
    production = released.status()["production"]
    assert (production["acceptance_length"], production["expected_length"]) == (pytest.approx(2.3), None)
    assert production["message"] == "v0001 has an acceptance length of 2.30 in production."
    assert "v0001: 2.30 at" in render_index(released.pipeline().releases(), with_links=False)


@pytest.mark.parametrize("by_position", [True, False])
def test_a_server_that_drafts_less_under_load_has_not_dropped(released, watch, by_position):
    server = Server()
    if by_position:
        verified = Counter(scrape.VERIFIED, "", ["engine", "position"], registry=server.registry)
        first, _ = verified.labels("0", 0), verified.labels("0", 1)
    else:
        first = Counter(scrape.DRAFTED, "", ["engine"], registry=server.registry).labels("0")
    watch(server)
    share = read(released).expected["v0001"][0]
    for _ in range(2):
        server.decode(1000, round(1000 * share))
        first.inc(1000)
        assert not read(released).drop
    production = released.status()["production"]
    assert production["acceptance_length"] == pytest.approx(production["expected_length"], abs=0.001)


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 50), st.sampled_from(["v1", "v2"]))))
def test_adding_up_old_readings_loses_no_step(readings):
    production, now = Production(), datetime(2027, 1, 1, tzinfo=UTC)
    for hours, steps, version in readings:
        now += timedelta(hours=hours)
        production.add(Reading(steps=steps, accepted=[steps // 2], time=now, version=version))
    for version in ("v1", "v2"):
        total = Counts.total(reading for reading in production.readings if reading.version == version)
        assert total.steps == sum(steps for _, steps, name in readings if name == version)


@pytest.mark.slow
def test_a_drop_fails_the_check_and_gets_one_refresh_of_rows_that_would_have_waited(released, watch):
    server = Server()
    watch(server, automation=AT_ONCE | {"new_files": "nightly", "min_new_share": 0.5})
    with local_instance() as instance:
        daemon = Daemon(released, instance)
        daemon.settle()
        released.data(sums(0, 72))
        assert daemon.settle() == []
        server.is_up = False
        assert daemon.monitor() == "WARN"
        assert queries.latest_metadata(instance, keys.asset_key("monitor", released.pipeline().recipe)) == {
            "engines": 0
        }
        server.is_up = True
        outcomes = []
        for decoded in [(0,), (100, 100, 100), (100, 0), (100, 0)]:
            server.decode(*decoded)
            outcomes.append(daemon.monitor())
        assert outcomes == ["WARN", "passed", "passed", "ERROR"]
        assert daemon.settle()[-1] == "release v0002"
        released.data(sums(0, 73))
        assert daemon.settle() == []


def test_a_page_that_lacks_a_series_is_no_restart(released, watch):
    server = Server()
    server.decode(900, 9, 9)
    watch(server)
    read(released)
    server.left_out = b'position="1"'
    server.decode(10, 8, 4)
    assert counted(released) == (0,)
    server.left_out = None
    assert counted(released) == (0,)
    server.decode(20, 10, 5)
    assert counted(released) == (20, 10, 5)


def test_a_release_that_was_evaluated_at_another_temperature_keeps_its_line_but_is_not_judged(released, watch):
    before = released.status()["drafts"][0]
    server = Server()
    watch(server, evaluation={"temperature": 0.5})
    assert before["command"] and released.status()["drafts"][0] == before
    for _ in range(3):
        server.decode(100, 0)
        production = read(released)
    assert not production.drop and "at temperature 0, and evaluation.temperature is now 0.5" in production.problems[0]
    pipeline = released.pipeline()
    Worker().evaluation(pipeline, pipeline.releases().released.inputs)
    production = read(released)
    assert production.drop and not production.problems
