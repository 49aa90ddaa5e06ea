"""Compare the plain serving line with the one that the evaluation finds, for `python -m benchmarks.lab lines`.

Each line has an engine in its own process. They start together, and are timed one at a time. The evaluation's tuner
sees half of the prompts, and the lines are timed on the other half. `hidden draft` is the target alone as the
evaluation times it, in the draft's engine, so its speed-up should be 1.
"""

import argparse
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

import yaml

from hs_assets.drafts.checkpoint_io import load_draft
from hs_assets.engines.vllm.serving import IDLE_DRAFT, PROBABILISTIC, Speculation, VllmServingEngine
from hs_assets.evaluation.answering import Answerer, EvaluationBudget, longest_sequence
from hs_assets.evaluation.generations import served_acceptance
from hs_assets.evaluation.held_out import given_prompts
from hs_assets.evaluation.runner import block_length
from hs_assets.evaluation.sampling import Sampling
from hs_assets.evaluation.statistics import acceptance_length
from hs_assets.evaluation.timing import Timer
from hs_assets.evaluation.tuning import Tuner
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.recipe.methods import served_method
from hs_assets.registry.speeds import Speed, speedups
from hs_assets.store.store import Store
from hs_assets.target.weights import read_parts
from hs_assets.utils.progress import Progress

ENGINES = ("alone", "plain", "tuned", "adaptive")


class Server:
    """One line's engine, in the process that holds it."""

    def __init__(self, options: argparse.Namespace, name: str) -> None:
        pipeline = open_pipeline(options)
        assert pipeline.prompts
        answerer = Answerer(pipeline.recipe, pipeline.target, pipeline.inputs(), Progress(), serve=True)
        draft = load_draft(str(options.draft), read_parts(pipeline.target))
        draft.steps = draft.max_steps or answerer.inputs.settings.steps
        budget = EvaluationBudget.of(pipeline.recipe, draft.steps)
        prompts = given_prompts(pipeline.prompts.rows, answerer.chat_tokenizer, 1024, options.samples)
        requests = [answerer.request(prompt, options.max_tokens, Sampling(options.temperature)) for prompt in prompts]
        lengths = sorted({0, *(min(length, draft.max_steps or length) for length in budget.draft_lengths)})
        half = len(requests) // 2

        self.answerer = answerer
        self.steps = draft.steps
        self.block_length = block_length(draft)
        self.tuning_requests = requests[:half]
        self.tuner = Tuner(answerer, self.tuning_requests, lengths)
        timed = [replace(one, max_tokens=min(one.max_tokens, budget.timed_tokens)) for one in requests[half:]]
        self.timer = Timer(timed, budget.min_timed_requests, Progress())
        self.schedule = [[1, max(options.concurrency), draft.steps]]

        plain = Speculation(served_method(draft.method), str(options.draft), draft.steps)
        sampled = options.temperature > 0
        speculation = {
            "alone": None,
            "plain": plain,
            "tuned": replace(plain, other_lengths=frozenset(lengths) - {draft.steps}, probabilistic=sampled),
            "adaptive": replace(
                plain, options={"enable_adaptive_verification": True, **(PROBABILISTIC if sampled else {})}
            ),
        }[name]
        self.cleanup = ExitStack()
        loading = answerer.generation_engine(longest_sequence(requests), speculation, draft.target_overrides)
        self.engine = cast(VllmServingEngine, self.cleanup.enter_context(loading))

    def acceptance(self) -> float:
        """Return the acceptance length on the tuner's prompts. It should be the same in the plain and tuned engines."""
        self.replies = self.answerer.replies(self.engine, self.tuning_requests, "answers")
        return float(acceptance_length(served_acceptance(self.replies, self.steps)))

    def tune(self) -> dict[str, Any]:
        began = time.monotonic()
        tuning = self.tuner.in_one_engine(self.engine, self.replies, self.steps, self.block_length)
        assert tuning and tuning.options
        constant = [[*self.schedule[0][:2], tuning.options["num_speculative_tokens"]]]
        self.schedule = tuning.options.get("num_speculative_tokens_per_batch_size", constant)
        rows = [(row["concurrency"], row["draft_length"], round(row["speedup"], 2)) for row in speedups(tuning.speeds)]
        return {
            "options": tuning.options,
            "probabilistic_acceptance_length": tuning.probabilistic and tuning.probabilistic["length"],
            "concurrency_length_speedup": rows,
            "seconds": time.monotonic() - began,
        }

    def time(self, concurrency: int, with_draft: bool) -> Speed:
        """Return the speed at the length that the line gives this batch size, or without the draft."""
        [length] = [length for low, high, length in self.schedule if low <= concurrency <= high]
        return self.timer.time(self.engine, [(length or IDLE_DRAFT) if with_draft else 0], [concurrency])[0][0]

    def close(self) -> None:
        self.cleanup.close()


