"""One training step of each method at Qwen3-8B's shape, beside speculators 0.9.0's, on one GPU.

    pip install --no-deps speculators==0.9.0
    python -m benchmarks.steps

Every batch is already on the card: 8,192 tokens in eight conversations, 75% of them answers. Block methods have five
layers, the whole vocabulary and 512 anchors.
"""

import argparse
import itertools
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks import baselines
from benchmarks.trial_ground import pool
from benchmarks.workload import ANSWER_SHARE, SHAPES
from hs_assets.drafts.checkpoint_io import new_draft
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.layers import layer_ids
from hs_assets.states.shards import Batch
from hs_assets.target.weights import Head, TargetParts
from hs_assets.training.model_init import trains_in_float8
from hs_assets.training.optimizer import Optimizer
from hs_assets.utils.device import default_device

TOKENS, CONVERSATIONS, ANCHORS = 8192, 8, 512
SHARE = ANCHORS / TOKENS / ANSWER_SHARE
DFLASH = {"type": "dflash", "steps": 15, "loss": "dpace", "anchor_share": SHARE}
PEER_ROWS = {
    "speculators dflash, blocks of 16": partial(baselines.speculators_dflash, anchors=ANCHORS),
    "speculators eagle3": baselines.speculators_eagle3,
}
ROWS: dict[str, dict[str, Any]] = {
    "dflash, blocks of 16": DFLASH,
    "dflash, blocks of 16, bfloat16": DFLASH | {"float8": False},
    "dspark, blocks of 7": {"type": "dspark", "anchor_share": SHARE},
    "eagle3": {},
    "eagle3, bfloat16": {"float8": False},
    "eagle3, lk": {"loss": "lk"},
}
OPTIMIZERS = ("adamw", "muon")

_steps: list[Callable[[str], Callable[[], None]]] = []  # the one of this process


def our_step(config: Any, keys: dict[str, Any]) -> Callable[[str], Callable[[], None]]:
    settings, device, size = DraftSettings(**keys), default_device(), config.vocab_size
    layers = layer_ids("eagle" if settings.type == "eagle3" else "dflash", config.num_hidden_layers)
    embedding, head = (0.02 * torch.randn(size, config.hidden_size, device=device).bfloat16() for _ in range(2))
    vocabulary = torch.arange(min(size, 32000) if settings.type == "eagle3" else size)
    with device:
        draft = new_draft(TargetParts(config, embedding, Head(head)), settings, layers, vocabulary)
    if trains_in_float8(settings, config.hidden_size, device, torch.bfloat16):
        draft.train_in_float8()
    length, numbers = TOKENS // CONVERSATIONS, itertools.count()
    batch = Batch(
        np.full(CONVERSATIONS, length),
        np.random.default_rng(0).integers(size, size=TOKENS, dtype=np.int32),
        np.arange(TOKENS) % length >= length * (1 - ANSWER_SHARE),
        torch.randn(TOKENS, len(layers) + 1, config.hidden_size, device=device).bfloat16(),
    )

    def with_optimizer(kind: str) -> Callable[[], None]:
        optimizer = Optimizer(draft, device, torch.bfloat16, kind)

        def step() -> None:
            (draft.loss(batch, number := next(numbers)) / TOKENS).backward()
            optimizer.step(number, 1e-4)

        return step

    return with_optimizer


def _build(shape: str, row: str) -> float:
    config = SHAPES[shape]
    _steps.append(PEER_ROWS[row](config) if row in PEER_ROWS else our_step(config, ROWS[row]))
    seconds = baselines.timed(_steps[0]("adamw"))
    torch.cuda.empty_cache()
    return seconds


def _time(kind: str) -> str:
    step = _steps[0](kind)
    baselines.timed(step, 3)
    torch.cuda.reset_peak_memory_stats()
    seconds, peak = baselines.timed(step, 12), torch.cuda.max_memory_allocated() / 2**30
    del step
    torch.cuda.empty_cache()
    return f"{kind} {seconds * 1000:.1f} ms, {peak:.1f} GiB"


def start(shape: str, rows: list[str]) -> dict[str, tuple[Executor, Any]]:
    """Build and compile each row in a process of its own, all at once."""
    return {row: (process := pool(), process.submit(_build, shape, row)) for row in rows}


def measure(started: dict[str, tuple[Executor, Any]]) -> None:
    errors = {row: built.exception() for row, (_, built) in started.items()}
    for row, (process, built) in started.items():
        with process:
            if errors[row]:
                print(f"{row}: failed with {errors[row]!r}{errors[row].__cause__}", flush=True)
                continue
            times = "; ".join(process.submit(_time, kind).result() for kind in OPTIMIZERS)
            print(f"{row}: {times}; first step {built.result():.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--only", nargs="+", choices=[*PEER_ROWS, *ROWS], help="as many as fit the GPU together")
    options = parser.parse_args()
    methods = [[row for row in (*PEER_ROWS, *ROWS) if ("eagle3" in row) == is_eagle] for is_eagle in (True, False)]
    for rows in [options.only] if options.only else methods:
        measure(start(options.shape, rows))
