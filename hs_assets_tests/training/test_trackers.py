"""The real libraries, offline and on a file store."""

import json
import sys

import pytest

from hs_assets.stages.worker import Worker
from hs_assets.training import history, trackers
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.tiny import sums
from hs_assets_tests.support.training import DRAFT, Watcher


def stopped_and_resumed(project, monkeypatch, **metrics):
    """The loss that training measured, by step."""
    monkeypatch.setattr(history, "STEPS_PER_REPORT", 2)
    project.data(sums(0, 11))
    project.recipe(draft=DRAFT, metrics=metrics)
    pipeline, watcher = project.capture(), Watcher(2)
    with pytest.raises(KeyboardInterrupt):
        Worker(watcher).draft(pipeline, pipeline.inputs())
    facts = Worker(watcher).draft(pipeline, pipeline.inputs()).facts
    assert list(watcher.metrics)[:3] == [2, 3, 5] and max(watcher.metrics) == facts["steps"]
    assert watcher.metrics[3]["loss"] == pytest.approx(facts["loss_curve"][2])
    assert not [message for message in watcher.said if "missing" in message]
    return pytest.approx({step: metrics["loss"] for step, metrics in watcher.metrics.items()})


def test_tensorboard_shows_one_curve_across_a_resume(project, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = stopped_and_resumed(project, monkeypatch)
    events = EventAccumulator(str(next(project.store.glob("metrics/*")))).Reload()
    assert set(events.Tags()["scalars"]) == {"loss", "gradient_norm", "learning_rate", "tokens_per_second"}
    assert {event.step: event.value for event in events.Scalars("loss")} == losses


def test_mlflow_gets_one_run_with_the_settings_and_every_metric(project, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = pytest.importorskip("mlflow")
    losses, client = stopped_and_resumed(project, monkeypatch, mlflow="drafts"), mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("drafts").experiment_id])
    assert (run.info.status, run.data.params["epochs"]) == ("FINISHED", "2")
    assert {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, "loss")} == losses


def test_wandb_gets_every_metric_and_no_text(project, monkeypatch, tmp_path):
    folders = {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **folders}.items():
        monkeypatch.setenv(name, value)
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        losses, logged = stopped_and_resumed(project, monkeypatch, wandb="drafts"), {}
    finally:
        wandb.teardown()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    for data in (file.read_bytes() for file in files):
        assert b"value of the sum" not in data and len(data) < 2**15
        start = 7  # one block of LevelDB's log: a checksum, a length and a kind before each record
        while start < len(data):
            end = start + 7 + int.from_bytes(data[start + 4 : start + 6], "little")
            items, start = Record.FromString(data[start + 7 : end]).history.item, end
            if row := {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}:
                logged[row["step"]] = row["loss"]
    assert logged == losses


def test_a_missing_library_is_named_and_a_failing_tracker_costs_no_draft(project, monkeypatch):
    project.data(sums(0, 11))
    project.recipe(draft=DRAFT, metrics={"mlflow": "drafts"})
    pipeline = project.capture()
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"pip install '\.\[mlflow\]'"):
        patch.setitem(sys.modules, "mlflow", None)
        trackers.require_trackers(pipeline.recipe)
    project.recipe(draft=DRAFT)
    (project.store / "metrics").write_text("a file where the folder belongs")
    assert Worker(watcher := Watcher()).draft(project.pipeline(), pipeline.inputs()).facts["steps"]
    assert watcher.said == ["TensorBoard is missing some of the metrics: StoreError"]
