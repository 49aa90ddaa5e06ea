"""Measure the CPU time and the memory that reading data takes.

    python -m benchmarks.ingest tokens --rows 1000000   # read and tokenize, beside a script that uses `datasets`
    python -m benchmarks.ingest plain --rows 100000 --against COMMIT   # read plain rows, beside another commit
    python -m benchmarks.ingest logs --rows 1000000     # read logged requests, and a tenth as many
    python -m benchmarks.ingest new-file --rows 200000 --files 20000   # add one file to a folder of logs

`tokens` fetches only the model's tokenizer and config. Each measurement has a fresh process, so that its peak memory is
its own. Imports are in the memory, but not in the times.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import Any

WORDS = (
    "the of and to in is that for it as with was on be by at this have from or one had not but what all were when "
    "we there can an your which their said if do will each about how up out them then she many some so these would "
    "other into has more her two like him see time could no make than first been its who now people my made over"
)
MEMORY_LIMIT_MB = 1000

Figures = dict[str, Any]


def plain_rows() -> Iterator[dict[str, Any]]:
    rng, words = random.Random(0), WORDS.split()
    for number in count():
        question, answer = (" ".join(rng.choices(words, k=rng.randint(n, 2 * n))) for n in (6, 12))
        messages = [{"role": "user", "content": f"{question} {number}?"}, {"role": "assistant", "content": answer}]
        yield {"id": number, "messages": messages}


def logged_requests() -> Iterator[dict[str, Any]]:
    """Yield the plain rows as a gateway logs them: a Chat Completions request and its response, one a second."""
    for row in plain_rows():
        question, answer = row["messages"]
        created = 1_750_000_000 + row["id"]
        response = {
            "id": f"chatcmpl-{row['id']}",
            "object": "chat.completion",
            "created": created,
            "model": "target",
            "choices": [{"index": 0, "finish_reason": "stop", "message": answer}],
            "usage": {"prompt_tokens": 30, "completion_tokens": 36},
        }
        request = {"model": "target", "messages": [question], "temperature": 0.7}
        yield {"id": row["id"], "timestamp": created, "status": 200, "request": request, "response": response}


def write_rows(file: Path, rows: Iterator[dict[str, Any]], number: int) -> Path:
    file.parent.mkdir(exist_ok=True)
    with file.open("w") as stream:
        stream.writelines(json.dumps(row) + "\n" for row in islice(rows, number))
    return file


def ingest_alone(path: Path, settings: dict[str, Any], code: str | None = None) -> Figures:
    """Ingest a file or a folder into the store beside it, with the package in the folder `code` if that is given."""
    if code:
        sys.path.insert(0, code)
    from hs_assets.conversations.ingest import ingest
    from hs_assets.conversations.source import Source
    from hs_assets.recipe.data import DatasetSettings
    from hs_assets.store.store import Store
    from hs_assets.utils.progress import Progress

    assert not code or ingest.__code__.co_filename.startswith(code)
    source = Source("rows", DatasetSettings(path=str(path), **settings), str(path))
    figures: Figures = {}
    opened = []
    with timed(figures, "listing"):
        source.signature()
    sys.addaudithook(lambda event, values: opened.append(values[0]) if event == "open" else None)
    with timed(figures, "ingest"):
        stats = ingest(source, Store(path.with_suffix(".store")), Progress()).account
    files_opened = sum(str(file).startswith(str(path)) and str(file).endswith(".jsonl") for file in opened)
    return figures | {"rows": stats.read, "kept": stats.kept, "files_opened": files_opened, "peak_mb": peak_mb()}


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


def measure(label: str, way: Callable[..., Figures], *arguments: Any) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        figures = process.submit(way, *arguments).result()
    seconds = figures["ingest_cpu_s"] + figures.get("tokens_cpu_s", 0)
    figures["cpu_us_per_row"] = round(1e6 * seconds / figures["rows"], 1)
    print(json.dumps({"way": label, **figures}), flush=True)
    return figures


def check_scaling(small: Figures, large: Figures, rows: int) -> None:
    print(f"Ten times the rows cost {large['cpu_us_per_row'] / small['cpu_us_per_row']:.2f} times as much a row.")
    if large.get("kept", large["rows"]) != rows or large["peak_mb"] >= MEMORY_LIMIT_MB:
        sys.exit(f"Rows were lost, or memory reached {MEMORY_LIMIT_MB} MB.")


def measure_tokens(folder: Path, options: argparse.Namespace) -> None:
    model = os.path.abspath(options.model) if os.path.isdir(options.model) else options.model
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tenth = write_rows(folder / "tenth.jsonl", plain_rows(), options.rows // 10)
    whole = write_rows(folder / "whole.jsonl", plain_rows(), options.rows)
    measure("baseline", baseline, tenth, model)
    small, large = (measure("ours", ours, file, model) for file in (tenth, whole))
    check_scaling(small, large, options.rows)
    if large["unchanged_source_opened"]:
        sys.exit("An unchanged source was read again.")


def measure_plain(folder: Path, options: argparse.Namespace) -> None:
    """Alternate between the two commits, so that a busy machine slows both alike."""
    archive = subprocess.run(["git", "archive", options.against, "hs_assets"], check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-x", "-C", folder], check=True, input=archive.stdout)
    file = write_rows(folder / "rows.jsonl", plain_rows(), options.rows)
    for label, code in [(options.against, str(folder)), ("ours", None)] * options.repeats:
        measure(label, ingest_alone, file, {}, code)
        shutil.rmtree(file.with_suffix(".store"))


def measure_logs(folder: Path, options: argparse.Namespace) -> None:
    sizes = (options.rows // 10, options.rows)
    files = (write_rows(folder / f"{size}.jsonl", logged_requests(), size) for size in sizes)
    small, large = (measure("logs", ingest_alone, file, options.settings) for file in files)
    check_scaling(small, large, options.rows)


def measure_new_file(folder: Path, options: argparse.Namespace) -> None:
    rows = logged_requests()
    for label, numbers in (("every file", range(options.files)), ("one more file", [options.files])):
        for number in numbers:
            write_rows(folder / "logs" / f"{number:06d}.jsonl", rows, options.rows // options.files)
        figures = measure(label, ingest_alone, folder / "logs", options.settings)
    if figures["files_opened"] != 1:
        sys.exit("Files that had not changed were read again.")


def main() -> None:
    cases = {"tokens": measure_tokens, "plain": measure_plain, "logs": measure_logs, "new-file": measure_new_file}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", nargs="?", choices=cases, default="tokens")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--against", default="HEAD", help="the commit that `plain` compares with")
    parser.add_argument("--repeats", type=int, default=3, help="of `plain`")
    parser.add_argument("--files", type=int, default=20_000, help="over which `new-file` spreads the rows")
    parser.add_argument("--settings", type=json.loads, default={}, help="the keys of a dataset of logs, as JSON")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases[options.case](Path(folder), options)


if __name__ == "__main__":
    main()
