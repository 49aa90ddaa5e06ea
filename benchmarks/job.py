"""The whole job, from prompts to a release, through `hs-assets run` with default settings, beside the peers' ways.

    pip install --no-deps speculators==0.9.0
    python -m benchmarks.job --out job.json --rows 4096
    python -m benchmarks.job --out job.json --model HuggingFaceTB/SmolLM2-135M-Instruct --prompts prompts.jsonl \\
        --max-tokens 512 --only plan ours

Without --model, the target has Qwen3-8B's shape and random weights, and a conversation has about 1,000 tokens, of which
750 are answer. The gate refuses such a target's draft, after all the work. Every time is wall-clock time on a GPU that
is otherwise idle, and includes imports, loading and compiling. Without --caches, each side starts with empty caches.

One setting is not a default at that shape: both trainers take 8,192 tokens a step, as ours does from 2,900 rows on.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks.command import COMMAND, with_caches
from benchmarks.job_peers import STAGES, STEP_TOKENS
from benchmarks.options import absolute
from benchmarks.timeline import stage_times
from benchmarks.workload import ANSWER_SHARE, MARKERS, SHAPES, mixed_lengths, save_random_target

SAMPLE_MILLISECONDS = 500


def our_plan(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    """Return what `hs-assets plan` predicts."""
    environment = with_caches(options.caches or folder / "plan-caches") | {"HS_ASSETS_HOME": str(folder / "plan")}
    return json.loads(subprocess.check_output([*COMMAND, "plan", folder / "job.yaml", "--json"], env=environment))


def our_job(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    """Run the recipe, and return its seconds by stage, and how often vLLM started."""
    environment = with_caches(options.caches or folder / "our-caches") | {"HS_ASSETS_HOME": str(folder / "home")}
    recipe, events = folder / "job.yaml", folder / "events.jsonl"
    command = [sys.executable, "-m", "benchmarks.timeline", events, "run", recipe, "--until", options.until]
    log = []
    began = time.time()
    with _gpu_activity() as activity, subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as run:
        for line in run.stderr or ():
            log.append(line.decode().rstrip())
            print(f"{time.time() - began:.1f} {log[-1]}", flush=True)
    ended = time.time()
    status = subprocess.check_output([*COMMAND, "status", recipe, "--json"], env=environment)
    return {
        "seconds": ended - began,
        "stages": stage_times(events, folder / "home/store", began, ended),
        "exit_status": run.returncode,
        "vllm_starts": sum(line.startswith("Loading the target in the vllm engine") for line in log),
        "gpu_busy_percent": activity,
        "status": json.loads(status),
    }


def peers_job(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    """Run each of the peers' stages in a process of its own, and return their seconds."""
    stages = {}
    with _gpu_activity() as activity:
        for stage in STAGES:
            began = time.time()
            command = [sys.executable, "-m", "benchmarks.job_peers", stage, folder]
            subprocess.run(command, env=with_caches(options.caches or folder / "their-caches"), check=True)
            work = json.loads((folder / f"peers-{stage}.json").read_text())
            stages[stage] = {"start": time.time() - began - work["work"], **work}
            print(f"The peers' {stage}: {json.dumps(stages[stage])}", flush=True)
    seconds = sum(stage["start"] + stage["work"] for stage in stages.values())
    return {"seconds": seconds, "stages": stages, "gpu_busy_percent": activity}


SIDES = {"plan": our_plan, "ours": our_job, "peers": peers_job}


@contextmanager
def _gpu_activity() -> Iterator[list[int]]:
    """Yield a list that, after the block, holds how busy the GPU was at each sample. Without a GPU it stays empty."""
    samples: list[int] = []
    if not Path("/dev/nvidiactl").exists():
        yield samples
        return
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--loop-ms={SAMPLE_MILLISECONDS}"]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
        samples += map(int, sampler.communicate()[0].split())


def _write_random_inputs(folder: Path, target: Path, shape: str, rows: int) -> None:
    config, rng = SHAPES[shape], np.random.default_rng(0)
    if not target.exists():
        save_random_target(config, target)
    with open(folder / "prompts.jsonl", "w") as file:
        for length in mixed_lengths(rows):
            tokens = rng.integers(len(MARKERS), config.vocab_size, int(length * (1 - ANSWER_SHARE)))
            prompt = " ".join(f"w{token}" for token in tokens)
            print(json.dumps({"messages": [{"role": "user", "content": prompt}]}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--scratch", help="a folder on the disk to be measured")
    parser.add_argument("--model", help="a real target")
    parser.add_argument("--prompts", type=absolute, help="for a real target: JSON lines, each with `messages`")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--max-tokens", type=int, help="of an answer")
    parser.add_argument("--targets", type=absolute, help="a folder that keeps the random target for later runs")
    parser.add_argument("--caches", type=absolute, help="a folder that keeps compiled kernels for later runs")
    parser.add_argument("--until", default="release", help="our last stage")
    parser.add_argument("--only", nargs="+", choices=SIDES, default=list(SIDES))
    options = parser.parse_args()
    if bool(options.model) != bool(options.prompts):
        parser.error("--model and --prompts go together")

    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder = absolute(scratch)
        target = (options.targets or folder) / "bfloat16"
        if not options.model:
            with ProcessPoolExecutor(1, get_context("fork")) as process:  # which gives the GPU's memory back
                process.submit(_write_random_inputs, folder, target, options.shape, options.rows).result()
        recipe = {
            "target": {"model": options.model or str(target)},
            "datasets": {"prompts": {"path": str(options.prompts or "prompts.jsonl")}},
            "answers": {"regenerate": True, "max_tokens": options.max_tokens},
        }
        if not options.model:
            recipe["draft"] = {"batch_tokens": STEP_TOKENS}
        (folder / "job.yaml").write_text(yaml.safe_dump(recipe))
        results = {}
        for side in options.only:
            results[side] = SIDES[side](folder, options)
            options.out.write_text(json.dumps(results))
            print(f"{side}: {results[side]['seconds']:.0f} s, {json.dumps(results[side]['stages'])}", flush=True)


if __name__ == "__main__":
    main()
