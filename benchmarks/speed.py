"""Capture and training at Qwen3-8B's shape beside their baselines, in one run on one GPU.

    pip install nvidia-ml-py && pip install --no-deps speculators==0.9.0
    python -m benchmarks.speed --out speed.json

Weights and tokens are random. Everything else is the product's own code: it loads the target from a
folder, commits synced shards, trains from them and exports the draft. It takes about
six minutes, and 50 GB under --scratch.
"""

import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any

os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # the first allows forks

import numpy as np
import torch

from benchmarks import baselines
from benchmarks.meter import Meter, TrainingMeter
from benchmarks.options import rows_parser
from benchmarks.workload import (
    SHAPES,
    capture_flops,
    capture_pairs,
    mixed_lengths,
    random_model,
    random_samples,
    store_tokens,
)
from hs_assets.engines.capture import SynchronousEngine
from hs_assets.engines.table import load_capture_engine
from hs_assets.engines.torch import packing
from hs_assets.engines.torch.capture import TorchForward
from hs_assets.recipe import Recipe
from hs_assets.states.capture import capture
from hs_assets.store.store import Store
from hs_assets.target.pin import pin_target
from hs_assets.target.weights import read_parts
from hs_assets.training.trainer import train

CHUNK_ROWS = 128


class Bench:
    """Each public method runs in a process of its own, so that memory and compilation are its own."""

    def __init__(self, scratch: Path, shape: str) -> None:
        self.scratch, self.config, self.store = scratch, SHAPES[shape], Store(scratch / "store")
        document = {
            "target": {"model": "./target"},
            "datasets": {"none": {"path": "none"}},
            "states": {"engine": "torch"},
        }
        self.recipe = Recipe(file=scratch / "benchmark.yaml", **document)

    def make_target(self) -> dict[str, float]:
        model = random_model(self.config)
        model.save_pretrained(self.scratch / "target", max_shard_size="4GB")
        pin_target(self.recipe, self.store)
        return {}

    def one_at_a_time(self) -> dict[str, float]:
        decoder, samples = random_model(self.config).model, self._chunks(1)[0]
        layers, tokens = self._inputs("mixed", [samples]).states.layers, sum(len(s.input_ids) for s in samples)
        rates = []
        for _ in range(2):  # the second pass has seen every length before
            seconds = baselines.timed(
                lambda: baselines.capture_one_at_a_time(decoder, samples, layers, self.scratch / "pt")
            )
            size = sum(file.stat().st_size for file in (self.scratch / "pt").iterdir())
            shutil.rmtree(self.scratch / "pt")
            rates.append(tokens / seconds)
        return {"tokens_per_s": max(rates), "bytes_per_token": size / tokens, "matmul_flops": baselines.matmul_rate()}

    def capture(self, chunks: int, kept: int) -> dict[str, float]:
        """Chunks after the first `kept` are deleted as they are committed, to spare the disk."""
        inputs = self._inputs("mixed" if chunks == kept else f"mixed-{chunks}", self._chunks(chunks))
        return self._capture(inputs, self._chunks(chunks), self._engine(inputs), kept)

    def capture_long_and_shared(self) -> dict[str, Any]:
        long = [random_samples([32000] * 4, self.config.vocab_size)]
        inputs = self._inputs("long", long)
        engine = self._engine(inputs)
        results = {"long": self._capture(inputs, long, engine)}
        prefix = np.arange(3000, dtype=np.int32) % self.config.vocab_size  # as a system prompt with tools
        shared = [
            [
                replace(s, input_ids=np.r_[prefix, s.input_ids], loss_mask=np.pad(s.loss_mask, (len(prefix), 0)))
                for s in self._chunks(1)[0][:48]
            ]
        ]
        results["shared_prefix"] = self._capture(self._inputs("shared", shared), shared, engine)
        packing.SHORTEST_SHARED = 2**31
        results["shared_prefix_recomputed"] = self._capture(self._inputs("unshared", shared), shared, engine)
        return results

    def capture_experts(self) -> dict[str, float]:
        """Built on the card, since its 60 GB may not fit on the disk."""
        self.config = SHAPES["qwen3-30b-a3b"]
        inputs = self._inputs("experts", self._chunks(3))
        forward = TorchForward(random_model(self.config).model, inputs.states.layers)
        return self._capture(inputs, self._chunks(3), SynchronousEngine("torch", forward, None))

    def train(self, chunks: int, epochs: int, keys: dict[str, Any]) -> dict[str, float]:
        settings = {"epochs": epochs, "batch_tokens": 8192, "checkpoint_seconds": 3600, **keys}
        inputs = self._inputs("mixed" if chunks == 1 else "mixed-20", self._chunks(chunks), **settings)
        for file in (self.scratch / "store/states").rglob("part-*"):  # read from the disk, not the page cache
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        parts, meter = read_parts(pin_target(self.recipe, self.store)), _CompiledOnce(settled=20)
        train(self.store, inputs, parts, meter)
        return meter.result

    def speculators(self, timed: bool) -> dict[str, Any]:
        """Called twice in one process: to compile, and later to be timed."""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = str(self.scratch / "peer-compiled")
        if not timed:
            Bench.peer = staticmethod(baselines.speculators_eagle3(self.config))
            return {"first_batch_s": baselines.timed(self.peer("adamw"))}
        results = {}
        for optimizer in ("adamw", "muon"):
            baselines.timed(step := self.peer(optimizer), 5)
            torch.cuda.reset_peak_memory_stats()
            rate = 8192 / baselines.timed(step, 25)
            results[optimizer] = {"tokens_per_s": rate, "gpu_gib": torch.cuda.max_memory_allocated() / 2**30}
        return results

    def _chunks(self, count: int) -> list[list[Any]]:
        return [random_samples(mixed_lengths(CHUNK_ROWS, n), self.config.vocab_size, n) for n in range(count)]

    def _inputs(self, name: str, chunks: list[list[Any]], **draft: Any) -> Any:
        return store_tokens(self.store, name, self.config, chunks, **draft)

    def _engine(self, inputs: Any) -> Any:
        return load_capture_engine(pin_target(self.recipe, self.store), inputs.states, self.recipe.states, 32768)

    def _capture(self, inputs: Any, chunks: list[list[Any]], engine: Any, kept: int = 10) -> dict[str, float]:
        """A short capture of other tokens compiles. The clock then runs until the last manifest is published."""
        warm_up, first = self._inputs(f"warm-up-{time.time()}", [self._chunks(1)[0][:17]]), Meter()
        list(capture(capture_pairs(self.store, warm_up), warm_up.states, lambda: engine, first))
        compiling, meter = time.perf_counter() - first.began, Meter()
        first.stop()
        with torch.compiler.set_stance("fail_on_recompile"):
            pairs, manifests = capture_pairs(self.store, inputs), []
            for manifest in capture(pairs, inputs.states, lambda: engine, meter):
                if len(manifests) >= kept:
                    Thread(target=self.store.delete, args=[pairs[len(manifests)][1].path]).start()
                manifests.append(manifest)
        seconds, lengths = time.perf_counter() - meter.began, np.array([len(s.input_ids) for c in chunks for s in c])
        return meter.stop() | {
            "first_batch_s": compiling,
            "tokens": int(lengths.sum()),
            "tokens_per_s": lengths.sum() / seconds,
            "flops": capture_flops(self.config, lengths) / seconds,
            "bytes_per_token": sum(manifest.bytes for manifest in manifests) / lengths.sum(),
        }


