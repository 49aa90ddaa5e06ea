"""The training loop, the same for every method, every feed and any number of ranks."""

import threading
import time
from contextlib import closing, nullcontext
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from hs_assets.drafts.base import Draft
from hs_assets.drafts.checkpoint_io import save_draft
from hs_assets.registry.versions import DraftSpec
from hs_assets.states.shards import Batch
from hs_assets.store.artifacts import Manifest, Writer
from hs_assets.store.store import Store
from hs_assets.target.weights import TargetParts
from hs_assets.training.checkpoints import Checkpoints
from hs_assets.training.dataset import DraftDataset, pack
from hs_assets.training.distributed import ALONE, Ranks
from hs_assets.training.loader import Feed
from hs_assets.training.microbatch import Pieces
from hs_assets.training.model_init import starting_draft
from hs_assets.training.optimizer import Optimizer
from hs_assets.training.parallel import holding
from hs_assets.training.schedule import FULL_BATCH, Schedule
from hs_assets.utils.device import default_device, draft_dtype
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets.utils.signals import on_sigterm

STEPS_PER_REPORT = 20  # reading a loss waits for the device
CURVE_POINTS = 50
RATES = {"adamw": (3e-3, 1.2), "muon": (8e-3, 4.0)}  # the default: at most the first, else the second over the width


def train(
    store: Store,
    inputs: DraftSpec,
    target: TargetParts,
    progress: Progress,
    feed: Feed | None = None,
    ranks: Ranks = ALONE,
) -> Manifest | None:
    """Train a version's draft from its last checkpoint. The leader commits the folder that servers load.

    After SIGTERM to any rank, all finish their step, save a checkpoint and raise KeyboardInterrupt.
    """
    settings, corpus, device = inputs.settings, DraftDataset(store, inputs, feed), default_device()
    dtype, schedule = draft_dtype(inputs.states.dtype, device), Schedule(corpus, settings)
    draft = _first_draft(store, corpus, inputs, target, ranks, device, dtype)
    most, times_width = RATES[settings.optimizer]
    peak_rate = settings.learning_rate or draft.lr_multiplier * min(most, times_width / inputs.states.hidden_size)
    peak_rate *= corpus.replay_plan.lr_multiplier(len(schedule))

    held = holding(draft, ranks, device)
    optimizer = Optimizer(draft, device, dtype, settings.optimizer, held)
    pieces, history = Pieces(corpus, schedule, ranks, device, dtype, progress), _History(schedule, peak_rate, ranks)
    checkpoints = Checkpoints(store, inputs.fingerprint, settings.checkpoint_seconds, ranks, corpus.identity())
    if first := checkpoints.find(progress):
        progress.say(f"Resuming after step {first:,} of {len(schedule):,}")
        optimizer.restore(checkpoints.fill)
        checkpoints.fill("history", history.steps)
        dropped = checkpoints.fill("dropped", torch.zeros(len(corpus.training), dtype=torch.bool))
        pieces.dropped[corpus.training] = dropped.numpy()  # not by the samples' numbers, which compaction changes

    told = threading.Event()
    with Writer(inputs.draft(store)) if ranks.leads else nullcontext() as writer, on_sigterm(told.set), closing(pieces):
        progress.start("draft", sum(schedule.tokens), "tokens", sum(schedule.tokens[:first]))
        for step in range(first, len(schedule)):
            held.gather()
            loss = pieces.backward(draft, step)
            held.reduce()
            history.unread.append((loss, optimizer.step(step, peak_rate * schedule.rate_factor(step))))
            last, (stop, due) = step + 1 == len(schedule), ranks.any(told.is_set(), checkpoints.due)
            if last or stop or due or len(history.unread) == STEPS_PER_REPORT:
                history.read(step + 1, progress)
            if last or stop or due:
                pieces.pool_drops(step)
            if (stop or due) and not last:
                counts = {"history": history.steps, "dropped": torch.from_numpy(pieces.dropped[corpus.training])}
                checkpoints.save(step + 1, chain(optimizer.state(), counts.items()))
            progress.advance(schedule.tokens[step], history.note)
            if stop and not last:
                progress.say(f"Stopped after step {step + 1:,}, which is saved")
                raise KeyboardInterrupt
        optimizer.finish()
        ranks.any(False)  # none leaves while another still needs it
        if not writer:
            return None
        save_draft(writer, draft, target, torch.float32 if inputs.states.dtype == "float32" else torch.bfloat16)
        corpus.replay_plan.write(writer, corpus.training)
        losses, norms = history.steps.T.numpy()
        manifest = writer.commit(
            samples=len(corpus.training),
            tokens=sum(schedule.tokens),
            resumed_tokens=sum(schedule.tokens[:first]),
            steps=len(schedule),
            batch_tokens=max(schedule.tokens),
            learning_rate=peak_rate,
            ranks=ranks.size,
            out_of_memory=[corpus.origin(sample) for sample in np.flatnonzero(pieces.dropped).tolist()],
            gradient_norm=float(norms[-STEPS_PER_REPORT:].mean()),
            loss_curve=[float(span.mean()) for span in np.array_split(losses, min(CURVE_POINTS, len(losses)))],
        )
    checkpoints.clear()
    if told.is_set():  # too late for a checkpoint, but the caller must still stop
        raise KeyboardInterrupt
    return manifest


