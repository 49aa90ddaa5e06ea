"""Finds and imports vLLM. Importing this module loads neither vLLM nor torch."""

import logging
import os
import sys
from typing import Any

from hs_assets.engines.vllm.process_state import restoring_threads
from hs_assets.recipe.engines import ENGINES
from hs_assets.utils.errors import UserError, first_line

# A variable that the user has set wins.
DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # standard output is for --json
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or the stages that follow would stay bound too
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has threads
}


def vllm_installed() -> bool:
    return ENGINES["vllm"].installed


def vllm_usable() -> bool:
    """Return whether vLLM is installed and built for a device of this machine. Imports vLLM if it is installed."""
    return vllm_installed() and not import_vllm().platforms.current_platform.is_unspecified()


def import_vllm() -> Any:
    """Return the `vllm` module. Call this before any other import from vLLM, which reads its settings as it loads."""
    if not vllm_installed():
        raise UserError("vLLM is not installed. Install it with `pip install '.[vllm]'` in the project's folder.")
    for name, value in DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # The scheduler stays in this process, so that its errors arrive whole and states need not leave the device.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if "vllm" not in sys.modules:
        _set_log_level(os.environ["VLLM_LOGGING_LEVEL"].upper())
    try:
        with restoring_threads():
            import vllm
            import vllm.platforms
    except (ImportError, OSError, RuntimeError) as error:
        raise UserError(f"vLLM is installed but does not load: {first_line(error)}") from None
    return vllm


def _set_log_level(level: str) -> None:
    logging.getLogger("vllm").setLevel(level)  # vLLM applies it only once an engine is configured
    if level == "ERROR":  # after a failed step it would print every request in flight
        logging.getLogger("vllm.logging_utils.dump_input").setLevel(logging.CRITICAL)