servers: list[Any] = []  # the one of this process, on which `call` calls a method


def start(options: argparse.Namespace, name: str) -> float:
    began = time.monotonic()
    servers.append(Server(options, name))
    return time.monotonic() - began


def call(method: str, *arguments: Any) -> Any:
    return getattr(servers[0], method)(*arguments)


def open_pipeline(options: argparse.Namespace) -> Pipeline:
    pipeline = Pipeline(load_recipe(options.folder / "lines.yaml"), Store(options.folder / "store"))
    pipeline.read_prompts()
    return pipeline


def compare_lines(options: argparse.Namespace) -> None:
    """Print what the tuner chose, and each line's speed against the target alone and against the plain line."""
    prompts = str(options.prompts.resolve())
    recipe = {
        "target": {"model": options.model},
        "datasets": {"unused": {"path": prompts}},
        "evaluation": {"prompts": prompts, "concurrency": options.concurrency},
    }
    options.folder.mkdir(parents=True, exist_ok=True)
    (options.folder / "lines.yaml").write_text(yaml.safe_dump(recipe))
    open_pipeline(options).inputs()  # pins the target before the processes race to

    with ExitStack() as cleanup:
        context = multiprocessing.get_context("spawn")
        pools = {name: cleanup.enter_context(ProcessPoolExecutor(1, context)) for name in ENGINES}

        def ask(name: str, method: str, *arguments: Any) -> Any:
            """Return the engine's result, or None if it fails now or has failed before."""
            try:
                return pools[name].submit(call, method, *arguments).result() if name in pools else None
            except Exception as error:
                show(engine=name, failed=repr(error))
                del pools[name]
                return None

        for name, started in [(name, pool.submit(start, options, name)) for name, pool in pools.items()]:
            if error := started.exception():
                show(engine=name, failed=repr(error))
                del pools[name]
            else:
                show(engine=name, start_seconds=started.result())
        for name in ("plain", "tuned"):
            show(engine=name, acceptance_length=ask(name, "acceptance"))
        show(tuning=ask("tuned", "tune"))
        for concurrency in options.concurrency:
            alone = ask("alone", "time", concurrency, False)
            speeds = {name: ask(name, "time", concurrency, True) for name in ENGINES[1:]}
            speeds["hidden draft"] = ask("tuned", "time", concurrency, False)
            for line, speed in speeds.items():
                if speed:
                    ratios = {"over_alone": ratio(speed, alone), "over_plain": ratio(speed, speeds["plain"])}
                    show(line=line, **speed.model_dump(exclude={"repeats"}), **ratios)
        for name in ENGINES:
            ask(name, "close")


def ratio(speed: Speed, baseline: Speed | None) -> list[float] | None:
    """Return the ratio of two speeds, and the ends of its paired 95% interval."""
    if not baseline:
        return None
    pair = [baseline.model_copy(update={"draft_length": 0}), speed.model_copy(update={"draft_length": 1})]
    row = speedups(pair)[1]
    return [round(value, 3) for value in (row["speedup"], *row["interval"])]


def show(**row: Any) -> None:
    print(json.dumps(row), flush=True)
