"""A second Ctrl-C, and a home that cannot be written, end in no traceback."""

import os
import subprocess
import sys

import pytest

from hs_assets_tests.support import format_1
from hs_assets_tests.support.files import read_only

TWICE = """
import atexit, signal, sys
import hs_assets.cli.main as cli

def interrupt(*_):
    signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
cli.read_only_pipeline = interrupt
{second}
sys.argv = ["hs-assets", "status", "demo.yaml"]
cli.main()
"""


@pytest.mark.parametrize("second", ["cli.printable = interrupt", "atexit.register(interrupt)"])
def test_a_second_interrupt_ends_in_no_traceback(second):
    script = TWICE.format(second=second)
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 130 and "Interrupt" not in ended.stderr and "Traceback" not in ended.stderr


def test_verify_reads_a_home_that_it_may_not_write(tmp_path, cli, monkeypatch):
    format_1.unpack(root := tmp_path / "old")
    for name, value in format_1.environment(root, format_1.PRODUCTION).items():
        monkeypatch.setenv(name, value)
    # Root may write regardless, so it is given the answer that other users get.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK or bool(os.stat(path).st_mode & 0o200))
    with read_only(root / "support/.hs-assets"):
        status, output, _ = cli("verify", root / format_1.PRODUCTION)
    assert status == 0 and "No damage" in output
