"""Run the real command in a process of its own, and check what every default run must give."""

import json
import os
import re
import subprocess

import pytest

from hs_assets_tests.support.project import COMMAND

# The stages' progress lines, and what they say before a wait.
OUR_LINE = re.compile(r"[a-z][\w ,]*: [\d,]+(/[\d,]+)? [a-z]+\b.*|Loading the target in .*|Answering (in|with) .*")
TEST_SETTINGS = ("OMP_NUM_THREADS", "TOKENIZERS_PARALLELISM", "HF_HUB_DISABLE_PROGRESS_BARS")  # of conftest.py


def released_draft(project, name="demo", may_be_slower=False):
    """Run the recipe, and return the status of the draft that it released.

    Other work on the GPU can make a draft seem slower than the target alone. `may_be_slower` allows that refusal.
    """
    variables = {key: value for key, value in os.environ.items() if key not in TEST_SETTINGS}
    with open(project.folder / "run.log", "w+") as log:
        ended = subprocess.run([*COMMAND, "run", f"{name}.yaml"], cwd=project.folder, env=variables, stderr=log)
        log.seek(0)
        lines = log.read().splitlines()
    print(*lines, sep="\n")
    [draft] = json.loads(project.cli("status", f"{name}.yaml", "--json").stdout)["drafts"]
    if not (may_be_slower and draft["gate"] and "slower than the target alone" in draft["gate"]["why"]):
        assert ended.returncode == 0 and draft["released"]
    assert draft["served"]["length"] == pytest.approx(draft["predicted"]["length"], rel=0.02)
    draft["foreign_lines"] = [line for line in lines if not OUR_LINE.fullmatch(line)]
    draft["vllm_starts"] = sum(line.startswith("Loading the target in the vllm engine") for line in lines)
    return draft
