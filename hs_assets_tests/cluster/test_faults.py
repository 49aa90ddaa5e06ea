"""The short fault campaign. scripts/test-faults runs the long one."""

import json
import subprocess
import sys

from hs_assets_tests.support.tiny import ROOT


def test_each_story_survives_its_faults_on_a_disk_or_on_s3():
    command = [sys.executable, "-m", "hs_assets_tests.faults", "--disk", "1:4", "--s3", "12:13"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)  # it forks, so it needs a quiet process
    assert ended.returncode == 0, ended.stderr
    totals = json.loads(ended.stdout.splitlines()[-1])
    assert totals["total"] >= 30 and len(totals["faults"]) >= 8, totals
    assert totals["in_migration"], totals
