"""The share of a capturing process's life that is work, for a default chunk of 8 million tokens.

    python -m benchmarks.op_share --scratch /dev/shm --targets targets --caches caches

It times `hs-assets run --until states` from its start to its end, once the tokens are stored. That process does what a
GPU op does, and also checks the recipe. Starting a pod is left out. The target has Qwen3-8B's shape and random weights,
and its states take 90 GB. Without --caches, nothing has been compiled before.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import yaml

from benchmarks.command import COMMAND, with_caches
from benchmarks.options import absolute
from benchmarks.timeline import stage_work
from benchmarks.workload import SHAPES, mixed_lengths, random_samples, save_random_target


def write_inputs(folder: Path, target: Path, shape: str, rows: int) -> None:
    """Write the recipe, its rows of random tokens, and the target unless it exists."""
    config = SHAPES[shape]
    if not target.exists():
        save_random_target(config, target)
    with open(folder / "rows.jsonl", "w") as file:
        for sample in random_samples(mixed_lengths(rows), config.vocab_size):
            print(
                json.dumps({"input_ids": sample.input_ids.tolist(), "loss_mask": sample.loss_mask.tolist()}), file=file
            )
    recipe = {"target": {"model": str(target)}, "datasets": {"rows": {"path": "rows.jsonl"}}}
    (folder / "op.yaml").write_text(yaml.safe_dump(recipe))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scratch", help="a folder for the states")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--targets", type=absolute, help="a folder that keeps the random target for later runs")
    parser.add_argument("--caches", type=absolute, help="a folder that keeps compiled kernels for later runs")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder = absolute(scratch)
        target = (options.targets or folder) / "bfloat16"
        with ProcessPoolExecutor(1, get_context("fork")) as process:  # which gives the GPU's memory back
            process.submit(write_inputs, folder, target, options.shape, options.rows).result()
        environment = with_caches(options.caches or folder / "caches") | {"HS_ASSETS_HOME": str(folder / "home")}
        run_until = ["run", str(folder / "op.yaml"), "--until"]
        subprocess.run([*COMMAND, *run_until, "tokens"], env=environment, check=True)

        events = folder / "events.jsonl"
        began = time.time()
        timed = [sys.executable, "-m", "benchmarks.timeline", str(events), *run_until, "states"]
        subprocess.run(timed, env=environment, check=True)
        seconds = time.time() - began
        work = stage_work(events, folder / "home/store", "states")
    assert work
    figures = {"tokens": work.tokens, "seconds": seconds, "start_seconds": work.began - began}
    print(json.dumps(figures | {"work_share": (work.ended - work.began) / seconds}))


if __name__ == "__main__":
    main()
