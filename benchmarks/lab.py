"""Train each method for a real target with default settings, and time the drafts in vLLM on an idle GPU.

    python -m benchmarks.lab train --folder lab --data answers.jsonl.gz --prompts mt_bench.jsonl
    python -m benchmarks.lab time --folder lab

`train` runs the methods side by side through `hs-assets run`. `time` loads an engine for each draft and one without,
and times one while the others wait. It also counts the greedy answers that a draft, another batch size or float32
leaves unchanged.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml

from hs_assets.engines.generation import GenerationRequest, generate
from hs_assets.engines.vllm.generate import VllmGenerationEngine
from hs_assets.engines.vllm.memory import Workload
from hs_assets.engines.vllm.runtime import running_vllm
from hs_assets.evaluation.held_out import given_prompts
from hs_assets.evaluation.timing import time_generation
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.registry.speeds import Speed, speedups
from hs_assets.store.store import Store
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.progress import Progress

METHODS = ("eagle3", "dflash", "dspark", "mtp")
COMMAND = [sys.executable, "-c", "from hs_assets.cli.main import main; main()"]
MAX_TOKENS = 256
BATCH_SIZES = (80, 8)


def train(options: argparse.Namespace) -> None:
    """Print each method's predicted and served acceptance length, and save its draft's status."""

    def train_one(method: str) -> None:
        folder = options.folder / method
        folder.mkdir(parents=True, exist_ok=True)
        recipe = {
            "target": {"model": options.model},
            "datasets": {"answers": {"path": str(options.data.resolve())}},
            "draft": {"type": method},
            "evaluation": {"prompts": str(options.prompts.resolve()), "max_tokens": MAX_TOKENS, "concurrency": []},
        }
        (folder / f"{method}.yaml").write_text(yaml.safe_dump(recipe))
        place = {"cwd": folder, "env": os.environ | {"HS_ASSETS_HOME": str(folder), "HS_ASSETS_STORE": store(options)}}
        with open(folder / "run.log", "w") as log:
            subprocess.run([*COMMAND, "run", f"{method}.yaml"], stdout=log, stderr=log, **place)  # the gate may refuse
        status = subprocess.check_output([*COMMAND, "status", f"{method}.yaml", "--json"], **place)
        draft = json.loads(status)["drafts"][-1]
        (folder / "draft.json").write_text(json.dumps(draft))
        figures = {kind: draft[kind]["length"] for kind in ("predicted", "served")}
        show(method=method, released=draft["released"], **figures, interval=draft["served"]["interval"])

    with ThreadPoolExecutor(len(options.methods)) as pool:
        list(pool.map(train_one, options.methods))


def time_drafts(options: argparse.Namespace) -> None:
    """Print each draft's speed-ups, and the shares of greedy answers that stay the same."""
    drafts = {file.parent.name: json.loads(file.read_text()) for file in sorted(options.folder.glob("*/draft.json"))}
    first = next(method for method in METHODS if method in drafts)
    engines = [(method, "auto") for method in (None, *drafts)] + [(None, "float32"), (first, "float32")]
    with multiprocessing.get_context("spawn").Manager() as manager:
        turn, everyone = manager.Lock(), manager.Barrier(len(engines))
        tasks = [(options, first, drafts.get(method or ""), dtype, turn, everyone) for method, dtype in engines]
        with multiprocessing.get_context("spawn").Pool(len(engines)) as pool:
            results = dict(zip(engines, pool.starmap(run_engine, tasks, chunksize=1), strict=True))
    for (method, dtype), (answers, speeds) in results.items():
        baseline_answers, baseline_speeds = results[None, dtype]
        if not answers or not baseline_answers:
            continue
        compared = answers[0] if method else answers[1]
        change = f"{method} drafts" if method else f"{BATCH_SIZES[1]} requests at once, not {BATCH_SIZES[0]}"
        same = [one == other for one, other in zip(compared, baseline_answers[0], strict=True)]
        show(dtype=dtype, change=change, same_answers=sum(same) / len(same))
        for row in speedups(baseline_speeds + speeds)[len(baseline_speeds) :]:
            show(method=method, **row)


def run_engine(
    options: argparse.Namespace, recipe: str, draft: dict[str, Any] | None, dtype: str, turn: Any, everyone: Any
) -> tuple[list[list[Any]], list[Speed]]:
    """Return the greedy answers at each batch size, and the speeds. An engine that fails leaves the others to run."""
    answers: list[list[Any]] = []
    speeds: list[Speed] = []
    with ExitStack() as cleanup:
        try:
            backend, requests, length = open_engine(options, recipe, draft, dtype, cleanup)
            replies = [dict(generate(backend, requests, size)) for size in BATCH_SIZES[: 1 if draft else 2]]
            answers = [[replied[number].token_ids for number in range(len(requests))] for replied in replies]
        except Exception as error:
            show(method=draft and draft["method"], dtype=dtype, failed=str(error))
        everyone.wait()
        try:
            with turn:
                if answers and dtype == "auto":
                    speeds, _ = time_generation(backend, requests, options.concurrency, 2, length, Progress())
        finally:
            everyone.wait()
    return answers, speeds


def open_engine(
    options: argparse.Namespace, recipe: str, draft: dict[str, Any] | None, dtype: str, cleanup: ExitStack
) -> tuple[VllmGenerationEngine, list[GenerationRequest], int]:
    """Return a back end with this draft, the evaluation's requests, and the number of tokens drafted."""
    os.environ["HS_ASSETS_HOME"] = str(options.folder / recipe)
    pipeline = Pipeline(load_recipe(options.folder / recipe / f"{recipe}.yaml"), Store(store(options)))
    sampler = ChatTokenizer.load(pipeline.target, pipeline.tokens)
    assert pipeline.prompts
    prompts = given_prompts(pipeline.prompts.rows, sampler, 1024, options.samples)
    requests = [GenerationRequest(prompt.ids, options.max_tokens, sampler.stop_ids) for prompt in prompts]
    arguments: dict[str, Any] = {"enable_prefix_caching": False, "max_num_seqs": max(BATCH_SIZES)}
    length = len(draft["served"]["per_position"]) if draft else 0
    if draft:
        speculation = {"method": draft["method"], "model": draft["path"], "num_speculative_tokens": length}
        arguments |= {"speculative_config": speculation, "per_request_spec_decode_metrics": "detailed"}
        arguments |= {"hf_overrides": draft["hf_overrides"] or {}}
    longest = pipeline.target.context_length(1536)
    workload = Workload(len(requests) * longest)
    engine = running_vllm(pipeline.target, dtype, longest, arguments, "the benchmark", workload)
    return VllmGenerationEngine(cleanup.enter_context(engine)), requests, length


def store(options: argparse.Namespace) -> str:
    return str(options.folder / "store")


def show(**row: Any) -> None:
    print(json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["train", "time"])
    parser.add_argument("--folder", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="conversations with the target's own answers")
    parser.add_argument("--prompts", type=Path, help="to evaluate on")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--samples", type=int, default=80, help="prompts to time")
    parser.add_argument("--max-tokens", type=int, default=MAX_TOKENS, help="of each timed answer")
    options = parser.parse_args()
    if options.step == "train" and not (options.data and options.prompts):
        parser.error("train needs --data and --prompts")
    (train if options.step == "train" else time_drafts)(options)


if __name__ == "__main__":
    main()
