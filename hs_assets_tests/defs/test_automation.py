"""The sensor and the schedule, on a real instance with the real stages."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import dagster as dg
import pytest
from dagster._core.execution.backfill import BulkActionStatus, PartitionBackfill

from hs_assets.defs import keys, queries
from hs_assets.defs.local.instance import local_instance
from hs_assets.store.artifacts import Artifact
from hs_assets.store.locks import run_lock
from hs_assets.tools.gc_roots import record_gc_root
from hs_assets.training.checkpoints import Checkpoints
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.daemon import AT_ONCE, Daemon, describe
from hs_assets_tests.support.project import Project
from hs_assets_tests.support.tiny import ROOT, sums

pytestmark = pytest.mark.slow


@pytest.fixture
def start(project):
    with local_instance() as instance:

        def start(automation=None, **recipe):
            project.recipe(automation=AT_ONCE | (automation or {}), **recipe)
            return Daemon(project, instance)

        yield start


def ticked(daemon):
    return [describe(request) for request in daemon.tick()]


def later(monkeypatch, seconds):
    from hs_assets.defs.automation import retries

    monkeypatch.setattr(retries, "time", type("Clock", (), {"time": lambda: time.time() + seconds}))


def test_a_dropped_file_becomes_a_draft_and_a_second_costs_only_its_own_chunk(project, start):
    daemon = start(dataset={"path": "drop"})
    assert daemon.settle() == []
    assert "drop does not exist" in daemon.said
    project.data(sums(0, 12), "drop/first.jsonl")
    first = ["source", "conversations 0-1", "pin", "tokens 0-1", "states 0", "states 1", "version"]
    assert daemon.settle() == [*first, "draft v0001", "evaluation v0001", "release v0001"]
    project.data(sums(12, 16), "drop/team/second.jsonl")
    second = [
        "source",
        "conversations 2",
        "tokens 2",
        "states 2",
        "version",
        "draft v0002",
        "evaluation v0002",
        "release v0002",
    ]
    assert daemon.settle() == second
    assert [draft["released"] for draft in project.status()["drafts"]] == [False, True]
    assert project.run() == 0

    shutil.rmtree(
        project.store / project.pipeline().artifact("states", project.pipeline().inputs().chunks[0].digest).path
    )
    assert [run.split()[0] for run in daemon.settle()] == ["states"]


def test_a_file_is_left_alone_while_it_grows(project, start, monkeypatch):
    daemon = start({"settle_seconds": 60})
    for seconds, rows in ((0, 4), (100, 8)):
        later(monkeypatch, seconds)
        project.data(sums(0, rows))
        assert ticked(daemon) == []
    later(monkeypatch, 150)
    assert ticked(daemon) == []
    later(monkeypatch, 170)
    assert ticked(daemon) == ["source"]


def test_the_night_makes_a_version_only_if_the_inputs_changed(project, start):
    project.data(sums(0, 8))
    daemon = start({"new_files": "nightly", "cron": "30 3 * * *", "timezone": "Asia/Tokyo"})
    schedule = daemon.repository.get_schedule_def("nightly_demo")
    assert (schedule.cron_schedule, schedule.execution_timezone) == ("30 3 * * *", "Asia/Tokyo")
    project.run()
    assert daemon.settle() == []
    assert [daemon.execute(request) for request in daemon.night()] == [True]
    assert daemon.settle() == ["version"]

    file = project.data(sums(0, 12))
    assert daemon.settle() == []
    away = file.rename(file.with_suffix(".away"))
    assert [daemon.execute(request) for request in daemon.night()] == [False]
    away.rename(file)
    new = [
        "source",
        "conversations 1",
        "tokens 1",
        "states 1",
        "version",
        "draft v0002",
        "evaluation v0002",
        "release v0002",
    ]
    assert daemon.settle() == new

    daemon.queue(*daemon.night())
    assert daemon.night() == []


def test_a_draft_is_given_up_on_only_when_its_attempts_save_no_checkpoint(project, start, monkeypatch):
    def preempted(self, step, state, real=Checkpoints.save):
        if step <= 4:
            real(self, step, state)
        raise UserError("The node is gone.")

    project.data(sums(0, 8))
    monkeypatch.setattr(Checkpoints, "save", preempted)
    daemon = start(draft={"epochs": 2, "batch_tokens": 1, "checkpoint_seconds": 0})
    assert daemon.settle().count("draft v0001!") == 4 + 2
    assert "Gave up on draft of version v0001 after 3 attempts" in daemon.said


def poison(monkeypatch, poisoned):
    """Unlike damage, which is repaired, this stays."""

    def refuse(artifact, name, real=Artifact.open):
        if artifact.path == poisoned.path:
            raise UserError(f"{name} cannot be read.")
        return real(artifact, name)

    monkeypatch.setattr(Artifact, "open", refuse)


def test_damage_that_a_step_meets_is_repaired_and_a_lost_store_is_not_left_materialized(project, start):
    project.data(sums(0, 16))
    daemon = start(evaluation={"serve": False})
    daemon.settle(until="draft")
    pipeline = project.pipeline()
    first, second = (chunk.digest for chunk in pipeline.chunks(*pipeline.sources))
    (project.store / pipeline.artifact("states", first).path / "manifest.json").unlink()
    (project.store / pipeline.artifact("conversations", second).folder() / "conversations.parquet").unlink()
    assert not pipeline.artifact("conversations", second).confirm_or_discard()
    log = daemon.settle(until="evaluation")
    assert [run for run in log if not run.startswith("conversations")] == [
        *("source", "draft v0001!", "states 0", "draft v0001")
    ]

    shutil.rmtree(project.store)
    daemon.tick()
    states = keys.asset_key("states", pipeline.recipe, *pipeline.sources)
    assert daemon.instance.get_materialized_partitions(states) == set()


def test_a_poisoned_chunk_is_given_up_on_and_can_be_skipped(project, start, cli, monkeypatch):
    project.data(sums(0, 24))
    daemon = start(cluster={"chunks_per_op": 4})
    daemon.settle(until="states")
    pipeline = project.pipeline()
    poison(monkeypatch, pipeline.artifact("tokens", pipeline.chunks(*pipeline.sources)[0].digest))
    assert daemon.settle() == ["states 0-2!", "states 0-2!", "states 0!", "states 1-2"]
    assert "skip_chunks" in daemon.said
    (stuck,) = json.loads(cli("status", "demo.yaml", "--json")[1])["given_up"]
    assert (stuck["stage"], stuck["dataset"], stuck["partition"], stuck["attempts"]) == ("states", "main", "000000", 3)
    assert stuck["error"].startswith("samples.parquet")
    assert "add 0 to datasets.main.skip_chunks" in cli("status", "demo.yaml")[1]

    daemon = start(cluster={"chunks_per_op": 4}, dataset={"skip_chunks": [0]})
    assert daemon.settle() == ["version", "draft v0001", "evaluation v0001", "release v0001"]
    state = project.status()
    assert (state["rows"]["kept"], state["rows"]["dropped"], state["given_up"]) == (16, {"in a skipped chunk": 8}, [])


def test_a_stage_that_reports_only_at_its_end_counts_the_chunk_that_stopped_it(project, start, monkeypatch):
    project.data(sums(0, 24))
    daemon = start({"max_attempts": 2})
    daemon.settle(until="tokens")
    pipeline = project.pipeline()
    poison(monkeypatch, pipeline.artifact("conversations", pipeline.chunks(*pipeline.sources)[1].digest))
    assert daemon.settle(until="states") == ["tokens 0-2!", "tokens 0", "tokens 1!", "tokens 2"]


def test_what_a_run_or_a_backfill_has_in_flight_is_left_alone(project, start, monkeypatch):
    project.data(sums(0, 40))
    daemon = start({"retry_seconds": 60}, cluster={"chunks_per_op": 2})
    daemon.settle(until="states")
    first, *_ = daemon.tick()
    assert ticked(daemon) == ["states 0-1", "states 2-3", "states 4"]
    run = daemon.queue(first)
    assert ticked(daemon) == ["states 2-3", "states 4"]
    daemon.instance.report_run_failed(run)
    assert ticked(daemon) == ["states 1-2", "states 3-4"]
    later(monkeypatch, 61)
    assert ticked(daemon) == ["states 0-1", "states 2-3", "states 4"]

    backfill = PartitionBackfill.from_asset_partitions(
        backfill_id="held",
        asset_graph=daemon.repository.asset_graph,
        partition_names=["000000"],
        asset_selection=first.asset_selection,
        backfill_timestamp=time.time(),
        tags={},
        dynamic_partitions_store=daemon.instance,
        all_partitions=False,
        title=None,
        description=None,
        run_config=None,
    )
    daemon.instance.add_backfill(backfill)
    assert ticked(daemon) == []
    daemon.instance.update_backfill(backfill.with_status(BulkActionStatus.CANCELED))
    with run_lock("demo"):
        assert ticked(daemon) == []
    Path(run_lock("demo").lock_file).touch()  # it and its run are left by a kill
    daemon.queue(first.with_replaced_attrs(tags={**first.tags, queries.LOCAL_RUN: "demo", queries.RECIPE: ""}))
    assert len(ticked(daemon)) == 3


def test_a_range_is_in_flight_and_counted_as_failed_in_dagsters_order_of_keys(project, start):
    """A chunk is added late if it had no rows when Dagster's database was rebuilt, and they come back."""
    project.data(sums(0, 16))
    daemon = start({"max_attempts": 1})
    daemon.instance.add_dynamic_partitions(keys.chunk_partitions(*project.pipeline().sources), ["000001"])
    daemon.execute(*daemon.tick())
    assert ticked(daemon) == ["conversations 1-0", "pin"]
    run = daemon.queue(daemon.tick()[0])
    assert ticked(daemon) == ["pin"]
    daemon.instance.report_run_failed(run)
    assert ticked(daemon) == ["conversations 0", "pin"]
    assert [stuck["partition"] for stuck in project.status()["given_up"]] == ["000001"]


