"""The `metrics` section, which names experiment trackers. Dagster and TensorBoard always get the metrics."""

from hs_assets.recipe.section import Section, Text


class MetricSettings(Section):
    wandb: Text | None = None
    """The Weights & Biases project to log to. It needs the extra `wandb`, and reads the usual `WANDB_*` variables."""
    mlflow: Text | None = None
    """The MLflow experiment to log to, on the server at `MLFLOW_TRACKING_URI`. It needs the extra `mlflow`."""
