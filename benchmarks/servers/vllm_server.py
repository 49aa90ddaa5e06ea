"""A real `vllm serve` on loopback."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import Popen

import requests

from benchmarks.servers.processes import LOOPBACK, kill, spawn, wait_for
from hs_assets.engines.vllm.installation import DEFAULT_ENVIRONMENT
from hs_assets.utils import environment


@contextmanager
def vllm_server(line: str, port: int, log: Path, *arguments: str) -> Iterator[Popen[bytes]]:
    """Run a serving line with further arguments, and yield its process once it answers."""
    _, *words = shlex.split(line)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", *words, f"--host={LOOPBACK}", f"--port={port}"]
    variables = os.environ | environment.LOOPBACK | DEFAULT_ENVIRONMENT | {"VLLM_LOGGING_LEVEL": "WARNING"}
    variables.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)  # which hs-assets sets for the engines in its own process
    process = spawn([*command, *arguments], log, env=variables)

    def is_up() -> bool:
        assert process.poll() is None, f"vLLM ended:\n{log.read_text()[-4000:]}"
        with suppress(requests.RequestException):
            return requests.get(f"http://{LOOPBACK}:{port}/health", timeout=5).ok
        return False

    try:
        wait_for("vLLM", is_up)
        yield process
    finally:
        kill(process)
