"""Times the real stages on a sample of a recipe's rows, in a scratch store that is then deleted."""

import heapq
import math
import random
import resource
import sys
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import accumulate, islice

import torch

from hs_assets.answers.regenerate import read_answers
from hs_assets.conversations.chunks import to_row, write_conversations
from hs_assets.conversations.conversation import Conversation, DropStats, InvalidRow
from hs_assets.conversations.source import Source
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.recipe.cluster import ClusterSettings
from hs_assets.recipe.draft import DraftSettings
from hs_assets.recipe.states import StateSettings
from hs_assets.registry.versions import DraftSpec, PinnedChunk
from hs_assets.stages.worker import Worker
from hs_assets.store import paths
from hs_assets.store.leases import lease
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.tools.scratch import scratch_store, without_outside_effects
from hs_assets.utils.device import default_device
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress

DIGEST = "rehearsal"  # stands in for the digest of the chunk that is captured and trained on. store/paths.py knows it
TRAINING_SECONDS = 5.0
SIZES = {"cuda": (131_072, 128), "cpu": (8192, 12)}  # the tokens to capture, and each dataset's rows to regenerate
WIDE_TARGET = 4096  # the hidden size that the sizes on a GPU are for. A narrower target gets more, since it is faster
SAMPLED_FROM_ROWS = 50_000  # the first of a dataset's. A file may be sorted by topic, and so by the answers' lengths
SAMPLE_ROWS = 4096  # of each dataset
STEADY_SHARE = 0.9  # the share of the answers that are timed. The rest are the longest, and leave the engine idle


@dataclass
class AnswerRates:
    """What the profiling run measured when the target answered a sample of one dataset."""

    tokens_per_row: float  # of the prompts and the new answers together
    rows_per_second: float
    fixed_seconds: float  # beyond that rate: loading the engine, and the longest answers, which leave it nearly idle


@dataclass
class Rates:
    """What the profiling run measured. Speeds leave out loading and compiling. Memory is the device's peak bytes."""

    device: str
    answers: list[AnswerRates]  # for each dataset, if answers are regenerated
    tokenizing: float  # rows per second
    capture: float  # tokens per second
    capture_memory: int
    training: float  # tokens per second
    training_memory: int
    fixed_seconds: dict[str, float]  # by stage, what it takes however few rows there are


def profile(
    real: Pipeline, tokenizer: ChatTokenizer, settings: DraftSettings, real_rows: list[int], progress: Progress
) -> Rates:
    """Return the stages' speeds, up to a few seconds of training with these settings.

    `real_rows` is the number of rows in each dataset.
    """
    samples = [_sampled_rows(source) for source in real.sources]
    recipe = _single_device_recipe(real)
    path = paths.profiling_run(uuid.uuid4().hex)
    try:
        with lease(real.store):
            pipeline = Pipeline(recipe, scratch_store(real.store, real.store.url(path)))
            with closing(Worker(timer := _Timer(progress))) as worker:
                return _time_stages(worker, timer, pipeline, samples, real_rows, tokenizer, settings)
    finally:
        real.store.delete(path)


def _single_device_recipe(real: Pipeline) -> Recipe:
    """Return the recipe on one rank, with its states stored and with no effect outside its store."""
    engine = real.recipe.states.model_dump(include={"engine", "engine_args"}, exclude_unset=True)
    states = StateSettings.model_validate(engine | {"layers": real.states.layers, "codec": real.states.codec})
    cluster = ClusterSettings(memory=real.recipe.cluster.memory)  # which limits the replicas
    return without_outside_effects(real.recipe).model_copy(update={"states": states, "cluster": cluster})


