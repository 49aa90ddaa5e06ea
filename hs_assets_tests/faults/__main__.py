"""The fault campaign: the real command on a tiny target, under seeded faults.

    python -m hs_assets_tests.faults [--disk 0:12] [--s3 12:18]

Each seed is one campaign, and gives a line of JSON. The last line has the totals. S3 needs `weed` on PATH.
"""

import argparse
import gc
import json
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

from benchmarks.servers.processes import LOOPBACK
from benchmarks.servers.seaweed import BUCKET, seaweed
from hs_assets.store.store import Store
from hs_assets_tests.faults.campaign import RUN, Campaign, Place, Undisturbed
from hs_assets_tests.faults.migration import Migration
from hs_assets_tests.support import tiny
from hs_assets_tests.support.commands import run_command, seed_range
from hs_assets_tests.support.families import pinned


class World:
    """Two sets of weights, and what undisturbed runs on a disk make of them."""

    def __init__(self, folder):
        self.folder, self.s3 = folder, None
        self.models = [tiny.save_target(folder / f"model-{seed}", tiny.smallest_config(), seed) for seed in (0, 1)]
        pins = [pinned(model, Store(folder / "pins")).pin for model in self.models]
        self.by_weights = {pin.weights: tiny.make_model(tiny.smallest_config(), seed) for seed, pin in enumerate(pins)}
        self._undisturbed = cache(partial(Undisturbed, self))
        # One run here imports everything, so that the forked ones start at once.
        Place(self, "first", regenerate=True)
        run_command(*RUN)
        gc.freeze()

    def undisturbed(self, story, regenerate):
        s3, self.s3 = self.s3, None
        expected, self.s3 = self._undisturbed(story, regenerate), s3
        return expected

    def store_url(self, name):
        return f"s3://{BUCKET}/{name}" if self.s3 else str(self.folder / name / "store")

    def use_s3(self, s3):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ |= s3.settings | s3.credentials | {"AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{s3.upstream}"}
        self.s3 = s3


def play(world, store, seed):
    campaign, passed = (Migration if seed % 4 == 3 else Campaign)(world, seed), True
    try:
        campaign.play()
        os.chdir(world.folder)
        shutil.rmtree(campaign.folder)
    except Exception:
        passed = False
        print(*campaign.diary, traceback.format_exc(), sep="\n", file=sys.stderr)
    found = {"store": store, "seed": seed, "story": campaign.story, "passed": passed, "exact": campaign.exact}
    found |= {"faults": campaign.faults, "kills": campaign.kills, "in_migration": campaign.in_migration}
    print(json.dumps(found), flush=True)
    return found


def run_all():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--disk", type=seed_range, default="0:12", metavar="FIRST:END")
    parser.add_argument("--s3", type=seed_range, default="12:18", metavar="FIRST:END")
    asked, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="hs-faults-"))
    tempfile.tempdir = str(folder)  # for what killed processes leave
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the server is stopped
    with ExitStack() as servers:
        world = World(folder)
        results = [play(world, "disk", seed) for seed in asked.disk]
        if asked.s3:
            world.use_s3(servers.enter_context(seaweed(folder / "s3")))
        results += [play(world, "s3", seed) for seed in asked.s3]
    totals = {
        name: sum((result[name] for result in results), Counter()) for name in ("faults", "kills", "in_migration")
    }
    failed = [result["seed"] for result in results if not result["passed"]]
    print(json.dumps({"failed": failed, "total": totals["faults"].total(), **totals}))
    if failed:
        sys.exit(f"The stores are kept in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    run_all()
