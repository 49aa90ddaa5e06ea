"""Long samples, and training with no stored states, at Qwen3-8B's shape on one GPU.

    pip install nvidia-ml-py
    python -m benchmarks.scale --out scale.json

Weights and tokens are random, and so are the states of the long samples. The rest is the product's own code.
Each row has a process of its own. All compile at once, and then each is measured alone, in 80 GB at most.
It takes about three minutes, and 20 GB under --scratch.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # the first allows forks
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, (os.cpu_count() or 1) // 4)))

import torch
from safetensors.torch import save_file

from benchmarks.meter import TrainingMeter
from benchmarks.options import rows_parser
from benchmarks.workload import SHAPES, capture_pairs, mixed_lengths, random_model, random_samples, store_tokens
from hs_assets.engines.capture import SynchronousEngine
from hs_assets.engines.torch.capture import TorchForward
from hs_assets.recipe import Recipe
from hs_assets.recipe.methods import METHODS as METHOD_TABLE
from hs_assets.states.capture import capture
from hs_assets.states.layers import layer_ids
from hs_assets.store.store import Store
from hs_assets.target.pin import pin_target
from hs_assets.target.weights import read_parts
from hs_assets.training.online import InProcessProvider, OnlineLoader
from hs_assets.training.trainer import train
from hs_assets.utils.device import default_device
from hs_assets.utils.memory import free_memory
from hs_assets.utils.progress import Progress

METHODS = ("eagle3", "dflash", "dspark", "mtp")
CARD_BYTES = 79e9  # of an 80 GB card, less CUDA's own
# Tokens in a long sample and in a step, rows in a chunk, and the longest of those.
SIZES = {"qwen3-8b": (32000, 8192, 128, 4096), "tiny": (300, 256, 24, 64)}


class Bench:
    warm = False

    def __init__(self, scratch: Path, shape: str) -> None:
        self.scratch, self.config, self.store = scratch, SHAPES[shape], Store(scratch / "store")
        self.longest, self.batch_tokens, self.chunk_rows, self.usual = SIZES[shape]
        document = {"target": {"model": "./target"}, "datasets": {"none": {"path": "none"}}}
        self.recipe = Recipe(file=scratch / "benchmark.yaml", **document)

    def make_target(self) -> dict[str, float]:
        """Only what training reads of it."""
        self.config.architectures = ["Qwen3ForCausalLM"]
        self.config.save_pretrained(self.scratch / "target")
        shape, names = (self.config.vocab_size, self.config.hidden_size), ("model.embed_tokens", "lm_head")
        weights = {f"{name}.weight": 0.02 * torch.randn(shape, device=default_device()) for name in names}
        save_file(
            {key: weight.bfloat16().cpu() for key, weight in weights.items()}, self.scratch / "target/model.safetensors"
        )
        pin_target(self.recipe, self.store)
        return {}

    def compile(self, row: str) -> dict[str, float]:
        """On other tokens. One layer compiles what five need, in less of the memory that the rows now share."""
        if row == "not_stored":
            inputs = self._inputs("warm-up", self._chunks(1, self.chunk_rows // 4), "eagle3", epochs=1)
            self._capture(inputs, self.engine)
            self._train(inputs, 1)
            result, self.warm = self._train(inputs, 1, live=True), True
            return result
        shallow = {"depth": 1} if "depth" in METHOD_TABLE[row].keys else {}
        samples = random_samples([self.batch_tokens // 2] * 3, self.config.vocab_size)
        inputs = self._inputs(f"warm-up-{row}", [samples], row, epochs=1, batch_tokens=1, **shallow)
        self._capture(inputs, SynchronousEngine("random", _Random(inputs.states.shape), None))
        return self._train(inputs, 1)

    def long(self, method: str) -> dict[str, float]:
        """Eight steps of one sample each, read from shards. The first three are not timed."""
        samples = random_samples([self.longest] * 3, self.config.vocab_size)
        inputs = self._inputs(f"long-{method}", [samples], method, epochs=4)
        self._capture(inputs, SynchronousEngine("random", _Random(inputs.states.shape), None))
        return self._train(inputs, 3)

    def not_stored(self) -> dict[str, Any]:
        """The same tokens are captured to shards, trained on from those, and trained on straight from the engine."""
        if not self.warm:  # compiling would make capture seem slow, and so lower the prediction
            self.compile("not_stored")
        chunks = self._chunks(4, self.chunk_rows)
        inputs, began = self._inputs("mixed", chunks, "eagle3", epochs=2), time.perf_counter()
        captured = self._capture(inputs, self.engine) / (time.perf_counter() - began)
        print(f"capture: {captured:,.0f} tokens/s", flush=True)
        stored = self._train(inputs, 10)
        print(f"training from shards: {json.dumps(stored)}", flush=True)
        live = self._train(self._inputs("mixed", chunks, "eagle3", epochs=1), 5, live=True)
        predicted = 1 / (1 / captured + 1 / stored["tokens_per_s"])
        rates = {"capture_tokens_per_s": captured, "training_tokens_per_s": stored["tokens_per_s"]}
        return live | rates | {"predicted_tokens_per_s": predicted, "of_predicted": live["tokens_per_s"] / predicted}

    @cached_property
    def engine(self) -> SynchronousEngine:
        layers = layer_ids("eagle", self.config.num_hidden_layers)
        return SynchronousEngine("torch", TorchForward(random_model(self.config).model, layers), None)

    def _chunks(self, count: int, rows: int) -> list[list[Any]]:
        lengths = [mixed_lengths(rows, n).clip(max=self.usual) for n in range(count)]
        return [random_samples(chunk, self.config.vocab_size, n) for n, chunk in enumerate(lengths)]

    def _inputs(self, name: str, chunks: list[list[Any]], method: str, **draft: Any) -> Any:
        draft = {"type": method, "batch_tokens": self.batch_tokens, "checkpoint_seconds": 3600, **draft}
        draft |= {"vocab_size": min(32000, self.config.vocab_size)} if method == "eagle3" else {}
        inputs, depth = store_tokens(self.store, name, self.config, chunks, **draft), self.config.num_hidden_layers
        inputs.states.layers = layer_ids(METHOD_TABLE[method].default_layers, depth)
        return inputs

    def _capture(self, inputs: Any, engine: Any) -> int:
        manifests = capture(capture_pairs(self.store, inputs), inputs.states, lambda: engine, Progress())
        return sum(manifest.facts["tokens"] for manifest in manifests)

    def _train(self, inputs: Any, settled: int, live: bool = False) -> dict[str, float]:
        """Up to the last step: the draft is not exported."""
        _free()
        meter, buffer = _WithoutExport(settled), self.recipe.states.buffer_gib * 2**30
        feed = OnlineLoader(self.store, inputs, InProcessProvider(self.engine), buffer) if live else None
        with suppress(_Trained):
            train(self.store, inputs, read_parts(pin_target(self.recipe, self.store)), meter, feed)
        return meter.result


class _Random:
    batch_tokens = 16384

    def __init__(self, shape: tuple[int, int]) -> None:
        self._shape = shape

    def __call__(self, samples: list[Any]) -> torch.Tensor:
        return torch.randn(sum(map(len, samples)), *self._shape, dtype=torch.bfloat16, device=default_device())


class _Trained(Exception):
    pass


class _WithoutExport(TrainingMeter):
    def advance(self, amount: int, note: str = "") -> None:
        super().advance(amount)
        if not self.left:
            self.result["tokens_per_s"] = self.result.pop("settled_tokens_per_s")
            raise _Trained


def _free() -> None:
    free_memory()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()


_bench = cache(Bench)


def _call(scratch: Path, shape: str, method: str, *arguments: Any) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    if card:
        torch.cuda.set_per_process_memory_fraction(min(1.0, CARD_BYTES / card.total_memory))
    try:
        result = getattr(_bench(scratch, shape), method)(*arguments)
    except Exception as error:  # its traceback holds device memory, which the next row needs
        traceback.print_exc()
        result = {"failed": repr(error)[:500]}
    if method == "not_stored":
        _bench.cache_clear()
    _free()
    return result | {"card": card.name if card else "cpu"}


def main() -> None:
    rows = {"not_stored": ("not_stored",)} | {method: ("long", method) for method in METHODS}
    options = rows_parser(__doc__, SIZES, rows).parse_args()
    results: dict[str, Any] = {"torch": torch.__version__}
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ.setdefault(name, f"{scratch}/compiled")
        began, fork = time.perf_counter(), multiprocessing.get_context("fork")
        processes = {row: ProcessPoolExecutor(1, fork) for row in rows if row in options.only}

        def submit(row: str, *arguments: Any) -> Future[dict[str, Any]]:
            try:
                return processes[row].submit(_call, Path(scratch), options.shape, *arguments)
            except RuntimeError:  # its process has died
                processes[row] = ProcessPoolExecutor(1, fork)
                return submit(row, *arguments)

        def outcome(name: str, future: Future[dict[str, Any]]) -> dict[str, Any]:
            result = {"failed": repr(error)} if (error := future.exception()) else future.result()
            print(f"{time.perf_counter() - began:.0f} s, {name}: {json.dumps(result)}", flush=True)
            return result

        outcome("target", submit(next(iter(processes)), "make_target"))
        for row, future in {row: submit(row, "compile", row) for row in processes}.items():
            outcome(f"compiled {row}", future)
        for row in processes:
            results[row] = outcome(row, submit(row, *rows[row]))
            options.out.write_text(json.dumps(results, indent=1))
        for process in processes.values():
            process.shutdown()
    sys.exit(any("failed" in results[row] for row in processes))


if __name__ == "__main__":
    main()