def _time_stages(
    worker: Worker,
    timer: "_Timer",
    pipeline: Pipeline,
    samples: list[list[Conversation]],
    real_rows: list[int],
    tokenizer: ChatTokenizer,
    settings: DraftSettings,
) -> Rates:
    device = default_device()
    scale = max(1, WIDE_TARGET // pipeline.target.pin.hidden_size) if device.type == "cuda" else 1
    most_tokens, most_prompts = (scale * size for size in SIZES[device.type])
    regenerates = pipeline.recipe.answers.regenerate
    answers = []
    fixed_seconds = {}
    answered: list[Sequence[Conversation | None]] = list(samples)
    if regenerates:
        for number, sample in enumerate(samples):
            digest = f"{number:020x}"
            answers.append(_time_answers(worker, timer, pipeline, digest, sample, most_prompts, sum(real_rows)))
            answered[number] = list(read_answers(pipeline.artifact("answers", digest)))
        fixed_seconds["answers"] = sum(dataset.fixed_seconds for dataset in answers)

    rows = list(_first_rows(_mixed_rows(answered, real_rows), tokenizer, most_tokens))
    if not rows:
        raise UserError(
            f"{pipeline.recipe.file}: none of the sampled rows gives tokens to train on. "
            "`hs-assets run --trial` says why they are dropped."
        )
    write_conversations(
        pipeline.artifact("answers" if regenerates else "conversations", DIGEST), list(map(to_row, rows))
    )
    worker.chat_tokenizer(pipeline)  # loaded before the clock starts
    timer.start("trial: tokens", len(rows), "rows")
    [tokenized] = worker.tokens(pipeline, [DIGEST])
    tokenizing = len(rows) / timer.elapsed()
    tokens = tokenized.facts["tokens"]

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
        answers=answers,
        tokenizing=tokenizing,
        capture=capture,
        capture_memory=capture_memory,
        training=timer.rate(),
        training_memory=_peak_memory(device),
        fixed_seconds=fixed_seconds,
    )


def _time_answers(
    worker: Worker,
    timer: "_Timer",
    pipeline: Pipeline,
    digest: str,
    sample: list[Conversation],
    wanted_rows: int,
    real_rows: int,
) -> AnswerRates:
    """Return one dataset's rates, after storing the answers to the first rows of its sample under `digest`.

    On a GPU, it takes more than `wanted_rows` if the engine has room for them, as a real run would.
    """
    began = time.monotonic()
    concurrency = worker.generation_engine(pipeline, real_rows).concurrency
    rows = sample[: max(wanted_rows, concurrency) if torch.cuda.is_available() else wanted_rows]
    write_conversations(pipeline.artifact("conversations", digest), [to_row(row) for row in rows])
    worker.chat_tokenizer(pipeline)  # loaded before the clock starts
    timer.start("trial: answers", len(rows), "rows")
    list(worker.answers(pipeline, [digest]))
    steady_rows = math.ceil(STEADY_SHARE * len(rows))
    rate = steady_rows / timer.seconds_until(steady_rows)
    fixed_seconds = max(0.0, time.monotonic() - began - len(rows) / rate)
    timer.start("trial: tokens", len(rows), "rows")
    [tokenized] = worker.tokens(pipeline, [digest])
    return AnswerRates(tokenized.facts["tokens"] / len(rows), rate, fixed_seconds)


def _sampled_rows(source: Source) -> list[Conversation]:
    """Return a sample of a dataset's rows, in the random order of their hashes."""
    with closing(source.conversations(DropStats())) as rows:
        return heapq.nsmallest(SAMPLE_ROWS, islice(rows, SAMPLED_FROM_ROWS), key=lambda row: row.key)


def _mixed_rows(samples: list[Sequence[Conversation | None]], real_rows: list[int]) -> list[Conversation]:
    """Return the same share of every dataset's rows, taken from their samples and shuffled. None is a dropped row."""
    datasets = list(zip(samples, real_rows, strict=True))
    share = min(len(sample) / rows for sample, rows in datasets)
    mixed = [row for sample, rows in datasets for row in sample[: round(share * rows)] if row]
    random.Random(0).shuffle(mixed)
    return mixed


def _first_rows(rows: Iterable[Conversation], tokenizer: ChatTokenizer, tokens: int) -> Iterator[Conversation]:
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
