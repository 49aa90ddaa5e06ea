"""Serve drafts that `benchmarks.search` has trained in vLLM, and compare their acceptance lengths and their speeds.

    python -m benchmarks.served results.jsonl speculators:3 eagle3:3 eagle3:5 dflash2:7 --out served.jsonl \\
        --model MODEL --report mt_bench_questions.jsonl HumanEval.jsonl.gz gsm8k_test_head.jsonl

Each argument is a variant's name and a draft length, and the first is the baseline. Each gets an engine in a process of
its own, as soon as the search has saved it. All answer greedily. They are then timed one at a time, in several rounds,
on the prompts of the first file.
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.search_results import compare, read_results, save_result
from benchmarks.serving_lines import call, ratio, servers, show
from benchmarks.trial_ground import LONGEST_PROMPT, pipeline, prompts_in
from hs_assets.engines.base import EngineSetup
from hs_assets.engines.generation import GenerationRequest, generate
from hs_assets.engines.vllm.serving import Speculation, VllmServingEngine
from hs_assets.evaluation.generations import served_acceptance
from hs_assets.evaluation.timing import Timer
from hs_assets.recipe.methods import DEFAULT_METHOD, served_method
from hs_assets.registry.speeds import Speed
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.progress import Progress

SEQUENCES = 64
TIMED_TOKENS = 128
MIN_TIMED_REQUESTS = 4
SHARED_GPU = {"max_num_seqs": SEQUENCES, "kv_cache_memory_bytes": 3 * 2**30, "gpu_memory_utilization": 0.03}


class Server:
    """One draft's engine, in the process that holds it."""

    def __init__(self, options: argparse.Namespace, name: str) -> None:
        variant, length = name.split(":")
        self._length = int(length)
        lab = pipeline(options)
        stop_ids = ChatTokenizer.load(lab.target, lab.tokens).stop_ids
        self._requests = {
            file.name.split(".")[0]: [
                GenerationRequest(ids, options.max_tokens, stop_ids) for ids in prompts_in(options, file)
            ]
            for file in options.report
        }
        result = _saved_result(options.results, variant)
        method = served_method(result["keys"].get("type", DEFAULT_METHOD))
        setup = EngineSetup(lab.target, "auto", LONGEST_PROMPT + options.max_tokens, SHARED_GPU, "the benchmark")
        self._engine = VllmServingEngine(setup, Speculation(method, result["folder"], self._length), SEQUENCES)

    def count(self) -> dict[str, list[list[int]]]:
        """Return, for each file, the steps and the accepted tokens that vLLM counted in each answer."""
        counts = {}
        for group, requests in self._requests.items():
            replies = dict(generate(self._engine, requests, SEQUENCES))
            by_position = served_acceptance([replies[number] for number in sorted(replies)], self._length)
            counts[group] = np.stack([by_position[:, 0], by_position[:, 1:].sum(1)], 1).tolist()
        return counts

    def time(self, concurrency: int, seed: int) -> Speed:
        """Return the speed on the first file's prompts, in an order that the seed gives."""
        requests = next(iter(self._requests.values()))
        shuffled = random.Random(seed).sample(requests, len(requests))
        shortened = [replace(request, max_tokens=min(request.max_tokens, TIMED_TOKENS)) for request in shuffled]
        [speed], _ = Timer(shortened, MIN_TIMED_REQUESTS, Progress()).time(self._engine, [self._length], [concurrency])
        return speed

    def close(self) -> None:
        self._engine.close()


def start(options: argparse.Namespace, name: str) -> None:
    servers.append(Server(options, name))


def _saved_result(file: Path, variant: str) -> dict[str, Any]:
    """Return the search's result for a variant, once it has one."""
    while not file.exists() or variant not in read_results(file):
        time.sleep(1)
    return read_results(file)[variant]


def count_acceptance(options: argparse.Namespace, name: str, process: ProcessPoolExecutor) -> bool:
    """Start a draft's engine, and save its counts. Return whether that succeeded."""
    try:
        process.submit(start, options, name).result()
        counts = process.submit(call, "count").result()
    except Exception as error:
        show(name=name, failed=repr(error))
        return False
    show(name=name, **save_result(options.out, {"name": name}, counts))
    return True


def compare_speeds(options: argparse.Namespace, processes: dict[str, ProcessPoolExecutor]) -> None:
    """Print each draft's tokens per second, and their ratio to the first draft's."""
    for concurrency in options.concurrency:
        rounds = defaultdict(list)
        for seed in range(options.rounds):
            for name, process in processes.items():
                rounds[name].append(process.submit(call, "time", concurrency, seed).result())
        speeds = {name: _joined(timed) for name, timed in rounds.items()}
        for name, speed in speeds.items():
            over_baseline = ratio(speed, next(iter(speeds.values())))
            show(name=name, **speed.model_dump(), over_baseline=over_baseline)


def _joined(speeds: list[Speed]) -> Speed:
    repeats = [rate for speed in speeds for rate in speed.repeats]
    means = {
        "tokens_per_second": statistics.geometric_mean(repeats),
        "acceptance_length": statistics.mean(speed.acceptance_length or 1 for speed in speeds),
    }
    return speeds[0].model_copy(update={"repeats": repeats, **means})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="the search's --out")
    parser.add_argument("drafts", nargs="+", metavar="NAME:LENGTH")
    parser.add_argument("--out", type=Path, required=True, help="gets a line for each draft, with its counts")
    parser.add_argument("--model", required=True)
    parser.add_argument("--report", type=Path, nargs="+", required=True, help="prompts to report on")
    parser.add_argument("--prompts", type=int, default=80, help="of each file")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--concurrency", type=int, nargs="*", default=[1, 32])
    parser.add_argument("--rounds", type=int, default=2)
    parser.set_defaults(rows=None, epochs=1, validation_share=0.05)  # for a pipeline that only reads the prompts
    options = parser.parse_args()
    options.data = options.report

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        options.scratch = Path(scratch)
        for file in options.report:  # before the processes race to pin the target and to read the prompts
            prompts_in(options, file)
        context = multiprocessing.get_context("spawn")
        processes = {name: cleanup.enter_context(ProcessPoolExecutor(1, context)) for name in options.drafts}
        with ThreadPoolExecutor(len(processes)) as threads:
            counted = {name: threads.submit(count_acceptance, options, name, one) for name, one in processes.items()}
        running = {name: process for name, process in processes.items() if counted[name].result()}
        compare(options.out, dict.fromkeys(running, options.drafts[0]))
        compare_speeds(options, running)
        for process in running.values():
            process.submit(call, "close").result()


if __name__ == "__main__":
    main()
