"""Train many variants of a draft side by side on one GPU, and predict each one's acceptance length.

    python -m benchmarks.search benchmarks/variants.yaml --scratch /dev/shm/search --out results.jsonl --workers 10 \\
        --model MODEL --data answers.jsonl.gz --tuning FILE... --report mt_bench_questions.jsonl
    python -m benchmarks.search benchmarks/variants.yaml --out results.jsonl

The variants map a name to keys of `draft`, plus `layers`, `codec`, and `against`: the name of the variant to compare
it with. `every: 4` trains on every fourth row. With `speculators`, that package trains an EAGLE3 draft instead, with
those changes to the settings in `peer_training.py`. With `folder`, the draft in that folder is only scored.

They are trained in order, on states that are captured once. Each is scored on the target's greedy answers to prompts
of the validation split and of --tuning, and apart from those to each file of --report. `sampled` is the score on the
validation split's own answers, as a server that samples would count it. A result is printed and saved as soon as it is
known, with the draft's folder, so the search may be stopped at any time. The second command compares saved results.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import yaml

from benchmarks import peer_training
from benchmarks.memory_states import MemoryLoader, MemoryStates, Tokens, write_part
from benchmarks.search_results import compare, save_result
from benchmarks.trial_ground import LONGEST_PROMPT, pipeline, pool, prompts_in
from hs_assets.conversations.ingest import ingest
from hs_assets.drafts.base import Draft
from hs_assets.drafts.checkpoint_io import load_draft, save_draft
from hs_assets.engines.generation import GenerationRequest, generate
from hs_assets.engines.torch.capture import TorchForward
from hs_assets.engines.torch.generate import TorchGenerationEngine
from hs_assets.evaluation.acceptance import accepted_lengths
from hs_assets.evaluation.held_out import held_out_prompts
from hs_assets.evaluation.statistics import steps_and_accepted
from hs_assets.recipe.draft import DraftSettings
from hs_assets.recipe.states import StateSettings
from hs_assets.registry.versions import DraftSpec, PinnedChunk
from hs_assets.stages.worker import Worker
from hs_assets.states.layers import layer_ids
from hs_assets.states.shards import Batch
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.specs import tokens_artifact
from hs_assets.target.weights import read_parts
from hs_assets.tokens.chunks import read_samples
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.training import trainer
from hs_assets.training.dataset import pack
from hs_assets.training.loader import Loader
from hs_assets.training.online import read_index
from hs_assets.training.split import Split
from hs_assets.utils.device import default_device, draft_dtype
from hs_assets.utils.memory import free_memory
from hs_assets.utils.progress import Progress

Keys = dict[str, Any]
SEARCH_KEYS = ("layers", "codec", "against", "every", "speculators", "folder")
PART_SAMPLES = 480
CAPTURING_WORKERS = 3


class WarmedUp(Exception):
    """Ends a training on noise, whose only purpose is to compile while the states are being captured."""


class NoiseLoader(Loader):
    """Gives a few batches of the true tokens with random states."""

    def __init__(self, indexes: list[np.ndarray], samples: list[Tokens], shape: tuple[int, int]) -> None:
        super().__init__(indexes, [None] * len(indexes))
        self._samples = samples
        self._shape = shape

    def read(
        self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        for samples in batches:
            ids, masks = map(np.concatenate, zip(*(self._samples[sample] for sample in samples), strict=True))
            states = torch.randn(len(ids), *self._shape, device=device, dtype=dtype)
            yield Batch(self.index["tokens"][samples].astype(np.int64), ids, masks > 0, states)


class StopAfterOneStep(Progress):
    def advance(self, amount: int, note: str = "") -> None:
        raise WarmedUp


class Search:
    """The corpus, the prompts and the variants. It is built without a GPU, so that workers can be forked."""

    def __init__(self, options: argparse.Namespace, variants: dict[str, Keys]) -> None:
        self._started = time.monotonic()
        self._options = options
        self._variants = variants
        self._lab = pipeline(options)
        digests = [
            chunk.digest for source in self._lab.sources for chunk in ingest(source, self._lab.store, Progress()).chunks
        ]
        self._inputs = self._lab.inputs()
        with pool(options.workers) as many:
            list(many.map(partial(_tokenize, options), digests))
        chunks = [tokens_artifact(self._lab.store, self._inputs.tokens, chunk.digest) for chunk in self._inputs.chunks]
        self._indexes = [read_index(chunk) for chunk in chunks]
        self._samples = [(sample.input_ids, sample.loss_mask) for chunk in chunks for sample in read_samples(chunk)]
        self._parts = [options.scratch / f"part-{start}.npz" for start in range(0, len(self._samples), PART_SAMPLES)]
        self._layers = sorted({layer for keys in variants.values() for layer in self._spec(keys).states.layers})
        self._tokenizer = ChatTokenizer.load(self._lab.target, self._inputs.tokens)
        self._target = read_parts(self._lab.target)
        self._prompts = {"tuning": self._held_out_prompts()}
        validation = Split(self._lab.store, self._inputs, self._indexes).validation
        self._held_out_samples = [self._samples[sample] for sample in validation]
        for file in options.tuning:
            self._prompts["tuning"] += prompts_in(options, file)
        self._prompts |= {file.name.split(".")[0]: prompts_in(options, file) for file in options.report}
        self._show(prompts={name: len(prompts) for name, prompts in self._prompts.items()}, layers=self._layers)

    def tasks(self) -> list[Callable[[], None]]:
        """Return all the work, in the order in which to start it."""
        captures = [partial(self._capture, worker) for worker in range(CAPTURING_WORKERS)]
        return [self._answer_prompts, *captures, *(partial(self._try_variant, name) for name in self._variants)]

    def _held_out_prompts(self) -> list[list[int]]:
        count = 2 * self._options.prompts
        datasets = held_out_prompts(self._lab.store, self._inputs, self._tokenizer, LONGEST_PROMPT, count)
        return [prompt.ids for prompts in datasets.values() for prompt in prompts]

    def _spec(self, keys: Keys) -> DraftSpec:
        draft_keys = {key: value for key, value in keys.items() if key not in SEARCH_KEYS}
        settings = DraftSettings(**{"epochs": self._options.epochs, "checkpoint_seconds": 3600} | draft_keys)
        layers = layer_ids(keys.get("layers", settings.method.default_layers), self._inputs.states.num_layers)
        states = self._inputs.states.model_copy(
            update={"layers": layers, "codec": keys.get("codec", StateSettings().codec)}
        )
        chunks = [_thinned(chunk, keys.get("every", 1)) for chunk in self._inputs.chunks]
        return self._inputs.model_copy(update={"settings": settings, "states": states, "chunks": chunks})

    def _load_target(self) -> TorchForward:
        return TorchForward.load(self._lab.target, self._inputs.states.model_copy(update={"layers": self._layers}))

    @torch.compiler.set_stance("force_eager")  # compiling takes longer than it saves here
    def _capture(self, worker: int) -> None:
        forward = self._load_target()
        for number in range(worker, len(self._parts), CAPTURING_WORKERS):
            write_part(self._parts[number], self._samples[number * PART_SAMPLES :][:PART_SAMPLES], forward)
        self._show(captured=worker)

    @torch.compiler.set_stance("force_eager")
    def _answer_prompts(self) -> None:
        prompts = sorted({tuple(ids) for group in self._prompts.values() for ids in group}, key=len)
        requests = [GenerationRequest(list(ids), self._options.max_tokens, self._tokenizer.stop_ids) for ids in prompts]
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a new plan for every length
        engine = TorchGenerationEngine(self._lab.target, self._inputs.states.dtype)
        replies = generate(engine, requests, self._options.concurrency)
        answers = {prompts[number]: reply.token_ids or [] for number, reply in replies}
        engine.close()
        forward = self._load_target()
        for name, group in self._prompts.items():
            conversations = [(np.array(ids + answers[tuple(ids)]), len(ids)) for ids in group]
            samples = [(ids, np.arange(len(ids)) >= prompt_length) for ids, prompt_length in conversations]
            write_part(self._options.scratch / f"answers-{name}.npz", samples, forward)
        write_part(self._options.scratch / "answers-sampled.npz", self._held_out_samples, forward)
        self._show(answered=len(answers))

    def _try_variant(self, name: str) -> None:
        keys = self._variants[name]
        spec = self._spec(keys)
        places = [self._layers.index(layer) for layer in spec.states.layers]
        result: Keys = {"name": name}
        if "folder" in keys:
            folder = keys["folder"]
        else:
            folder, result["seconds"] = self._train(name, spec, places)
        draft = load_draft(folder, self._target, spec.settings)
        counts = {group: self._score(draft, group, places).tolist() for group in (*self._prompts, "sampled")}
        result |= save_result(self._options.out, result | {"keys": keys, "folder": folder}, counts)
        self._show(**result)

    def _train(self, name: str, spec: DraftSpec, places: list[int]) -> tuple[str, int]:
        """Return the folder of the variant's draft, and the seconds that it took once the states were there."""
        store = self._lab.store
        is_ours = "speculators" not in self._variants[name]
        if is_ours and not all(part.exists() for part in self._parts):
            noise = NoiseLoader(self._indexes, self._samples, spec.states.shape)
            with suppress(WarmedUp):
                trainer.train(store, spec, self._target, StopAfterOneStep(), noise)
        loader = MemoryLoader(self._indexes, MemoryStates(self._parts, places), spec.states.codec)
        started = time.monotonic()
        if is_ours:
            trainer.train(store, spec, self._target, Progress(), loader)
        artifact = spec.draft(store) if is_ours else self._train_peer(name, spec, loader)
        return store.url(artifact.folder()), round(time.monotonic() - started)

    def _train_peer(self, name: str, spec: DraftSpec, loader: Loader) -> Artifact:
        """Return the draft that speculators trains with the variant's seed and epochs, on the default layers."""
        lab = pipeline(self._options, seed=spec.settings.seed, epochs=spec.settings.epochs)
        settings = peer_training.DEFAULTS | self._variants[name]["speculators"]
        draft = peer_training.train_peer(lab, settings, Progress(), default_device().type == "cuda", loader)
        artifact = Artifact(lab.store, f"speculators/{name}")
        with Writer(artifact) as writer:
            save_draft(writer, draft, self._target, torch.bfloat16)
            writer.commit()
        return artifact

    def _score(self, draft: Draft, group: str, places: list[int]) -> np.ndarray:
        """Return each answer's steps and accepted tokens. Gradients stay on, so that nothing is compiled again."""
        device = default_device()
        dtype = draft_dtype(self._inputs.states.dtype, device)
        draft.to(device, dtype)
        states = MemoryStates([self._options.scratch / f"answers-{group}.npz"], places)
        batches = pack(np.arange(len(states.lengths)), states.lengths, 8192)
        by_answer = {}
        for samples, batch in zip(batches, states.read(batches, device, dtype), strict=True):
            accepted = accepted_lengths(draft.propose(batch), np.roll(batch.input_ids, -1)).clip(0)
            answer_ends = np.cumsum(batch.loss_mask)[np.cumsum(batch.lengths) - 1]
            by_answer |= dict(zip(samples, np.split(accepted[batch.loss_mask], answer_ends[:-1]), strict=True))
        return steps_and_accepted([by_answer[sample] for sample in sorted(by_answer)], draft.steps)

    def _show(self, **row: Any) -> None:
        print(json.dumps(row | {"at": round(time.monotonic() - self._started)}), flush=True)


