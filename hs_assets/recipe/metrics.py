"""The keys that say who else is told of a draft's training. Dagster and TensorBoard always are."""

from hs_assets.recipe.section import Section, Text


class MetricSettings(Section):
    wandb: Text | None = None
    """A Weights & Biases project to log to. It needs the extra `wandb`, and reads the usual `WANDB_*` variables."""
    mlflow: Text | None = None
    """An MLflow experiment to log to, at `MLFLOW_TRACKING_URI`. It needs the extra `mlflow`."""
