"""Long walks of two teams on one store. Each seed gives a line of JSON, and the last line has the totals."""

import argparse
import json
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import hs_assets_tests.conftest  # noqa: F401  # it sets the libraries' variables
from hs_assets_tests.sharing.model import make_targets
from hs_assets_tests.sharing.walk import Walk
from hs_assets_tests.support.commands import seed_range


def walk_all():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default="0:10", metavar="FIRST:END")
    parser.add_argument("--rounds", type=int, default=3, help="A round takes every kind of step.")
    asked, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="hs-sharing-")).resolve()
    targets, totals, failed = make_targets(folder), Counter(), []
    for seed in asked.seeds:
        walk = Walk(folder / f"seed-{seed}", targets, seed)
        try:
            walk.play(asked.rounds)
        except Exception:
            failed.append(seed)
            traceback.print_exc()
        totals += walk.tally
        print(json.dumps({"seed": seed, "passed": seed not in failed, **walk.tally}), flush=True)
    print(json.dumps({"failed": failed, **totals}))
    if failed:
        sys.exit(f"The stores are kept in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    walk_all()