def _thinned(chunk: PinnedChunk, every: int) -> PinnedChunk:
    """Return the chunk with only one row in `every`."""
    absent = {*chunk.absent, *(row for row in range(chunk.rows) if row % every)}
    return chunk.model_copy(update={"absent": sorted(absent)})


def _tokenize(options: argparse.Namespace, digest: str) -> None:
    list(Worker().tokens(pipeline(options), [digest]))


def run_all(tasks: list[Callable[[], None]], workers: int) -> None:
    """Run the tasks in forked workers. A failed task may have left CUDA unusable, so its worker is replaced."""
    context = multiprocessing.get_context("fork")
    taken = context.Value("i", 0)

    def work() -> None:
        torch.set_num_threads(1)
        while True:
            with taken.get_lock():
                number = taken.value
                taken.value += 1
            if number >= len(tasks):
                return
            try:
                tasks[number]()
            except Exception:
                failure = {"failed": getattr(tasks[number], "args", ()), "error": traceback.format_exc()[-700:]}
                print(json.dumps(failure), flush=True)
                sys.exit(1)
            free_memory()

    running: list[Any] = []
    while running or taken.value < len(tasks):
        while len(running) < workers and taken.value < len(tasks):
            running.append(context.Process(target=work))
            running[-1].start()
        wait([process.sentinel for process in running])
        running = [process for process in running if process.is_alive()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="gets a line for each result, with its counts")
    parser.add_argument("--scratch", type=Path, help="a new folder for the states, best in memory")
    parser.add_argument("--model")
    parser.add_argument("--data", type=Path, nargs="+", help="conversations with the target's own answers")
    parser.add_argument("--rows", type=int, help="of each file of --data")
    parser.add_argument("--tuning", type=Path, nargs="*", default=[], help="more prompts to choose variants by")
    parser.add_argument("--report", type=Path, nargs="*", default=[], help="prompts to report on")
    parser.add_argument("--prompts", type=int, default=80, help="of each file")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--concurrency", type=int, default=300, help="answers generated at once")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--validation-share", type=float, default=0.05)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    variants = {name: keys for name, keys in yaml.safe_load(options.variants.read_text()).items() if keys}
    if options.data:
        options.scratch.mkdir(parents=True)
        transformers.logging.disable_progress_bar()
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        # A worker meets drafts of many shapes, and should compile each as a training by itself would.
        torch._dynamo.config.recompile_limit = 64
        torch._dynamo.config.automatic_dynamic_shapes = False
        run_all(Search(options, variants).tasks(), options.workers)
    compare(options.out, {name: keys.get("against") for name, keys in variants.items()})


if __name__ == "__main__":
    main()
