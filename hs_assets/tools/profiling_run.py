"""Times the real stages on a recipe's first few rows, in a scratch store that is then deleted."""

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

DIGEST = "rehearsal"  # stands in for the digest of the only chunk. store/paths.py knows it
TRAINING_SECONDS = 5.0
SIZES = {"cuda": (131_072, 128), "cpu": (8192, 12)}  # the tokens to capture, or else the rows to regenerate


@dataclass
class Rates:
    """Speeds after the model has loaded and compiled, and the peak memory on the device in bytes."""

    device: str
    tokens_per_row: float
    answer_rows: float | None  # rows per second, if answers are regenerated
    capture: float  # tokens per second
    capture_memory: int
    training: float  # tokens per second
    training_memory: int


def profile(real: Pipeline, tokenizer: ChatTokenizer, settings: DraftSettings, progress: Progress) -> Rates:
    """Run the stages up to a few seconds of training with these settings, and return their speeds."""
    device = default_device()
    recipe = _single_device_recipe(real)
    rows = list(_first_rows(real, tokenizer, *SIZES[device.type]))
    path = paths.profiling_run(uuid.uuid4().hex)
    try:
        with lease(real.store):
            pipeline = Pipeline(recipe, scratch_store(real.store, real.store.url(path)))
            return _time_stages(pipeline, rows, settings, device, _Timer(progress))
    finally:
        real.store.delete(path)


def _single_device_recipe(real: Pipeline) -> Recipe:
    """Return the recipe on one rank, with its states stored and with no experiment tracker."""
    engine = real.recipe.states.model_dump(include={"engine", "engine_args"}, exclude_unset=True)
    states = StateSettings.model_validate(engine | {"layers": real.states.layers, "codec": real.states.codec})
    return real.recipe.model_copy(update={"states": states, "cluster": ClusterSettings(), "metrics": MetricSettings()})


def _time_stages(
    pipeline: Pipeline, rows: list[Conversation], settings: DraftSettings, device: torch.device, timer: "_Timer"
) -> Rates:
    with closing(Worker(timer)) as worker:
        write_conversations(pipeline.artifact("conversations", DIGEST), [to_row(row) for row in rows])
        answer_rows = None
        if pipeline.recipe.answers.regenerate:
            timer.start("trial: answers", len(rows), "rows")
            answer_rows = len(rows) / next(worker.answers(pipeline, [DIGEST])).seconds

        timer.start("trial: tokens", len(rows), "rows")
        tokens = next(worker.tokens(pipeline, [DIGEST])).facts["tokens"]

        timer.start("trial: states", tokens, "tokens")
        [states] = worker.states(pipeline, [DIGEST])
        capture = timer.rate() or tokens / states.seconds
        capture_memory = _peak_memory(device)
        worker.close()

        spec = DraftSpec(
            tokens=pipeline.tokens,
            states=pipeline.states,
            chunks=[PinnedChunk(key="", digest=DIGEST, rows=len(rows), absent=[])],
            settings=settings.model_copy(update={"epochs": 50, "checkpoint_seconds": 3600}),
            validation_share=0.01,
        )
        timer.limit = TRAINING_SECONDS
        with suppress(_TimeIsUp):
            worker.draft(pipeline, spec)
    return Rates(
        device=torch.cuda.get_device_name() if device.type == "cuda" else "the CPU",
        tokens_per_row=tokens / len(rows),
        answer_rows=answer_rows,
        capture=capture,
        capture_memory=capture_memory,
        training=timer.rate(),
        training_memory=_peak_memory(device),
    )


def _first_rows(pipeline: Pipeline, tokenizer: ChatTokenizer, tokens: int, prompts: int) -> Iterator[Conversation]:
    """Yield rows from each dataset in turn: `prompts` rows if answers are regenerated, and else `tokens` tokens."""
    streams = zip_longest(*(source.conversations(DropStats()) for source in pipeline.sources))
    rows = (row for turn in streams for row in turn if row)
    if pipeline.recipe.answers.regenerate:
        yield from islice(rows, prompts)
        return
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
        self._reports: list[tuple[float, int]] = []  # the time and the amount of each

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._reports = []
        if label == "draft":  # it is stopped early, so its total means nothing
            self._display.start("trial: draft", None, unit)
        else:
            self._display.start(label, total, unit)

    def advance(self, amount: int, note: str = "") -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._reports.append((time.monotonic(), amount))
        self._display.advance(amount)
        if self._seconds() > self.limit:
            raise _TimeIsUp

    def rate(self) -> float:
        """Return the current task's units per second, or 0 if it has made fewer than two reports."""
        if len(self._reports) < 2:
            return 0.0
        return sum(amount for _, amount in self._reports[1:]) / self._seconds()

    def _seconds(self) -> float:
        return self._reports[-1][0] - self._reports[0][0]


def _peak_memory(device: torch.device) -> int:
    """Return the peak bytes: on a GPU since the last call, and on a CPU since the process started."""
    if device.type != "cuda":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak
