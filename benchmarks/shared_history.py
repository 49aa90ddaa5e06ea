"""What a request log costs, against the same conversations whole: bytes stored, tokens computed and tokens read.

    python -m benchmarks.shared_history [--engine torch|vllm] [--conversations 600] [--only ROW ...]

Every row goes through ingest, tokenization, capture and one epoch of the training loader, with a tiny random target.
These are counts, which do not depend on the hardware. The baseline, "plain", is the length of all samples: that many
tokens are stored and read if each sample stands by itself.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Qwen3Config

from benchmarks.workload import MARKERS, SHAPES, TEMPLATE, save_random_target
from hs_assets.conversations.ingest import ingest
from hs_assets.engines.capture import CaptureRequest
from hs_assets.engines.table import load_capture_engine
from hs_assets.engines.torch.packing import pack as pack_for_capture
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.space import state_bytes, stored_bytes
from hs_assets.recipe import load_recipe
from hs_assets.stages.worker import Worker
from hs_assets.states.capture import capture
from hs_assets.states.shards import codec_of
from hs_assets.training.dataset import DraftDataset, pack
from hs_assets.utils.progress import Progress

CPU = torch.device("cpu")
CONFIG = Qwen3Config(**SHAPES["tiny"].to_dict() | {"num_hidden_layers": 3, "layer_types": None})
CHUNK_ROWS = 1024  # an eighth of the default, so that many more conversations lie at the end of a chunk
GPU_BATCH_TOKENS = 16384  # the torch engine shares prefixes within a batch, and on a CPU its batches are small
REQUESTS = (4, 19)  # the fewest and the most in a conversation
PROMPT_WORDS = 30
ANSWER_WORDS = 60
# Like Qwen3's empty reasoning block, these words come before the answer that is generated, and not in the history.
REWRITING_TEMPLATE = TEMPLATE.replace("%}<assistant>{% endif", "%}<assistant>w5 w6 w7 w8 {% endif")

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Workload:
    open_conversations: int = 0  # at any time in the log. 0 gives whole conversations instead
    runs: int = 1  # between which the log grows
    system_words: int = 0
    rewrites_history: bool = False


WORKLOADS = {
    "whole": Workload(),
    "log": Workload(open_conversations=1),
    "interleaved": Workload(open_conversations=256),
    "growing": Workload(open_conversations=32, runs=3),
    "system": Workload(system_words=1000),
    "rewritten": Workload(rewrites_history=True),
}


def conversations(count: int, system_words: int) -> list[Messages]:
    """Return conversations of random words. They are the same for every workload, apart from the system prompt."""
    random = np.random.default_rng(0)

    def message(role: str, words: int) -> dict[str, str]:
        tokens = random.integers(len(MARKERS), CONFIG.vocab_size, words)
        return {"role": role, "content": " ".join(f"w{token}" for token in tokens)}

    exchange = [("user", PROMPT_WORDS), ("assistant", ANSWER_WORDS)]
    lengths = random.integers(*REQUESTS, count, endpoint=True)
    dialogues = [[message(*turn) for turn in exchange * length] for length in lengths]
    system = [message("system", system_words)] if system_words else []
    return [system + dialogue for dialogue in dialogues]


def request_log(whole: list[Messages], open_conversations: int) -> Iterator[dict[str, Any]]:
    """Yield a row for each request. The next comes from a random one of the open conversations."""
    random = np.random.default_rng(1)
    waiting = [[messages[:end] for end in range(len(messages), 1, -2)] for messages in whole]
    while waiting:
        chosen = random.integers(min(open_conversations, len(waiting)))
        *history, answer = waiting[chosen].pop()
        if not waiting[chosen]:
            del waiting[chosen]
        yield {"request": {"messages": history}, "response": {"choices": [{"message": answer}]}}


def tokenize(folder: Path, target: Path, workload: Workload, count: int, engine: str) -> Pipeline:
    """Write the workload's rows and recipe into a new project, and run it up to the tokens."""
    os.environ["HS_ASSETS_HOME"] = str(folder / "home")
    whole = conversations(count, workload.system_words)
    rows: list[dict[str, Any]] = [{"messages": messages} for messages in whole]
    if workload.open_conversations:
        rows = list(request_log(whole, workload.open_conversations))
    (folder / "template.jinja").write_text(REWRITING_TEMPLATE if workload.rewrites_history else TEMPLATE)
    states: dict[str, Any] = {"engine": engine, "layers": [0, 1, 2]}
    if engine == "vllm":
        states["engine_args"] = {"disable_log_stats": False}  # for its count of cached tokens
    recipe = {
        "target": {"model": str(target), "chat_template": "template.jinja"},
        "datasets": {"main": {"path": "rows.jsonl", "chunk_rows": CHUNK_ROWS}},
        "states": states,
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    for run in range(1, workload.runs + 1):
        logged = rows[: len(rows) * run // workload.runs]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in logged))
        pipeline = Pipeline(load_recipe(folder / "recipe.yaml"))
        chunks = ingest(pipeline.sources[0], pipeline.store, Progress()).chunks
    list(Worker().tokens(pipeline, [chunk.digest for chunk in chunks]))
    return pipeline


def computed_tokens(pipeline: Pipeline) -> int:
    """Capture the states, and return how many tokens the target computed."""
    engine: Any = load_capture_engine(
        pipeline.target, pipeline.states, pipeline.recipe.states, pipeline.tokens.max_length
    )
    if engine.name == "torch":
        engine.batch_tokens = GPU_BATCH_TOKENS
    stream = engine.stream
    counts = []

    def count(request: CaptureRequest) -> CaptureRequest:
        is_packed = engine.name == "torch"
        counts.append(
            pack_for_capture(request.samples, CPU).input_ids.numel() if is_packed else sum(map(len, request.samples))
        )
        return request

    engine.stream = lambda requests, held_tokens: stream(map(count, requests), held_tokens)
    digests = [chunk.digest for chunk in pipeline.inputs().chunks]
    pairs = [(pipeline.artifact("tokens", digest), pipeline.artifact("states", digest)) for digest in digests]
    with closing(engine):
        list(capture(pairs, pipeline.states, lambda: engine, Progress()))
        metrics = engine._llm.get_metrics() if engine.name == "vllm" else []
    return sum(counts) - sum(metric.value for metric in metrics if metric.name == "vllm:prefix_cache_hits")


def one_epoch(pipeline: Pipeline) -> dict[str, int]:
    """Return the tokens that an epoch reads from the store, those that it gives the draft, and the trained ones."""
    store: Any = pipeline.store
    read_into = store.read_into
    sizes = []

    def counted_read(path: str, offset: int, buffers: list[memoryview]) -> bool:
        sizes.append(sum(map(len, buffers)))
        return read_into(path, offset, buffers)

    store.read_into = counted_read
    dataset = DraftDataset(store, pipeline.inputs())
    batches = pack(dataset.epoch(0, 0), dataset.lengths, 8192)
    masks = [batch.loss_mask for batch in dataset.read(batches, CPU, torch.float32)]
    token_bytes = codec_of(pipeline.states).bytes_per_token + (4 if any(dataset.loader.prefixes) else 8)
    return {
        "read": sum(sizes) // token_bytes,
        "given_to_draft": sum(map(len, masks)),
        "answer_tokens": int(sum(mask.sum() for mask in masks)),
    }


def measure(pipeline: Pipeline) -> dict[str, int]:
    chunks = pipeline.inputs().chunks
    plain = sum(pipeline.artifact("tokens", chunk.digest).manifest().facts["tokens"] for chunk in chunks)
    computed = computed_tokens(pipeline)
    return {
        "chunks": len(chunks),
        "plain_bytes": state_bytes(pipeline.states, plain, len(chunks)),
        "bytes": stored_bytes(pipeline),
        "plain_tokens": plain,
        "computed": computed,
        **one_epoch(pipeline),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--engine", choices=["torch", "vllm"], default="torch")
    parser.add_argument("--conversations", type=int, default=600)
    parser.add_argument("--only", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    os.environ.pop("HS_ASSETS_STORE", None)
    with tempfile.TemporaryDirectory() as target:
        save_random_target(CONFIG, Path(target))
        for name in options.only:
            with tempfile.TemporaryDirectory() as folder:
                pipeline = tokenize(Path(folder), Path(target), WORKLOADS[name], options.conversations, options.engine)
                print(name, json.dumps(measure(pipeline)), flush=True)


if __name__ == "__main__":
    main()