def test_a_credential_in_an_error_reaches_neither_a_tick_nor_the_version_step(project, start, monkeypatch):
    def fail(*_):
        raise OSError(f"refused {os.environ['HF_TOKEN']}")

    project.data(sums(0, 8))
    daemon = start()
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    monkeypatch.setattr("hs_assets.defs.automation.reconcile.record_gc_root", fail)
    monkeypatch.setattr("hs_assets.defs.steps.invalidate_lost", fail)
    assert not daemon.tick() and "refused ***" in daemon.said
    assert not daemon.execute(dg.RunRequest(job_name="prepare_demo"))
    events = str(daemon.instance.all_logs(daemon.instance.get_runs()[0].run_id))
    assert "refused ***" in events and "hf_0123456789" not in events


def test_a_fault_that_is_not_in_the_chunks_stops_the_stage(project, start):
    project.data(sums(0, 8))
    daemon = start({"max_attempts": 1}, dataset={"chunk_rows": 1})
    daemon.settle(until="states")
    for request in daemon.tick()[:5]:
        daemon.queue(request, dg.DagsterRunStatus.FAILURE)
    assert ticked(daemon) == []
    assert "on hold" in daemon.said


def test_a_model_is_not_loaded_for_part_of_a_batch_while_the_rest_is_on_its_way(project, start):
    project.data(sums(0, 18))
    daemon = start(dataset={"chunk_rows": 1}, cluster={"chunks_per_op": 10})
    daemon.settle(until="tokens")
    first, second = daemon.tick()
    daemon.execute(first)
    assert ticked(daemon) == ["tokens 16-17", "states 0-9"]
    daemon.execute(second)
    assert ticked(daemon) == ["states 0-9", "states 10-17"]


def test_the_end_of_a_batch_waits_for_its_start(project, start):
    project.data(sums(0, 18))
    daemon = start(dataset={"chunk_rows": 1}, cluster={"chunks_per_op": 10})
    daemon.settle(until="tokens")
    _, second = daemon.tick()
    daemon.execute(second)
    assert ticked(daemon) == ["tokens 0-15"]


def test_recipes_that_share_work_request_it_once_and_broken_ones_stop_no_other(project, start):
    project.data(sums(0, 8))
    project.recipe("twin", automation=AT_ONCE, draft={"epochs": 2})
    project.recipe("bad_cron", automation={"cron": "at night"})
    project.recipe("no_model", target={"model": "./absent"}, automation=AT_ONCE)
    project.recipe("off", dataset={"limit": 4}, automation=AT_ONCE | {"enabled": False})
    daemon = start()
    assert daemon.settle(until="states") == ["source", "conversations 0", "pin", "pin", "tokens 0"]
    daemon.queue(*daemon.tick())
    project.recipe("new")
    assert ticked(daemon) == []
    for words in ("bad_cron.yaml: 'automation.cron'", "absent, which does not exist", "new.yaml changed. Reload"):
        assert words in daemon.said


def test_a_recipe_whose_name_is_taken_gets_no_runs_and_stops_none_that_shares_its_assets(project, start):
    other = Project(project.folder / "other", project.target)
    other.data(sums(8, 16))
    other.recipe("chat")
    record_gc_root(other.pipeline("chat"))
    project.data(sums(0, 8))
    project.recipe("chat", automation=AT_ONCE)
    daemon = start()
    assert daemon.settle(until="pin") == ["source"]
    assert [request.tags[queries.RECIPE] for request in daemon.tick()] == ["demo", "demo"]
    assert project.status()["rows"]["kept"] == 8 and "other/chat.yaml" in project.status("chat")["name_held_by"]


def test_a_tick_opens_no_data_and_no_model(project, start):
    project.data(sums(0, 8))
    project.data(sums(100, 104), "prompts.jsonl")
    daemon = start(evaluation={"prompts": "prompts.jsonl"})
    script = f"""
import sys
from pathlib import Path
from types import SimpleNamespace
from hs_assets.defs.local.instance import local_instance
from hs_assets_tests.support.daemon import Daemon, describe
def refuse(event, arguments):
    name = str(arguments[0]) if event == "open" else ""
    assert not name.endswith((".jsonl", ".parquet")) and {str(project.target)!r} not in name, name
sys.addaudithook(refuse)
daemon = Daemon(SimpleNamespace(folder=Path({str(project.folder)!r})), local_instance())
while sys.stdin.readline():
    print([describe(request) for request in daemon.tick()], {{"torch", "transformers"}} & set(sys.modules), flush=True)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as watched:
        while requests := daemon.tick():
            print(file=watched.stdin, flush=True)
            assert watched.stdout.readline() == f"{[describe(request) for request in requests]} set()\n"
            assert all(map(daemon.execute, requests))
    assert project.status()["drafts"][0]["released"]
