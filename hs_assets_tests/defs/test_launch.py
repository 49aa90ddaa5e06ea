"""The `version` step of a backfill, on a real instance with the real stages. Here each queued run is executed at once.

The browser suite does the same with Dagster's daemon.
"""

import time

import dagster as dg
import pytest
from dagster._core.execution.backfill import PartitionBackfill

from hs_assets.defs import keys, launch, queries
from hs_assets.defs.local.instance import local_instance
from hs_assets.stages.worker import Worker
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.daemon import AT_ONCE, Daemon, describe
from hs_assets_tests.support.tiny import sums

pytestmark = pytest.mark.slow

Status = dg.DagsterRunStatus
FIRST = ["conversations 0-1", "tokens 0-1", "states 0", "states 1", "draft v0001", "evaluation v0001", "release v0001"]


class Ui(Daemon):
    """Launches backfills, of which it runs only the unpartitioned assets: all that an empty home has."""

    def __init__(self, project, instance):
        super().__init__(project, instance)
        self.recipe = project.pipeline().recipe
        self.submitted, self.held, self.error = [], None, None

    def submit(self, context, run_id, asset, tags):
        request = dg.RunRequest(job_name=keys.job_name(asset), asset_selection=[asset], tags=tags)
        self.submitted.append(describe(request))
        if self.held:
            run = self.repository.get_job(request.job_name)
            self.instance.create_run_for_job(run, run_id=run_id, status=Status.NOT_STARTED, tags=tags)
            self.held(self.instance.get_run_by_id(run_id))
        else:
            self.execute(request, run_id)

    def materialize(self, *without):
        """Return whether the launch succeeded."""
        graph = self.repository.asset_graph
        selection = [key for key in graph.materializable_asset_keys if key.path[-1] not in without]
        backfill = PartitionBackfill.from_asset_partitions(
            backfill_id=f"click{len(self.instance.get_backfills())}",
            asset_graph=graph,
            partition_names=None,
            asset_selection=selection,
            backfill_timestamp=time.time(),
            tags={},
            dynamic_partitions_store=self.instance,
            all_partitions=True,
            title=None,
            description=None,
            run_config=None,
        )
        self.instance.add_backfill(backfill)
        self.submitted.clear()
        result = self.repository.get_implicit_global_asset_job_def().execute_in_process(
            queries.QUIET,
            self.instance,
            raise_on_error=False,
            asset_selection=[key for key in selection if not graph.get(key).is_partitioned],
            tags={queries.BACKFILL: backfill.backfill_id},
        )
        self.error = None if result.success else queries.why_it_failed(self.instance, result.dagster_run)
        return result.success


@pytest.fixture
def ui(project, monkeypatch):
    project.data(sums(0, 12))
    project.recipe(evaluation={"serve": False}, automation=AT_ONCE)
    with local_instance() as instance:
        ui = Ui(project, instance)
        monkeypatch.setattr(queries, "submit_run", ui.submit)
        monkeypatch.setattr(launch, "POLL_SECONDS", 0)
        yield ui


def test_one_launch_ends_in_a_release_and_the_next_takes_only_what_is_new(project, ui):
    assert ui.materialize(), ui.error
    assert ui.submitted == FIRST
    assert ui.materialize() and ui.submitted == []
    project.data(sums(0, 16))
    assert ui.materialize(), ui.error
    assert ui.submitted == [
        "conversations 2",
        "tokens 2",
        "states 2",
        "draft v0002",
        "evaluation v0002",
        "release v0002",
    ]
    assert project.status()["released"] == "v0002"
    assert project.run() == 0


def test_a_launch_runs_only_what_was_selected(project, ui):
    assert not ui.materialize("states")
    assert "states are missing" in ui.error and "Materialize all" in ui.error
    assert project.pipeline().versions() == []
    assert ui.materialize("evaluation", "release"), ui.error
    assert ui.submitted == ["states 0", "states 1", "draft v0001"]
    assert project.status()["released"] is None


def test_a_failed_run_fails_the_launch_with_its_message(ui, monkeypatch):
    def fail(*_):
        raise UserError("The node is gone.")

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "draft", fail)
        assert not ui.materialize()
    assert ui.error.startswith("demo/draft v0001 failed: The node is gone.")
    # A backfill counts what its own runs report.
    reports = ui.instance.fetch_materializations(keys.asset_key("version", ui.recipe), 9).records
    assert [report.run_id for report in reports] == [""]
    assert ui.materialize() and ui.submitted == FIRST[4:]


def test_a_cancelled_run_fails_the_launch_and_a_cancelled_launch_cancels_its_runs(ui, monkeypatch):
    ui.held = ui.instance.report_run_canceled
    assert not ui.materialize()
    assert "was cancelled" in ui.error

    def interrupt(run):
        ui.held_run = run.run_id
        raise dg.DagsterExecutionInterruptedError

    cancelled = []
    monkeypatch.setattr(queries, "cancel_run", lambda instance, run_id: cancelled.append(run_id))
    ui.held = interrupt
    assert not ui.materialize()
    assert cancelled == [ui.held_run]


def test_a_launch_that_would_take_the_last_place_in_the_run_queue_is_refused(ui):
    for number in range(3):  # of four places
        selection = frozenset([dg.AssetKey([f"other{number}", "version"])])
        run = dg.DagsterRun("job", tags={queries.BACKFILL: "other"}, asset_selection=selection, status=Status.STARTED)
        ui.instance.add_run(run)
    assert not ui.materialize()
    assert "would take the last place" in ui.error and ui.submitted == []


def test_a_second_click_waits_for_the_first(ui, monkeypatch):
    selection = frozenset([keys.asset_key("version", ui.recipe)])
    first = dg.DagsterRun("job", tags={queries.BACKFILL: "first"}, asset_selection=selection, status=Status.STARTED)
    ui.instance.add_run(first)
    submitted_meanwhile = []

    def sleep(_):
        if not submitted_meanwhile:
            submitted_meanwhile.append(list(ui.submitted))
            ui.instance.report_run_failed(first)

    monkeypatch.setattr(launch, "time", type("Clock", (), {"sleep": sleep}))
    assert not ui.materialize("tokens")
    assert submitted_meanwhile == [[]] and ui.submitted == FIRST[:1]


def test_an_asset_whose_input_was_never_computed_says_what_to_press(ui):
    ui.settle(until="tokens")
    states = keys.asset_key("states", ui.recipe, *ui.project.pipeline().sources)
    for asset, tags in ((states, {queries.PARTITION: "000000"}), (keys.asset_key("version", ui.recipe), {})):
        assert not ui.execute(dg.RunRequest(job_name=keys.job_name(asset), asset_selection=[asset], tags=tags))
        log = str(ui.instance.all_logs(ui.instance.get_runs(limit=1)[0].run_id))
        assert "press Materialize all" in log and "Damaged" not in log and "hs-assets run" not in log
