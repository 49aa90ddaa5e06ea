"""The whole job, from prompts to a release, through `hs-assets run` with default settings, beside the peers' ways.

    pip install --no-deps speculators==0.9.0
    python -m benchmarks.job --out job.json --rows 4096
    python -m benchmarks.job --out job.json --model HuggingFaceTB/SmolLM2-135M-Instruct --prompts prompts.jsonl

Without --model, the target has Qwen3-8B's shape and random weights, and a conversation has about 1,000 tokens, of which
750 are answer. The gate refuses such a target's draft, after all the work. Every time is wall-clock time on a GPU that
is otherwise idle, and includes imports, loading and compiling. Each side starts with empty caches.
"""

import argparse
import json
import os
import re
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

from benchmarks.command import COMMAND
from benchmarks.job_peers import STEPS
from benchmarks.workload import ANSWER_SHARE, MARKERS, SHAPES, mixed_lengths, save_random_target

CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")
TASK = re.compile(r"([a-z][\w ,]*): [\d,]+")  # the start of a line of progress
SAMPLE_MILLISECONDS = 500


def our_job(folder: Path) -> dict[str, Any]:
    """Run the recipe, and return its seconds, when each task began, and how often vLLM started."""
    environment = _with_empty_caches(folder / "our-caches") | {"HS_ASSETS_HOME": str(folder / "home")}
    log: list[tuple[float, str]] = []
    began = time.perf_counter()
    with (
        _gpu_activity() as activity,
        subprocess.Popen([*COMMAND, "run", "job.yaml"], cwd=folder, env=environment, stderr=subprocess.PIPE) as run,
    ):
        for line in run.stderr or ():
            log.append((round(time.perf_counter() - began, 1), line.decode().rstrip()))
            print(*log[-1], flush=True)
    seconds = time.perf_counter() - began
    status = subprocess.check_output([*COMMAND, "status", "job.yaml", "--json"], cwd=folder, env=environment)
    tasks = {match[1]: at for at, line in reversed(log) if (match := TASK.match(line))}
    return {
        "seconds": seconds,
        "exit_status": run.returncode,
        "vllm_starts": sum(line.startswith("Loading the target in the vllm engine") for _, line in log),
        "tasks_began": dict(reversed(tasks.items())),
        "gpu_busy_percent": activity,
        "status": json.loads(status),
    }


def peers_job(folder: Path) -> dict[str, Any]:
    """Run each of the peers' steps in a process of its own, and return their seconds."""
    seconds = {}
    with _gpu_activity() as activity:
        for step in STEPS:
            began = time.perf_counter()
            command = [sys.executable, "-m", "benchmarks.job_peers", step, str(folder)]
            subprocess.run(command, env=_with_empty_caches(folder / "their-caches"), check=True)
            seconds[step] = time.perf_counter() - began
            print(f"The peers' {step}: {seconds[step]:.0f} s", flush=True)
    return {"seconds": sum(seconds.values()), "steps": seconds, "gpu_busy_percent": activity}


def _with_empty_caches(folder: Path) -> dict[str, str]:
    return os.environ | {name: str(folder / name.lower()) for name in CACHES}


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


def _write_random_inputs(folder: Path, shape: str, rows: int) -> None:
    config, rng = SHAPES[shape], np.random.default_rng(0)
    save_random_target(config, folder / "target")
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
    parser.add_argument("--prompts", type=Path, help="for a real target: JSON lines, each with `messages`")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--only", choices=["ours", "peers"])
    options = parser.parse_args()
    if bool(options.model) != bool(options.prompts):
        parser.error("--model and --prompts go together")

    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder = Path(scratch)
        if not options.model:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:  # which gives the GPU's memory back
                process.submit(_write_random_inputs, folder, options.shape, options.rows).result()
        recipe = {
            "target": {"model": options.model or "./target"},
            "datasets": {"prompts": {"path": str(options.prompts.resolve() if options.model else "prompts.jsonl")}},
            "answers": {"regenerate": True},
        }
        (folder / "job.yaml").write_text(yaml.safe_dump(recipe))
        results = {}
        for side, job in {"ours": our_job, "peers": peers_job}.items():
            if options.only in (None, side):
                results[side] = job(folder)
                options.out.write_text(json.dumps(results))
                print(f"{side}: {results[side]['seconds']:.0f} s", flush=True)


if __name__ == "__main__":
    main()
