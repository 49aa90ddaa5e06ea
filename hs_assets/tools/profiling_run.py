"""Times the real stages on a sample of a recipe's rows, in a scratch store that is then deleted."""

import heapq
import math
import resource
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import accumulate, islice, zip_longest

import torch

from hs_assets.conversations.chunks import to_row, write_conversations
from hs_assets.conversations.conversation import Conversation, DropStats, InvalidRow
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.recipe.cluster import ClusterSettings
from hs_assets.recipe.draft import DraftSettings
from hs_assets.recipe.metrics import MetricSettings
from hs_assets.recipe.states import StateSettings
from hs_assets.registry.versions import DraftSpec, PinnedChunk
from hs_assets.stages.worker import Worker
from hs_assets.store import paths
from hs_assets.store.leases import lease
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.tools.scratch import scratch_store
from hs_assets.utils.device import default_device
from hs_assets.utils.progress import Progress

DIGEST = "rehearsal"  # stands in for the digest of the chunk that goes through every stage. store/paths.py knows it
FILLER_DIGEST = "0" * 20  # a second chunk, which fills the engine as a real run would, and is not captured
TRAINING_SECONDS = 5.0
SIZES = {"cuda": (131_072, 128), "cpu": (8192, 12)}  # the tokens to capture, or else the rows to regenerate
WIDE_TARGET = 4096  # the hidden size that the sizes on a GPU are for. A narrower target gets more, since it is faster
SAMPLED_FROM_ROWS = 50_000  # the first of the recipe's. A file may be sorted by topic, and so by the answers' lengths
SAMPLE_ROWS = 4096
STEADY_SHARE = 0.9  # the share of the answers that are timed. The rest are the longest, and leave the engine idle


@dataclass
class Rates:
    """What the profiling run measured. Speeds leave out loading and compiling. Memory is the device's peak bytes."""

    device: str
    tokens_per_row: float
    tokenizing: float  # rows per second
    answer_rows: float | None  # rows per second, if answers are regenerated
    capture: float  # tokens per second
    capture_memory: int
    training: float  # tokens per second
    training_memory: int
    fixed_seconds: dict[str, float]  # by stage, what it takes however few rows there are


def profile(real: Pipeline, tokenizer: ChatTokenizer, settings: DraftSettings, rows: int, progress: Progress) -> Rates:
    """Return the stages' speeds, up to a few seconds of training with these settings. The real run has `rows`."""
    recipe = _single_device_recipe(real)
    path = paths.profiling_run(uuid.uuid4().hex)
    try:
        with lease(real.store):
            pipeline = Pipeline(recipe, scratch_store(real.store, real.store.url(path)))
            with closing(Worker(timer := _Timer(progress))) as worker:
                return _time_stages(worker, timer, pipeline, _sampled_rows(real), rows, tokenizer, settings)
    finally:
        real.store.delete(path)


def _single_device_recipe(real: Pipeline) -> Recipe:
    """Return the recipe on one rank, with its states stored and with no experiment tracker."""
    engine = real.recipe.states.model_dump(include={"engine", "engine_args"}, exclude_unset=True)
    states = StateSettings.model_validate(engine | {"layers": real.states.layers, "codec": real.states.codec})
    cluster = ClusterSettings(memory=real.recipe.cluster.memory)  # which limits the replicas
    return real.recipe.model_copy(update={"states": states, "cluster": cluster, "metrics": MetricSettings()})


