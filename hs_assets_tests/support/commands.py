"""The real command, run in this process, outside pytest too."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from hs_assets.cli.main import main


class Ended(NamedTuple):
    status: int
    output: str
    errors: str


def run_command(*arguments):
    output, errors, status = io.StringIO(), io.StringIO(), 0
    with patch("sys.argv", ["hs-assets", *map(str, arguments)]), redirect_stdout(output), redirect_stderr(errors):
        try:
            main()
        except SystemExit as ended:
            status = ended.code or 0
    return Ended(status, output.getvalue(), errors.getvalue())


def seed_range(text):
    """The seeds that a long test's FIRST:END names."""
    return range(*map(int, text.split(":")))
