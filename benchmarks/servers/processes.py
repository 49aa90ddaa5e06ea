"""Servers as child processes on loopback, and waiting for conditions."""

import os
import random
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

LOOPBACK = "127.0.0.1"
PATIENCE = 600  # seconds, for anything. Only a failure waits this long.

_ports = iter(random.SystemRandom().sample(range(20_000, 32_000), 12_000))  # below those of outgoing connections


def free_port():
    for port in _ports:
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port


def wait_for(what, condition, seconds=PATIENCE, pause=0.5):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(pause)
    return result


def spawn(command, log, **options):
    """In a process group of its own, so that its children can be ended with it."""
    with open(log, "ab") as output:
        return subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0, **options
        )


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextmanager
def server(folder, *command, ready=lambda: True):
    log = folder / f"{command[0]}.log"
    variables = {"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)}
    process = spawn(command, log, cwd=folder, env=variables)

    def is_up():
        assert process.poll() is None, f"{command[0]} ended:\n{log.read_text()[-3000:]}"
        return ready()

    try:
        wait_for(command[0], is_up)
        yield
    finally:
        kill(process)