def _time_stages(
    worker: Worker,
    timer: "_Timer",
    pipeline: Pipeline,
    source: Iterator[Conversation],
    real_rows: int,
    tokenizer: ChatTokenizer,
    settings: DraftSettings,
) -> Rates:
    device = default_device()
    scale = max(1, WIDE_TARGET // pipeline.target.pin.hidden_size) if device.type == "cuda" else 1
    most_tokens, most_prompts = (scale * size for size in SIZES[device.type])
    regenerates = pipeline.recipe.answers.regenerate
    rows = list(islice(source, most_prompts) if regenerates else _first_rows(source, tokenizer, most_tokens))
    write_conversations(pipeline.artifact("conversations", DIGEST), [to_row(row) for row in rows])
    fixed_seconds = {}
    answer_rows = None
    if regenerates:
        answer_rows, fixed_seconds["answers"] = _time_answers(worker, timer, pipeline, len(rows), source, real_rows)

    written = {
        key: one for key in (DIGEST, FILLER_DIGEST) if (one := pipeline.artifact("conversations", key).committed())
    }
    all_rows = sum(manifest.facts["rows"] for manifest in written.values())
    worker.chat_tokenizer(pipeline)  # loaded before the clock starts
    timer.start("trial: tokens", all_rows, "rows")
    counts = [manifest.facts["tokens"] for manifest in worker.tokens(pipeline, list(written))]
    tokens = counts[0]
    tokenizing = all_rows / timer.elapsed()

    timer.start("trial: states", tokens, "tokens")
    [states] = worker.states(pipeline, [DIGEST])
    capture = timer.rate() or tokens / states.seconds
    fixed_seconds["states"] = max(0.0, timer.elapsed() - tokens / capture)
    capture_memory = _peak_memory(device)
    worker.close()

    spec = DraftSpec(
        tokens=pipeline.tokens,
        states=pipeline.states,
        chunks=[PinnedChunk(key="", digest=DIGEST, rows=len(rows), absent=[])],
        settings=settings.model_copy(update={"epochs": 50, "checkpoint_seconds": 3600}),
        validation_share=0.01,
        is_from_0_1=False,
    )
    timer.limit = TRAINING_SECONDS
    began = time.monotonic()
    with suppress(_TimeIsUp):
        worker.draft(pipeline, spec)
    fixed_seconds["draft"] = time.monotonic() - began - timer.working_seconds()
    return Rates(
        device=torch.cuda.get_device_name() if device.type == "cuda" else "the CPU",
        tokens_per_row=sum(counts) / all_rows,
        tokenizing=tokenizing,
        answer_rows=answer_rows,
        capture=capture,
        capture_memory=capture_memory,
        training=timer.rate(),
        training_memory=_peak_memory(device),
        fixed_seconds=fixed_seconds,
    )


def _time_answers(
    worker: Worker, timer: "_Timer", pipeline: Pipeline, rows: int, source: Iterator[Conversation], real_rows: int
) -> tuple[float, float]:
    """Return the rows per second of a full engine, and the seconds that regeneration takes beyond that rate.

    Those seconds go on loading the engine, and on the longest answers, which finish while it is nearly idle.
    """
    began = time.monotonic()
    concurrency = worker.generation_engine(pipeline, real_rows).concurrency
    digests = [DIGEST]
    filler = list(islice(source, max(0, concurrency - rows))) if torch.cuda.is_available() else []
    if filler:
        write_conversations(pipeline.artifact("conversations", FILLER_DIGEST), [to_row(row) for row in filler])
        digests.append(FILLER_DIGEST)
    rows += len(filler)
    timer.start("trial: answers", rows, "rows")
    list(worker.answers(pipeline, digests))
    steady_rows = math.ceil(STEADY_SHARE * rows)
    rate = steady_rows / timer.seconds_until(steady_rows)
    return rate, max(0.0, time.monotonic() - began - rows / rate)


def _sampled_rows(pipeline: Pipeline) -> Iterator[Conversation]:
    """Return a sample of the rows, in the random order of their hashes."""
    streams = zip_longest(*(source.conversations(DropStats()) for source in pipeline.sources))
    rows = islice((row for turn in streams for row in turn if row), SAMPLED_FROM_ROWS)
    return iter(heapq.nsmallest(SAMPLE_ROWS, rows, key=lambda row: row.key))


def _first_rows(rows: Iterator[Conversation], tokenizer: ChatTokenizer, tokens: int) -> Iterator[Conversation]:
    """Yield the first rows that hold this many tokens."""
    splits = set()  # training and validation each need a value
    for row in rows:
        with suppress(InvalidRow):
            tokens -= sum(len(sample.input_ids) for sample in tokenizer.samples(row))
            splits.add(row.split)
            yield row
        if tokens <= 0 and len(splits) > 1:
            return


class _TimeIsUp(Exception):
    """Ends the training once it has been timed for long enough."""


class _Timer(Progress):
    """Times each task from its first progress report on, and passes the reports to the display."""

    def __init__(self, display: Progress) -> None:
        self.limit = float("inf")  # the seconds after which a task is stopped
        self._display = display
        self._began = time.monotonic()
        self._waits_for_gpu = False
        self._reports: list[tuple[float, int]] = []  # the time and the amount of each

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._reports = []
        self._began = time.monotonic()
        # Tokens are reported before the GPU has computed them. The trainer waits for it every few steps anyway.
        self._waits_for_gpu = unit != "rows" and label != "draft"
        if label == "draft":  # it is stopped early, so its total means nothing
            self._display.start("trial: draft", None, unit)
        else:
            self._display.start(label, total, unit)

    def advance(self, amount: int, note: str = "") -> None:
        if self._waits_for_gpu and torch.cuda.is_available():
            torch.cuda.synchronize()
        self._reports.append((time.monotonic(), amount))
        self._display.advance(amount)
        if self.working_seconds() > self.limit:
            raise _TimeIsUp

    def rate(self) -> float:
        """Return the current task's units per second, or 0 if it has made fewer than two reports."""
        if len(self._reports) < 2:
            return 0.0
        (began, _), *settled = self._reports[len(self._reports) // 4 :]  # the first steps are slower
        return sum(amount for _, amount in settled) / (settled[-1][0] - began)

    def elapsed(self) -> float:
        """Return the seconds since the current task began."""
        return time.monotonic() - self._began

    def seconds_until(self, amount: int) -> float:
        """Return how long the current task took to report this amount."""
        totals = accumulate(amount for _, amount in self._reports)
        return next(at for (at, _), total in zip(self._reports, totals, strict=True) if total >= amount) - self._began

    def working_seconds(self) -> float:
        """Return the seconds from the current task's first report to its last."""
        return self._reports[-1][0] - self._reports[0][0]


def _peak_memory(device: torch.device) -> int:
    """Return the peak bytes: on a GPU since the last call, and on a CPU since the process started."""
    if device.type != "cuda":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak
