"""Run the real command in a process of its own, and check what every default run must give."""

import json
import os
import re
import subprocess

import pytest

from hs_assets_tests.support.project import COMMAND

# The stages' progress lines, and what they say before a wait.
OUR_LINE = re.compile(r"[a-z][\w ,]*: [\d,]+(/[\d,]+)? [a-z]+\b.*|Loading the target in .*")
TEST_SETTINGS = ("OMP_NUM_THREADS", "TOKENIZERS_PARALLELISM", "HF_HUB_DISABLE_PROGRESS_BARS")  # of conftest.py


def released_draft(project, name="demo"):
    """Run the recipe, and return the status of the draft that it released."""
    variables = {key: value for key, value in os.environ.items() if key not in TEST_SETTINGS}
    with open(project.folder / "run.log", "w+") as log:
        ended = subprocess.run([*COMMAND, "run", f"{name}.yaml"], cwd=project.folder, env=variables, stderr=log)
        log.seek(0)
        lines = log.read().splitlines()
    print(*lines, sep="\n")
    assert ended.returncode == 0
    [draft] = json.loads(project.cli("status", f"{name}.yaml", "--json").stdout)["drafts"]
    assert draft["released"]
    assert draft["served"]["length"] == pytest.approx(draft["predicted"]["length"], rel=0.02)
    draft["foreign_lines"] = [line for line in lines if not OUR_LINE.fullmatch(line)]
    return draft
