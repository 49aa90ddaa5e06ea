"""Dagster's web server and daemon on this machine, on the state that `run` writes."""

import os
import signal
import socket
import sys
from typing import NoReturn

from hs_assets.defs.k8s.config import POOL
from hs_assets.defs.local import report_server
from hs_assets.defs.local.instance import dagster_home, local_instance
from hs_assets.recipe import recipes_folder
from hs_assets.store.store import home
from hs_assets.utils.errors import UserError

HOST = "127.0.0.1"  # the UI has no login


def serve(port: int, automate: bool) -> NoReturn:
    """Replace this process with Dagster's web server and daemon. `automate` switches the sensor and schedules on."""
    recipes = recipes_folder()
    if not os.path.isdir(recipes):
        raise UserError(f"There is no folder {os.path.abspath(recipes)}. Point HS_ASSETS_RECIPES at your recipes.")
    _require_free_port(port)
    with local_instance() as instance:  # a pool's first runs escape the default limit
        if POOL not in instance.event_log_storage.get_concurrency_keys():
            instance.event_log_storage.initialize_concurrency_limit_to_default(POOL)
    url = f"http://{HOST}:{port}"
    settings = {"DAGSTER_HOME": str(dagster_home()), "HS_ASSETS_HOME": str(home()), "HS_ASSETS_UI_URL": url}
    if automate:
        settings["HS_ASSETS_AUTOMATE"] = "1"
    settings |= report_server.start()
    workspace = ["--module-name", "hs_assets.definitions", "--working-directory", os.getcwd()]
    command = [sys.executable, "-m", "dagster", "dev", *workspace, "--host", HOST, "--port", str(port)]
    print(f"Dagster's UI: {url}", flush=True)
    quiet = ["--log-level", "warning", "--code-server-log-level", "warning"]
    # A background job inherits an ignored SIGINT, with which Dagster could never stop its own children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.execve(sys.executable, [*command, *quiet], {"PYTHONWARNINGS": "ignore", **os.environ, **settings})


def _require_free_port(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UserError(f"Cannot listen on port {port}: {reason}. Choose another --port.") from None
