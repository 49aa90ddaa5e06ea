"""Whether a chunk costs more, or a stage takes more memory, in a dataset ten times the size.

    python -m benchmarks.growth [--rows 20000 200000] [--stages tokens states] [--folder DIR]

Each stage is the real `run --until STAGE`, in a process of its own, on a tiny target and short rows. The smaller
size is the baseline. With --folder the stores are kept, so that the stages can be measured in separate calls.
"""

import argparse
import json
import os
import statistics
import string
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.command import COMMAND
from hs_assets.utils.progress import Progress

CHUNK_ROWS = 2048
STAGES = ["conversations", "tokens", "states", "draft", "release"]
TEMPLATE = (
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
RECIPE = """
target: {model: ../model, dtype: float32}
datasets: {main: {path: data.jsonl}}
states: {engine: torch}
draft: {epochs: 1, steps: 1, batch_tokens: 4096}
evaluation: {serve: false}
release: {min_length: 1}
"""


class Laps(Progress):
    """The CPU time at which each chunk's worth of a stage's work was done."""

    def __init__(self, rows: int) -> None:
        self._rows, self._done, self._lap = rows, 0, 1.0
        self.times: list[tuple[float, float]] = []

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._done, self._lap, self.times = 0, (total or self._rows) * CHUNK_ROWS / self._rows, []

    def advance(self, amount: int, note: str = "") -> None:
        self._done += amount
        if self._done >= self._lap * (len(self.times) + 1):
            self.times.append((time.process_time(), self._done / self._lap))


def run_stage(recipe: Path, rows: int, stage: str) -> dict[str, Any]:
    from hs_assets.defs.local.run import run
    from hs_assets.pipeline.pipeline import Pipeline
    from hs_assets.recipe import load_recipe

    run(Pipeline(load_recipe(recipe)), stage, laps := Laps(rows))
    # Not ru_maxrss, which a process inherits from its parent.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    figures = {"cpu_seconds": round(time.process_time(), 1), "peak_mb": round(int(peak.split()[1]) * 1024 / 1e6)}
    if stage != "release":
        each = [(end - start) / (after - before) for (start, before), (end, after) in pairwise(laps.times)]
        figures["cpu_seconds_per_chunk"] = round(statistics.median(each), 3)
    return figures


def time_command(*arguments: str) -> dict[str, float]:
    wall, before = time.perf_counter(), os.times()
    subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return {"seconds": round(time.perf_counter() - wall, 2), "cpu_seconds": round(cpu, 2)}


def save_tiny_target(folder: Path) -> None:
    """Save a random model of four layers, with a tokenizer of single characters and a chat template."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    special = ["<end>", "<user>", "<assistant>"]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate([*special, *string.printable])}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(special)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE).save_pretrained(
        folder
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=512, eos_token_id=0, **sizes)).save_pretrained(folder)


def make_project(folder: Path, rows: int) -> Path:
    if not (model := folder.parent / "model").exists():
        save_tiny_target(model)
    if not folder.exists():
        folder.mkdir()
        with (folder / "data.jsonl").open("w") as file:  # of one length at any size
            file.writelines(json.dumps({"question": f"{n:06d}", "answer": f"{n % 97:02d}"}) + "\n" for n in range(rows))
        (folder / "growth.yaml").write_text(RECIPE)
    return folder / "growth.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--folder", type=Path)
    asked = parser.parse_args()
    with TemporaryDirectory() as scratch:
        for rows in asked.rows:
            recipe = make_project((asked.folder or Path(scratch)).absolute() / str(rows), rows)
            os.environ |= {"HS_ASSETS_HOME": str(recipe.parent / "home"), "HS_ASSETS_STORE": ""}
            for stage in asked.stages:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    figures = process.submit(run_stage, recipe, rows, stage).result()
                print(json.dumps({"rows": rows, "stage": stage, **figures}), flush=True)
            for command in (["status", str(recipe)], ["verify", str(recipe)], ["gc"]) if stage == STAGES[-1] else ():
                print(json.dumps({"rows": rows, "command": command[0], **time_command(*command)}), flush=True)


if __name__ == "__main__":
    main()