class _CompiledOnce(TrainingMeter):
    """Compiling again after the first step is an error."""

    def advance(self, amount: int, note: str = "") -> None:
        super().advance(amount)
        torch.compiler.set_stance("fail_on_recompile" if self.left else "default")


def _call(scratch: Path, shape: str, method: str, *arguments: Any) -> dict[str, Any]:
    return getattr(Bench(scratch, shape), method)(*arguments) | {"card": torch.cuda.get_device_name()}


JOBS = {
    "capture_small_cold": ("capture", 2, 2),
    "training_small_cold": ("train", 1, 3, {}),
    "speculators": ("speculators", True),
    "one_at_a_time": ("one_at_a_time",),
    "capture": ("capture", 20, 10),
    "training": ("train", 10, 1, {}),
    "training_adamw": ("train", 10, 1, {"optimizer": "adamw"}),
    "training_float8": ("train", 10, 1, {"float8": True}),
    "capture_special": ("capture_long_and_shared",),
    "capture_experts": ("capture_experts",),
}


def main() -> None:
    options = rows_parser(__doc__, SHAPES, JOBS).parse_args()
    results: dict[str, Any] = {"torch": torch.__version__}
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = f"{scratch}/compiled"

        def process() -> ProcessPoolExecutor:
            return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))

        def record(name: str, future: Future[dict[str, Any]]) -> None:
            if error := future.exception():  # the other measurements are still worth having
                traceback.print_exception(error)
            results[name] = {"failed": repr(error)} if error else future.result()
            print(f"{time.perf_counter() - began:.0f} s, {name}: {json.dumps(results[name])}", flush=True)
            options.out.write_text(json.dumps(results, indent=1))

        began, call, peer = time.perf_counter(), partial(_call, Path(scratch), options.shape), process()
        # The peer compiles while we do, and no rate is taken until it has finished.
        compiling = peer.submit(call, "speculators", False) if "speculators" in options.only else None
        for name in ("make_target", *(name for name in JOBS if name in options.only)):
            if compiling and name == "speculators":
                record("speculators_cold", compiling)
            with peer if name == "speculators" else process() as executor:
                record(name, executor.submit(call, *JOBS.get(name, [name])))
    sys.exit(any("failed" in result for result in results.values()))


if __name__ == "__main__":
    main()
