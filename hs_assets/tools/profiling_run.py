"""Time the real stages on the first few rows, in a corner of the store that is then removed."""

import copy
import resource
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice, zip_longest

import torch

from hs_assets.conversations.chunks import to_row, write_conversations
from hs_assets.conversations.conversation import Conversation, DropStats, InvalidRow
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe.cluster import ClusterSettings
from hs_assets.recipe.draft import DraftSettings
from hs_assets.recipe.metrics import MetricSettings
from hs_assets.registry.versions import DraftSpec, PinnedChunk
from hs_assets.stages.worker import Worker
from hs_assets.store.leases import lease
from hs_assets.store.store import Store
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.device import default_device
from hs_assets.utils.progress import Progress

DIGEST = "rehearsal"
TRAINING_SECONDS = 5.0
SIZES = {"cuda": (131_072, 128), "cpu": (8192, 12)}  # tokens to capture, or rows to regenerate


@dataclass
class Rates:
    """Per second, once the model has loaded and compiled. Memory is the peak so far, on the device."""

    device: str
    tokens_per_row: float
    answer_rows: float | None
    capture: float
    capture_memory: int
    training: float
    training_memory: int


def rehearse(real: Pipeline, sampler: ChatTokenizer, settings: DraftSettings, progress: Progress) -> Rates:
    """On one rank, with stored states and no tracker told, whatever the recipe says."""
    device, place = default_device(), f"rehearsals/{uuid.uuid4().hex}"
    _ = real.states  # pinned in the real store, and then shared by the copy
    pipeline = copy.copy(real)
    pipeline.store = Store(real.store.url(place))
    stored = real.recipe.states.model_copy(update={"keep": True})
    alone = {"states": stored, "cluster": ClusterSettings(), "metrics": MetricSettings()}
    pipeline.recipe = real.recipe.model_copy(update=alone)
    rows, clock = list(_first_rows(real, sampler, *SIZES[device.type])), _Clock(progress)
    try:
        with lease(real.store), closing(Worker(clock)) as worker:  # or `gc` would remove it
            write_conversations(pipeline.artifact("conversations", DIGEST), [to_row(row) for row in rows])
            answer_rows = None
            if real.recipe.answers.regenerate:
                clock.start("trial: answers", len(rows), "rows")
                answer_rows = len(rows) / next(worker.answers(pipeline, [DIGEST])).seconds
            clock.start("trial: tokens", len(rows), "rows")
            tokens = next(worker.tokens(pipeline, [DIGEST])).facts["tokens"]
            clock.start("trial: states", tokens, "tokens")
            [states] = worker.states(pipeline, [DIGEST])
            capture, capture_memory = clock.rate() or tokens / states.seconds, _peak_memory(device)
            worker.close()
            inputs = DraftSpec(
                tokens=pipeline.tokens,
                states=pipeline.states,
                chunks=[PinnedChunk(key="", digest=DIGEST, rows=len(rows), absent=[])],
                settings=settings.model_copy(update={"epochs": 50, "checkpoint_seconds": 3600}),
                validation_share=0.01,
            )
            clock.limit = TRAINING_SECONDS
            with suppress(_Enough):
                worker.draft(pipeline, inputs)
    finally:
        real.store.delete(place)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    return Rates(name, tokens / len(rows), answer_rows, capture, capture_memory, clock.rate(), _peak_memory(device))


def _first_rows(pipeline: Pipeline, sampler: ChatTokenizer, tokens: int, answered: int) -> Iterator[Conversation]:
    """From each dataset in turn."""
    streams = zip_longest(*(source.conversations(DropStats()) for source in pipeline.sources))
    rows = (row for turn in streams for row in turn if row)
    if pipeline.recipe.answers.regenerate:
        yield from islice(rows, answered)
        return
    splits = set()
    for row in rows:
        with suppress(InvalidRow):
            tokens -= sum(len(sample.input_ids) for sample in sampler.samples(row))
            splits.add(row.split)
            yield row
        if tokens <= 0 and len(splits) > 1:
            return


class _Enough(Exception):
    pass


class _Clock(Progress):
    """Times a task from its first report on, and passes the reports along."""

    limit = float("inf")

    def __init__(self, shown: Progress) -> None:
        self._shown = shown
        self._reports: list[tuple[float, int]] = []

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._reports = []
        self._shown.start(*(("trial: draft", None) if label == "draft" else (label, total)), unit)

    def advance(self, amount: int, note: str = "") -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._reports.append((time.monotonic(), amount))
        self._shown.advance(amount)
        if self._reports[-1][0] - self._reports[0][0] > self.limit:
            raise _Enough

    def rate(self) -> float:
        first, *rest = self._reports or [(0.0, 0)]
        return sum(amount for _, amount in rest) / (rest[-1][0] - first[0]) if rest else 0.0


def _peak_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak
