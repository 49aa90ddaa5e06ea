"""Logs training metrics to TensorBoard, and to W&B and MLflow if the recipe asks. No text of the data is sent."""

import importlib.util
import io
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, Protocol

from hs_assets.recipe import Recipe
from hs_assets.registry.versions import DraftSpec
from hs_assets.store import paths
from hs_assets.store.store import Store, home
from hs_assets.utils.errors import UserError, first_line, has_secret
from hs_assets.utils.progress import Progress

FLUSH_SECONDS = 60
# These are defaults, so a variable that the user has set wins.
QUIET_VARIABLES = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}


class Tracker(Protocol):
    """An experiment tracker's run."""

    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def close(self, finished: bool) -> None: ...


class TensorBoard:
    """Writes an event file to the store for each attempt. Each flush rewrites it, since objects cannot be appended."""

    def __init__(self, store: Store, inputs: DraftSpec) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._store = store
        self._path = f"{paths.metrics(inputs.fingerprint)}/events.out.tfevents.{time.time_ns()}"
        self._buffer = io.BytesIO()
        self._records = RecordWriter(self._buffer)
        self._event_class = event_pb2.Event
        self._next_flush = 0.0

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if not self._buffer.tell():
            self._add_event(file_version="brain.Event:2")
            self._add_event(step=step, session_log={"status": "START"})  # hides the steps that a killed attempt lost
        values = [{"tag": tag, "simple_value": value} for tag, value in metrics.items()]
        self._add_event(step=step, summary={"value": values})
        if time.monotonic() >= self._next_flush:
            self._flush()

    def close(self, finished: bool) -> None:
        self._flush()

    def _flush(self) -> None:
        self._next_flush = time.monotonic() + FLUSH_SECONDS
        if self._buffer.tell():
            with self._store.create(self._path) as stream:
                stream.write(self._buffer.getvalue())

    def _add_event(self, **fields: Any) -> None:
        self._records.write(self._event_class(wall_time=time.time(), **fields).SerializeToString())


class WandB:
    """Logs to the Weights & Biases run whose id is the draft's fingerprint."""

    def __init__(self, project: str, name: str, inputs: DraftSpec, folder: str) -> None:
        import wandb

        private: dict[str, Any] = {"console": "off", "save_code": False, "disable_git": True, "x_disable_meta": True}
        self._run = wandb.init(
            project=project,
            name=name,
            id=inputs.fingerprint,
            resume="allow",
            config=_hyperparameters(inputs),
            dir=os.environ.get("WANDB_DIR", folder),
            settings=wandb.Settings(**private),
        )
        self._run.define_metric("*", step_metric="step")  # W&B's built-in step cannot go back to a checkpoint

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


class MLflow:
    """Logs to the MLflow run that is tagged with the draft's fingerprint."""

    def __init__(self, experiment: str, name: str, inputs: DraftSpec) -> None:
        import mlflow

        self._client = mlflow.MlflowClient()
        self._metric_class = mlflow.entities.Metric
        self._run_id = self._find_or_create_run(experiment, name, inputs.fingerprint)
        self._client.update_run(self._run_id, "RUNNING")
        params = [mlflow.entities.Param(key, str(value)) for key, value in _hyperparameters(inputs).items()]
        self._client.log_batch(self._run_id, params=params)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        now = round(1000 * time.time())
        batch = [self._metric_class(key, value, now, step) for key, value in metrics.items()]
        self._client.log_batch(self._run_id, batch, synchronous=False)

    def close(self, finished: bool) -> None:
        with redirect_stdout(io.StringIO()):  # MLflow prints links
            self._client.set_terminated(self._run_id, "FINISHED" if finished else "FAILED")

    def _find_or_create_run(self, experiment: str, name: str, fingerprint: str) -> str:
        existing = self._client.get_experiment_by_name(experiment)
        experiment_id = existing.experiment_id if existing else self._client.create_experiment(experiment)
        runs = self._client.search_runs([experiment_id], f"tags.fingerprint = '{fingerprint}'")
        if runs:
            return runs[0].info.run_id
        return self._client.create_run(experiment_id, tags={"fingerprint": fingerprint}, run_name=name).info.run_id


class _TrackedProgress(Progress):
    """Forwards progress, and also logs its metrics. A tracker that fails loses metrics, but never stops training."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._reported_failures: set[str] = set()
        self.trackers: list[Tracker] = []

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._progress.start(label, total, unit, done)

    def say(self, message: str) -> None:
        self._progress.say(message)

    def advance(self, amount: int, note: str = "") -> None:
        self._progress.advance(amount, note)

    def measure(self, step: int, metrics: dict[str, float]) -> None:
        self._progress.measure(step, metrics)
        for tracker in self.trackers:
            with self._tolerating_failure(tracker):
                tracker.log(step, metrics)

    def close_trackers(self, finished: bool) -> None:
        for tracker in self.trackers:
            with self._tolerating_failure(tracker):
                tracker.close(finished)

    @contextmanager
    def _tolerating_failure(self, tracker: Tracker) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each library raises its own types
            name = type(tracker).__name__
            if name not in self._reported_failures:
                self._reported_failures.add(name)
                self.say(f"{name} is missing some of the metrics: {type(error).__name__}")


@contextmanager
def tracked(progress: Progress, store: Store, recipe: Recipe, inputs: DraftSpec) -> Iterator[Progress]:
    """Yield a `Progress` that also logs metrics to the trackers. Resumed training continues each tracker's run."""
    require_trackers(recipe)
    for variable, value in QUIET_VARIABLES.items():
        os.environ.setdefault(variable, value)
    run_name = f"{recipe.name}-{inputs.fingerprint[:8]}"
    tracked_progress = _TrackedProgress(progress)
    trackers = tracked_progress.trackers
    finished = False
    try:
        if importlib.util.find_spec("tensorboard"):
            trackers.append(TensorBoard(store, inputs))
        else:  # as on a bare GPU machine that runs the stages without Dagster
            progress.say("tensorboard is not installed, so no events are written for it")
        if recipe.metrics.wandb:
            with _explaining_start_failure("wandb"):
                trackers.append(WandB(recipe.metrics.wandb, run_name, inputs, str(home())))
        if recipe.metrics.mlflow:
            with _explaining_start_failure("mlflow"):
                trackers.append(MLflow(recipe.metrics.mlflow, run_name, inputs))
        yield tracked_progress
        finished = True
    finally:
        tracked_progress.close_trackers(finished)


def require_trackers(recipe: Recipe) -> None:
    """Raise `UserError` if the recipe names a tracker whose library is not installed."""
    for name in ("wandb", "mlflow"):
        if getattr(recipe.metrics, name) and not importlib.util.find_spec(name):
            raise UserError(f"{recipe.file}: metrics.{name} needs its library. Run `pip install '.[{name}]'`.")


@contextmanager
def _explaining_start_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        problem = type(error).__name__ if has_secret(str(error)) else first_line(error)
        raise UserError(f"metrics.{name} cannot start its run: {problem} Fix that, or leave the key out.") from None


def _hyperparameters(inputs: DraftSpec) -> dict[str, Any]:
    return inputs.settings.model_dump(mode="json", exclude={"start", "checkpoint_seconds"}, exclude_none=True)
