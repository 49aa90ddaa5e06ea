"""Capture and regeneration at Qwen3-8B's shape: the default path beside its baselines, on one GPU with vLLM.

    python -m benchmarks.engines --out engines.json

Weights and tokens are random, and every engine loads the same folder, or its copy in float8. Start-up is reported apart
from the rate, and leaves out Python's imports. It needs no network, and 36 GB under --scratch.
"""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import vllm_baselines
from benchmarks.meter import Meter
from benchmarks.options import rows_parser
from benchmarks.workload import (
    ANSWER_SHARE,
    SHAPES,
    capture_pairs,
    mixed_lengths,
    random_samples,
    save_in_float8,
    save_random_draft,
    save_random_target,
    store_tokens,
)
from hs_assets.engines.generation import GenerationRequest, generate
from hs_assets.engines.table import load_capture_engine, open_generation_engine
from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.engines.vllm.runtime import start_vllm
from hs_assets.engines.vllm.throughput import GRAPH_BATCH_SIZES
from hs_assets.recipe import Recipe
from hs_assets.recipe.data import AnswerSettings
from hs_assets.registry.versions import DraftSpec
from hs_assets.states.capture import capture
from hs_assets.states.layers import layer_ids
from hs_assets.store.store import Store
from hs_assets.target.pin import Target, pin_target
from hs_assets.target.weights import read_parts
from hs_assets.tokens.chunks import StoredSample
from hs_assets.utils.progress import Progress

Figures = dict[str, Any]
Group = dict[str, tuple[Any, ...]]

ROWS = {"qwen3-8b": 512, "tiny": 8}
CHUNKS = 4
MAX_LENGTH = 4096
SAMPLING = AnswerSettings()
SIMULATED_ACCEPTANCE = [0.63, 0.41, 0.28]  # by position, as an EAGLE3 draft for SmolLM2 has it on MT-Bench
DRAFT_LENGTHS = [[1, 128, 3], [129, 512, 2], [513, 1024, 1]]  # lowest batch size, highest, and tokens drafted
ROW_SECONDS = 240  # after which a row counts as hung

# The rows of a group share a process, and so an engine. Each names a method of Bench, and its arguments.
GROUPS: list[Group] = [
    {"capture_default": ("capture", "auto")},
    {"capture_modelopt": ("capture_as_modelopt",)},
    {"regenerate_default": ("regenerate", {}), "top_p": ("time_top_p",)},
    {"generate_vllm": ("generate_with_vllm",)},
    {"capture_vllm": ("capture", "vllm")},
    {"capture_float8": ("capture", "auto", "float8")},
    {"regenerate_bfloat16": ("regenerate", {"float8": False})},
    {"regenerate_speculating": ("regenerate_speculating",)},
    {"regenerate_with_states": ("regenerate_with_states",)},
]


class Messages(Progress):
    def say(self, message: str) -> None:
        print(message, flush=True)