class _History:
    """Each step's loss and gradient norm. They stay on the device until they are read."""

    def __init__(self, schedule: Schedule, peak_rate: float, ranks: Ranks) -> None:
        self._schedule, self._peak_rate, self._ranks, self._read_at = schedule, peak_rate, ranks, time.monotonic()
        self.steps, self.unread, self.note = torch.zeros(len(schedule), 2), list[tuple[Tensor, Tensor]](), ""

    def read(self, taken: int, progress: Progress) -> None:
        """Call this before every checkpoint, so that none is saved after a step that was not finite."""
        start, unread = taken - len(self.unread), torch.stack([own for pair in self.unread for own in pair])
        self.steps[start:taken] = fresh = self._ranks.sum(unread.view(-1, 2).cpu()) / self._ranks.size
        self.unread.clear()
        for step, kind in (~fresh.isfinite()).nonzero().tolist():
            raise UserError(
                f"The {('loss', 'gradient')[kind]} is not finite at step {start + step + 1}. Set draft.learning_rate "
                f"below {self._peak_rate:.1e}. Any checkpoint from before that step is kept."
            )
        (loss, norm), before, self._read_at = fresh.mean(0).tolist(), self._read_at, time.monotonic()
        figures = {
            "loss": loss,
            "gradient_norm": norm,
            "learning_rate": self._peak_rate * self._schedule.rate_factor(taken - 1),
            "tokens_per_second": sum(self._schedule.tokens[start:taken]) / (self._read_at - before),
        }
        progress.measure(taken, figures)
        self.note = f"loss {self.steps[max(0, taken - STEPS_PER_REPORT) : taken, 0].mean():.2f}"


def _first_draft(
    store: Store,
    corpus: DraftDataset,
    inputs: DraftSpec,
    target: TargetParts,
    ranks: Ranks,
    device: torch.device,
    dtype: torch.dtype,
) -> Draft:
    """The same on every rank. Only the leader reads the data for it."""

    def counts() -> np.ndarray:
        own = corpus.answer_counts(len(target.embedding)) if ranks.leads else np.zeros(len(target.embedding))
        return ranks.leaders(torch.from_numpy(own)).numpy()

    def sample() -> Batch:
        spread = corpus.training[:: -(-len(corpus.training) // 256)]
        short = spread[corpus.lengths[spread] <= max(FULL_BATCH, corpus.lengths[spread].min())]
        numbers = pack(short, corpus.lengths, FULL_BATCH)[0]
        lengths, size = corpus.lengths[numbers], int(corpus.lengths[numbers].sum())
        states = torch.empty(size, *inputs.states.shape, dtype=dtype, device=device)
        batch = Batch(lengths, np.empty(size, np.int32), np.empty(size, bool), states)
        if ranks.leads:
            parts = list(corpus.read(numbers[:, None], device, dtype))  # one at a time, which needs least memory
            torch.cat([part.states for part in parts], out=states)
            np.concatenate([part.input_ids for part in parts], out=batch.input_ids)
            np.concatenate([part.loss_mask for part in parts], out=batch.loss_mask)
        for tensor in (torch.from_numpy(batch.input_ids), torch.from_numpy(batch.loss_mask), states):
            ranks.leaders(tensor)
        return batch

    folder = None
    if origin := inputs.origin(store):
        folder = store.url(origin.folder())
        for name in origin.manifest().files:
            origin.open(name).close()  # checks it
    layers, widen = inputs.states.layers, bool(inputs.refresh)
    draft = starting_draft(target, inputs.settings, layers, counts, sample, device, dtype, folder, widen)
    for tensor in draft.state_dict().values():
        ranks.leaders(tensor)
    return draft
