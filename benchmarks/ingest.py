"""Ingest and tokenize many short rows, beside the way that a script would do it with `datasets`.

    python -m benchmarks.ingest --rows 1000000 --model HuggingFaceTB/SmolLM2-135M-Instruct

Only the model's tokenizer and config are fetched. Each measurement has a fresh process, so that its
peak memory is its own. Importing transformers is in the memory, but not in the times.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

WORDS = (
    "the of and to in is that for it as with was on be by at this have from or one had not but what all were when "
    "we there can an your which their said if do will each about how up out them then she many some so these would "
    "other into has more her two like him see time could no make than first been its who now people my made over"
)
MEMORY_LIMIT_MB = 1000

Figures = dict[str, Any]


def write_rows(file: Path, rows: int) -> None:
    rng, words = random.Random(0), WORDS.split()
    with file.open("w") as stream:
        for number in range(rows):
            question, answer = (" ".join(rng.choices(words, k=rng.randint(n, 2 * n))) for n in (6, 12))
            messages = [{"role": "user", "content": f"{question} {number}?"}, {"role": "assistant", "content": answer}]
            stream.write(json.dumps({"id": number, "messages": messages}) + "\n")


def ours(file: Path, model: str) -> Figures:
    from hs_assets.conversations.ingest import ingest
    from hs_assets.pipeline.pipeline import Pipeline
    from hs_assets.recipe import load_recipe
    from hs_assets.stages.worker import Worker
    from hs_assets.tokens.tokenizer import ChatTokenizer
    from hs_assets.utils.progress import Progress

    os.environ["HS_ASSETS_HOME"] = str(file.with_suffix(".home"))
    os.environ.pop("HS_ASSETS_STORE", None)
    recipe = file.with_suffix(".yaml")
    recipe.write_text(json.dumps({"target": {"model": model}, "datasets": {"rows": {"path": file.name}}}))
    pipeline, figures, opened = Pipeline(load_recipe(recipe)), {}, []
    [source] = pipeline.sources
    ChatTokenizer.load(pipeline.target, pipeline.tokens)  # for its imports
    sys.addaudithook(lambda event, values: opened.append(1) if event == "open" and values[0] == str(file) else None)

    with timed(figures, "ingest"):
        snapshot = ingest(source, pipeline.store, Progress())
    figures["source_opened"] = len(opened)
    with timed(figures, "tokens"):
        facts = [manifest.facts for manifest in Worker().tokens(pipeline, [chunk.digest for chunk in snapshot.chunks])]
    opened.clear()
    with timed(figures, "unchanged"):
        assert ingest(source, pipeline.store, Progress()) == snapshot
    counts = {name: sum(chunk[name] for chunk in facts) for name in ("rows", "tokens")}
    return figures | counts | {"unchanged_source_opened": len(opened), "peak_mb": peak_mb()}


def baseline(file: Path, model: str) -> Figures:
    """`load_dataset`, then `map` with the template applied to the prompt and to the whole. It drops no duplicates."""
    import datasets
    from transformers import AutoTokenizer

    datasets.config.HF_HUB_OFFLINE = True
    datasets.disable_progress_bars()
    tokenizer, figures = AutoTokenizer.from_pretrained(model), {}

    def tokenize(batch: dict[str, Any]) -> dict[str, Any]:
        whole = tokenizer.apply_chat_template(batch["messages"], return_dict=False)
        openings = [messages[:-1] for messages in batch["messages"]]
        prompts = tokenizer.apply_chat_template(openings, add_generation_prompt=True, return_dict=False)
        masks = [[0] * len(prompt) + [1] * (len(ids) - len(prompt)) for prompt, ids in zip(prompts, whole, strict=True)]
        return {"input_ids": whole, "loss_mask": masks}

    with timed(figures, "ingest"):
        rows = datasets.load_dataset("json", data_files=str(file), cache_dir=str(file.with_suffix(".cache")))["train"]
    with timed(figures, "tokens"):
        rows = rows.map(tokenize, batched=True, remove_columns=["messages"], new_fingerprint="tokens")
    tokens = sum(int(chunk.value_lengths().sum().as_py()) for chunk in rows.data["input_ids"].chunks)
    return figures | {"rows": len(rows), "tokens": tokens, "peak_mb": peak_mb()}


@contextmanager
def timed(figures: Figures, name: str) -> Iterator[None]:
    cpu, wall = time.process_time(), time.monotonic()
    yield
    figures[f"{name}_cpu_s"] = round(time.process_time() - cpu, 3)
    figures[f"{name}_wall_s"] = round(time.monotonic() - wall, 3)


def peak_mb() -> int:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


def measure(way: Callable[[Path, str], Figures], file: Path, model: str) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        figures = process.submit(way, file, model).result()
    figures["cpu_us_per_row"] = round(1e6 * (figures["ingest_cpu_s"] + figures["tokens_cpu_s"]) / figures["rows"], 1)
    print(json.dumps({"way": way.__name__, **figures}), flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--rows", type=int, default=1_000_000, help="a tenth as many are measured too, and the baseline"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    options = parser.parse_args()
    model = os.path.abspath(options.model) if os.path.isdir(options.model) else options.model
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        tenth, whole = Path(folder, "tenth.jsonl"), Path(folder, "whole.jsonl")
        write_rows(tenth, options.rows // 10)
        write_rows(whole, options.rows)
        measure(baseline, tenth, model)
        small, large = measure(ours, tenth, model), measure(ours, whole, model)
    print(f"Ten times the rows cost {large['cpu_us_per_row'] / small['cpu_us_per_row']:.2f} times as much a row.")
    if large["rows"] != options.rows or large["peak_mb"] >= MEMORY_LIMIT_MB or large["unchanged_source_opened"]:
        sys.exit(f"Rows were lost, memory reached {MEMORY_LIMIT_MB} MB, or an unchanged source was read again.")


if __name__ == "__main__":
    main()