class Bench:
    """The rows of the benchmark, and what they share within one process."""

    def __init__(self, scratch: Path, shape: str) -> None:
        self.scratch, self.config, self.rows = scratch, SHAPES[shape], ROWS[shape]
        self.store = Store(scratch / "store")
        self._open = ExitStack()
        self._engine: Any = None  # of the last regeneration
        self._finished_after: list[float] = []  # the seconds that each of its last requests took
        self._runs = 0

    @cached_property
    def target(self) -> Target:
        return pin_target(self._recipe(), self.store)

    def make_targets(self) -> Figures:
        """Save a random model and its copy in float8, unless an earlier run has kept them."""
        original, copy = self.scratch / "targets/bfloat16", self.scratch / "targets/float8"
        if not original.exists():
            save_random_target(self.config, original)
        if not copy.exists() and torch.cuda.is_available():
            save_in_float8(original, copy)
        return {
            "layers": self.target.pin.num_layers,
            "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
            "torch": torch.__version__,
            "vllm": import_vllm().__version__,
        }

    def capture(self, engine_name: str, model: str = "bfloat16") -> Figures:
        """Time the product's capture, its check included, until the last chunk is synced and committed."""
        name = f"{model}-{engine_name}"
        warm_up, inputs = self._stored(f"warm-up-{name}", [self._warm_up()]), self._stored(name)
        recipe = self._recipe(model, states={"engine": engine_name})
        target = pin_target(recipe, self.store)
        began = time.perf_counter()
        engine = load_capture_engine(target, inputs.states, recipe.states, MAX_LENGTH)
        started = time.perf_counter()
        list(capture(capture_pairs(self.store, warm_up), warm_up.states, lambda: engine, first := Meter()))
        first.stop()
        warmed = time.perf_counter()
        os.sync()

        meter = Meter()
        manifests = list(capture(capture_pairs(self.store, inputs), inputs.states, lambda: engine, meter))
        seconds = time.perf_counter() - meter.began
        meter.stop()
        shutil.rmtree(self.scratch / "store/states")  # to spare the disk
        return {
            "engine": engine.name,
            "start_s": started - began,
            "warm_up_s": warmed - started,
            **self._capture_rates(seconds, sum(manifest.bytes for manifest in manifests)),
        }

    def capture_as_modelopt(self) -> Figures:
        """Time ModelOpt's method on the same rows, until its last file is synced."""
        folder, layers = self.scratch / "modelopt", self._stored("modelopt").states.layers
        began = time.perf_counter()
        llm = vllm_baselines.start_with_example_connector(self.target, layers, MAX_LENGTH, folder / "staged")
        started = time.perf_counter()
        vllm_baselines.capture_as_modelopt(llm, self._warm_up(), folder / "warm-up")
        warmed = time.perf_counter()

        samples = [sample for chunk in self._chunks() for sample in chunk]
        seconds, size, rates = 0.0, 0, []
        for start in range(0, len(samples), vllm_baselines.ROWS_AT_ONCE):
            batch = samples[start : start + vllm_baselines.ROWS_AT_ONCE]
            os.sync()
            batch_began = time.perf_counter()
            vllm_baselines.capture_as_modelopt(llm, batch, folder / "saved")
            batch_seconds = time.perf_counter() - batch_began
            seconds += batch_seconds
            rates.append(sum(len(sample.input_ids) for sample in batch) / batch_seconds)
            size += sum(file.stat().st_size for file in (folder / "saved").iterdir())
            shutil.rmtree(folder / "saved")  # off the clock, to spare the disk
        shutil.rmtree(folder)
        return {
            "start_s": started - began,
            "warm_up_s": warmed - started,
            **self._capture_rates(seconds, size),
            "batch_tokens_per_s": rates,
        }

    def regenerate(self, keys: dict[str, Any]) -> Figures:
        """Time answers of mixed lengths through our engine, with these keys of `answers`. The engine stays open."""
        recipe = self._recipe(answers={"regenerate": True, **keys})
        began = time.perf_counter()
        opening = open_generation_engine(recipe, self.target, MAX_LENGTH, 2 * self.rows, Messages())
        self._engine = self._open.enter_context(opening)
        figures = {"start_s": time.perf_counter() - began, **self._time_mixed_lengths(self._answer)}
        return figures | {"half_of_rows_s": float(np.median(self._finished_after))}

    def regenerate_speculating(self) -> Figures:
        """Time float8 answers with a random EAGLE3 draft, of which vLLM accepts as much as of a trained one."""
        folder = (self.scratch / "targets/draft").resolve()
        if not folder.exists():
            save_random_draft(read_parts(self.target), folder)
        speculation = {
            "method": "eagle3",
            "model": str(folder),
            "num_speculative_tokens": len(SIMULATED_ACCEPTANCE),
            "num_speculative_tokens_per_batch_size": DRAFT_LENGTHS,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_rates": SIMULATED_ACCEPTANCE,
        }
        graphs = {
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "decode_cudagraph_capture_request_sizes": GRAPH_BATCH_SIZES,
            "max_decode_cudagraph_capture_tokens": max(size * (length + 1) for _, size, length in DRAFT_LENGTHS),
        }
        arguments = {"speculative_config": speculation, "compilation_config": graphs}
        return self.regenerate({"float8": torch.cuda.is_available(), "engine_args": arguments})

    def regenerate_with_states(self) -> Figures:
        """Time answers while vLLM extracts their states, which are not even read. So this favours a single pass."""
        layers = layer_ids("eagle", self.config.num_hidden_layers)
        return self.regenerate({"engine_args": {"speculative_config": vllm_baselines.extraction(self.target, layers)}})

    def generate_with_vllm(self) -> Figures:
        """Time the same answers through one call of `vllm.LLM.generate`, with vLLM's default arguments."""
        began = time.perf_counter()
        llm = start_vllm(self.target, "auto", MAX_LENGTH, {}, "the baseline's arguments")
        return {
            "start_s": time.perf_counter() - began,
            **self._time_mixed_lengths(partial(vllm_baselines.generate, llm)),
        }

    def time_top_p(self) -> Figures:
        """Return the tokens/s of short answers of one length, with the default `top_p` and without."""
        self._answer(self._requests(4 + np.arange(self.rows) % 16, 1.0))
        lengths = np.full(self.rows, 128)
        return {str(top_p): _rate(self._answer, self._requests(lengths, top_p)) for top_p in (SAMPLING.top_p, 1.0)}

    def _recipe(self, model: str = "bfloat16", **sections: Any) -> Recipe:
        folder = (self.scratch / "targets" / model).resolve()  # vLLM finds what it compiled by this path
        document = {"target": {"model": str(folder)}, "datasets": {"none": {"path": "none"}}, **sections}
        return Recipe(file=self.scratch / "benchmark.yaml", **document)

    def _answer(self, requests: list[GenerationRequest]) -> int:
        began, tokens = time.perf_counter(), 0
        self._finished_after = []
        for _, reply in generate(self._engine, requests, self._engine.concurrency):
            tokens += len(reply.token_ids or ())
            self._finished_after.append(time.perf_counter() - began)
        return tokens

    def _time_mixed_lengths(self, answer: Callable[[list[GenerationRequest]], int]) -> Figures:
        answer(self._requests(4 + np.arange(self.rows) % 16, SAMPLING.top_p))  # compiles the sampler's kernels
        requests = self._requests(mixed_lengths(2 * self.rows), SAMPLING.top_p)
        return {"rows": len(requests), "tokens_per_s": _rate(answer, requests)}

    def _requests(self, lengths: np.ndarray, top_p: float) -> list[GenerationRequest]:
        """Return a request for each length, with other tokens at each call so that no run finds a cached prefix."""
        self._runs += 1
        requests = []
        for sample in random_samples(lengths, self.config.vocab_size, self._runs):
            answer_length = int(len(sample.input_ids) * ANSWER_SHARE)
            prompt = sample.input_ids[:-answer_length].tolist()
            requests.append(GenerationRequest(prompt, answer_length, [], SAMPLING.temperature, top_p, sample.row))
        return requests

    def _chunks(self) -> list[list[StoredSample]]:
        size = self.rows // CHUNKS
        return [random_samples(mixed_lengths(size, seed), self.config.vocab_size, seed) for seed in range(CHUNKS)]

    def _warm_up(self) -> list[StoredSample]:
        """Return other rows than are timed, enough to fill a batch."""
        return random_samples(mixed_lengths(self.rows // 16 + 1, CHUNKS), self.config.vocab_size, CHUNKS)

    def _stored(self, name: str, chunks: list[list[StoredSample]] | None = None) -> DraftSpec:
        return store_tokens(self.store, name, self.config, chunks or self._chunks())

    def _capture_rates(self, seconds: float, size: int) -> Figures:
        tokens = sum(len(sample.input_ids) for chunk in self._chunks() for sample in chunk)
        return {"tokens": tokens, "tokens_per_s": tokens / seconds, "bytes_per_token": size / tokens}


def _rate(answer: Callable[[list[GenerationRequest]], int], requests: list[GenerationRequest]) -> float:
    """Return the tokens per second that `answer` generates."""
    began = time.perf_counter()
    return answer(requests) / (time.perf_counter() - began)


@cache
def _bench(scratch: Path, shape: str) -> Bench:
    return Bench(scratch, shape)


def _measure(scratch: Path, shape: str, method: str, *arguments: Any) -> Figures:
    return getattr(_bench(scratch, shape), method)(*arguments)


def _import_libraries() -> None:
    import_vllm().LLM  # noqa: B018  vLLM imports its engine when that is first named


class _Worker:
    """A process for one group of rows. Closing it ends its children too, and frees the GPU even from a hung engine."""

    def __init__(self) -> None:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=os.setpgrp)
        self._group = self.process.submit(os.getpgrp)
        self.imported = self.process.submit(_import_libraries)
        self._closed = False

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with suppress(ProcessLookupError):
                os.killpg(self._group.result(), signal.SIGKILL)
            self.process.shutdown()


def _rows(groups: list[Group], scratch: Path, shape: str) -> Iterator[tuple[str, Figures]]:
    """Yield each row's name and figures. A row that fails ends its group, and the other groups still run."""
    with ExitStack() as cleanup:
        workers = [cleanup.enter_context(closing(_Worker())) for _ in groups]
        wait([worker.imported for worker in workers])  # all at once, before anything is timed
        for group, worker in zip(groups, workers, strict=True):
            for name, job in group.items():
                try:
                    figures = worker.process.submit(_measure, scratch, shape, *job).result(ROW_SECONDS)
                except Exception as error:
                    traceback.print_exception(error)
                    yield name, {"failed": repr(error)}
                    break
                yield name, figures
            worker.close()


def main() -> None:
    parser = rows_parser(__doc__, ROWS, [name for group in GROUPS for name in group])
    parser.add_argument("--targets", type=Path, help="a folder that keeps the random targets for later runs")
    options = parser.parse_args()
    chosen = ({name: job for name, job in group.items() if name in options.only} for group in GROUPS)
    groups: list[Group] = [{"target": ("make_targets",)}, *filter(None, chosen)]
    results: dict[str, Figures] = {}
    began = time.perf_counter()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        if options.targets:
            options.targets.mkdir(parents=True, exist_ok=True)
            Path(scratch, "targets").symlink_to(options.targets.resolve())
        for name, figures in _rows(groups, Path(scratch), options.shape):
            results[name] = figures
            print(f"{time.perf_counter() - began:.0f} s, {name}: {json.dumps(figures)}", flush=True)
            options.out.write_text(json.dumps(results, indent=1))
    sys.exit(any("failed" in figures for figures in results.values()))


if __name__ == "__main__":
    main()
