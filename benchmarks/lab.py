"""Train each method for a real target with default settings, and time the drafts in vLLM on an idle GPU.

    python -m benchmarks.lab train --folder lab --data answers.jsonl.gz --prompts mt_bench.jsonl
    python -m benchmarks.lab time --folder lab
    python -m benchmarks.lab lines --folder lab --draft FOLDER --prompts mt_bench.jsonl

`train` runs the methods side by side through `hs-assets run`. `time` loads an engine for each draft and one without,
and times one while the others wait. It also counts the greedy answers that a draft, another batch size or float32
leaves unchanged. `lines` compares the plain serving line with the tuned one: see `serving_lines.py`.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import yaml

from benchmarks.command import COMMAND
from benchmarks.serving_lines import compare_lines, show
from hs_assets.engines.base import EngineSetup
from hs_assets.engines.generation import GenerationRequest, generate
from hs_assets.engines.vllm.serving import Speculation, VllmServingEngine
from hs_assets.evaluation.held_out import given_prompts
from hs_assets.evaluation.timing import Timer
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.recipe.methods import served_method
from hs_assets.registry.speeds import Speed, speedups
from hs_assets.store.store import Store
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.progress import Progress

METHODS = ("eagle3", "dflash", "dspark", "mtp")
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
                    speeds, _ = Timer(requests, 2, Progress()).time(backend, [length], options.concurrency)
        finally:
            everyone.wait()
    return answers, speeds


def open_engine(
    options: argparse.Namespace, recipe: str, draft: dict[str, Any] | None, dtype: str, cleanup: ExitStack
) -> tuple[VllmServingEngine, list[GenerationRequest], int]:
    """Return a back end with this draft, the evaluation's requests, and the number of tokens drafted."""
    os.environ["HS_ASSETS_HOME"] = str(options.folder / recipe)
    pipeline = Pipeline(load_recipe(options.folder / recipe / f"{recipe}.yaml"), Store(store(options)))
    sampler = ChatTokenizer.load(pipeline.target, pipeline.tokens)
    assert pipeline.prompts
    prompts = given_prompts(pipeline.prompts.rows, sampler, 1024, options.samples)
    requests = [GenerationRequest(prompt.ids, options.max_tokens, sampler.stop_ids) for prompt in prompts]
    length = len(draft["served"]["per_position"]) if draft else 0
    speculation = Speculation(served_method(draft["method"]), draft["path"], length) if draft else None
    arguments = {"max_num_seqs": max(BATCH_SIZES), "hf_overrides": (draft and draft["hf_overrides"]) or {}}
    setup = EngineSetup(pipeline.target, dtype, pipeline.target.context_length(1536), arguments, "the benchmark")
    engine = VllmServingEngine(setup, speculation, max(options.concurrency))
    return cleanup.enter_context(closing(engine)), requests, length


def store(options: argparse.Namespace) -> str:
    return str(options.folder / "store")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["train", "time", "lines"])
    parser.add_argument("--folder", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="conversations with the target's own answers")
    parser.add_argument("--prompts", type=Path, help="to evaluate on")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--samples", type=int, default=80, help="prompts to time")
    parser.add_argument("--max-tokens", type=int, default=MAX_TOKENS, help="of each timed answer")
    parser.add_argument("--draft", type=lambda text: Path(text).resolve(), help="the draft's folder, for `lines`")
    parser.add_argument("--temperature", type=float, default=0.7, help="for `lines`")
    options = parser.parse_args()
    if options.step == "lines" and not (options.draft and options.prompts):
        parser.error("lines needs --draft and --prompts")
    if options.step == "train" and not (options.data and options.prompts):
        parser.error("train needs --data and --prompts")
    {"train": train, "time": time_drafts, "lines": compare_lines}[options.step](options)


if __name__ == "__main__":
    main()
