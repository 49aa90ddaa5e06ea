"""The Dagster instance under HS_ASSETS_HOME."""

from pathlib import Path

import dagster as dg

from hs_assets.errors import UserError
from hs_assets.store.store import home

SETTINGS = """\
telemetry: {enabled: false}
nux: {enabled: false}  # a dialog that asks for an email address
concurrency:
  runs: {max_concurrent_runs: 4}
  pools: {granularity: run, default_limit: 1}  # runs on one machine would share its GPUs
"""

# Capturing a step's output would take the terminal away from the progress display.
NO_CAPTURE = {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}


def dagster_home() -> Path:
    folder = home() / "dagster"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (settings := folder / "dagster.yaml").exists():
            settings.write_text(SETTINGS)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Point HS_ASSETS_HOME elsewhere.") from None
    return folder


def local_instance() -> dg.DagsterInstance:
    return dg.DagsterInstance.local_temp(str(dagster_home()), overrides={"compute_logs": NO_CAPTURE})
