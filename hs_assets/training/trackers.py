"""Training's figures, for TensorBoard and for the trackers that a recipe names. They get no text of the data."""

import importlib.util
import io
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, Protocol

from hs_assets.recipe import Recipe
from hs_assets.registry.versions import DraftSpec
from hs_assets.store.store import Store, home
from hs_assets.utils.errors import UserError, first_line, has_secret
from hs_assets.utils.progress import Progress

FLUSH_SECONDS = 60
# Defaults: a variable that the user has set wins.
QUIET = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}


class Tracker(Protocol):
    def log(self, step: int, figures: dict[str, float]) -> None: ...

    def close(self, finished: bool) -> None: ...


def metrics_folder(inputs: DraftSpec) -> str:
    return f"metrics/{inputs.fingerprint}"


class TensorBoard:
    """A file for each attempt, in the store. It is written whole each time, since an object cannot be added to."""

    def __init__(self, store: Store, inputs: DraftSpec) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._store, self._path = store, f"{metrics_folder(inputs)}/events.out.tfevents.{time.time_ns()}"
        self._file, self._event, self._due = io.BytesIO(), event_pb2.Event, 0.0
        self._records = RecordWriter(self._file)

    def log(self, step: int, figures: dict[str, float]) -> None:
        if not self._file.tell():
            self._add(file_version="brain.Event:2")
            self._add(step=step, session_log={"status": "START"})  # hides the steps that a killed attempt lost
        self._add(step=step, summary={"value": [{"tag": tag, "simple_value": own} for tag, own in figures.items()]})
        if time.monotonic() >= self._due:
            self.close(False)

    def close(self, finished: bool) -> None:
        self._due = time.monotonic() + FLUSH_SECONDS
        if self._file.tell():
            with self._store.create(self._path) as stream:
                stream.write(self._file.getvalue())

    def _add(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())


class WandB:
    def __init__(self, project: str, name: str, inputs: DraftSpec, folder: str) -> None:
        import wandb

        private: dict[str, Any] = {"console": "off", "save_code": False, "disable_git": True, "x_disable_meta": True}
        self._run = wandb.init(
            project=project,
            name=name,
            id=inputs.fingerprint,
            resume="allow",
            config=_settings(inputs),
            dir=os.environ.get("WANDB_DIR", folder),
            settings=wandb.Settings(**private),
        )
        self._run.define_metric("*", step_metric="step")  # its own count of steps cannot go back to a checkpoint

    def log(self, step: int, figures: dict[str, float]) -> None:
        self._run.log({"step": step, **figures})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=int(not finished))


class MLflow:
    def __init__(self, experiment: str, name: str, inputs: DraftSpec) -> None:
        import mlflow

        self._client, self._metric = mlflow.MlflowClient(), mlflow.entities.Metric
        known = self._client.get_experiment_by_name(experiment)
        place = known.experiment_id if known else self._client.create_experiment(experiment)
        runs = self._client.search_runs([place], f"tags.fingerprint = '{inputs.fingerprint}'")
        run = (
            runs[0] if runs else self._client.create_run(place, tags={"fingerprint": inputs.fingerprint}, run_name=name)
        )
        self._id = run.info.run_id
        self._client.update_run(self._id, "RUNNING")
        self._client.log_batch(
            self._id, params=[mlflow.entities.Param(k, str(v)) for k, v in _settings(inputs).items()]
        )

    def log(self, step: int, figures: dict[str, float]) -> None:
        now = round(1000 * time.time())
        metrics = [self._metric(key, value, now, step) for key, value in figures.items()]
        self._client.log_batch(self._id, metrics, synchronous=False)

    def close(self, finished: bool) -> None:
        with redirect_stdout(io.StringIO()):  # it prints links
            self._client.set_terminated(self._id, "FINISHED" if finished else "FAILED")


class _Tracked(Progress):
    """Passes everything on. A tracker that fails costs its figures, never the training."""

    def __init__(self, shown: Progress) -> None:
        self._shown, self._failed, self.trackers = shown, set[str](), list[Tracker]()

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._shown.start(label, total, unit, done)

    def say(self, message: str) -> None:
        self._shown.say(message)

    def advance(self, amount: int, note: str = "") -> None:
        self._shown.advance(amount, note)

    def measure(self, step: int, figures: dict[str, float]) -> None:
        self._shown.measure(step, figures)
        self.tell("log", step, figures)

    def tell(self, method: str, *arguments: Any) -> None:
        for tracker in self.trackers:
            try:
                getattr(tracker, method)(*arguments)
            except Exception as error:  # each library has errors of its own
                if (name := type(tracker).__name__) not in self._failed:
                    self._failed.add(name)
                    self.say(f"{name} is missing some of the figures: {type(error).__name__}")


@contextmanager
def tracked(progress: Progress, store: Store, recipe: Recipe, inputs: DraftSpec) -> Iterator[Progress]:
    """A resumed run goes on in the same run of each tracker."""
    own, name, finished = _Tracked(progress), f"{recipe.name}-{inputs.fingerprint[:8]}", False
    require_trackers(recipe)
    os.environ.update({key: value for key, value in QUIET.items() if key not in os.environ})
    try:
        if importlib.util.find_spec("tensorboard"):
            own.trackers.append(TensorBoard(store, inputs))
        else:  # as on a bare GPU machine that runs the stages without Dagster
            own.say("tensorboard is not installed, so no events are written for it")
        if recipe.metrics.wandb:
            with _starting("wandb"):
                own.trackers.append(WandB(recipe.metrics.wandb, name, inputs, str(home())))
        if recipe.metrics.mlflow:
            with _starting("mlflow"):
                own.trackers.append(MLflow(recipe.metrics.mlflow, name, inputs))
        yield own
        finished = True
    finally:
        own.tell("close", finished)


def require_trackers(recipe: Recipe) -> None:
    for name in ("wandb", "mlflow"):
        if getattr(recipe.metrics, name) and not importlib.util.find_spec(name):
            raise UserError(f"{recipe.file}: metrics.{name} needs its library. Run `pip install '.[{name}]'`.")


@contextmanager
def _starting(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        problem = type(error).__name__ if has_secret(str(error)) else first_line(error)
        raise UserError(f"metrics.{name} cannot start its run: {problem} Mend that, or leave the key out.") from None


def _settings(inputs: DraftSpec) -> dict[str, Any]:
    return inputs.settings.model_dump(mode="json", exclude={"start", "checkpoint_seconds"}, exclude_none=True)
