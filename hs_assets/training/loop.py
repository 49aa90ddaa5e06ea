"""The training loop, the same for every method."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from hs_assets.drafts.method import Draft
from hs_assets.drafts.methods import save_draft
from hs_assets.errors import UserError
from hs_assets.hardware import default_device, draft_dtype
from hs_assets.progress import Progress
from hs_assets.recipe.draft import DraftSettings
from hs_assets.states.shards import Batch
from hs_assets.store.artifacts import Manifest, Writer
from hs_assets.store.store import Store
from hs_assets.target.weights import TargetParts
from hs_assets.training.checkpoints import Checkpoints
from hs_assets.training.corpus import Corpus, pack
from hs_assets.training.optimizer import Optimizer
from hs_assets.training.start import starting_draft
from hs_assets.training.versions import Inputs

FULL_BATCH = 8192
FEWEST_STEPS = 1000  # a small corpus gets smaller batches, down to one sample, to take about this many
WARM_UP = 0.03
STEPS_PER_REPORT = 20  # reading a loss waits for the device
CURVE_POINTS = 50


def default_batch_tokens(trained_tokens: int) -> int:
    return max(1, min(FULL_BATCH, trained_tokens // FEWEST_STEPS))


def schedule(corpus: Corpus, settings: DraftSettings) -> Iterator[np.ndarray]:
    """Every step's samples. They follow from the settings alone, so a resumed run repeats them."""
    tokens = settings.epochs * int(corpus.lengths[corpus.epoch(settings.seed, 0)].sum())
    size = settings.batch_tokens or default_batch_tokens(tokens)
    for epoch in range(settings.epochs):
        yield from pack(corpus.epoch(settings.seed, epoch), corpus.lengths, size)


def train(store: Store, inputs: Inputs, target: TargetParts, progress: Progress) -> Manifest:
    """Train a version's draft from its last checkpoint, and commit the folder that servers load."""
    settings, corpus, device = inputs.settings, Corpus(store, inputs), default_device()
    dtype = draft_dtype(inputs.states.dtype, device)
    sizes = [int(corpus.lengths[batch].sum()) for batch in schedule(corpus, settings)]
    peak_rate = settings.learning_rate or min(3e-3, 1.2 / inputs.states.hidden_size)

    draft = _first_draft(corpus, inputs, target, device, dtype)
    optimizer = Optimizer(draft, device, dtype, settings.optimizer)
    checkpoints = Checkpoints(store, inputs.fingerprint, settings.checkpoint_seconds)
    losses = _resume(checkpoints, optimizer, device)
    first = len(losses)

    with Writer(inputs.draft(store)) as writer:
        progress.start("draft", sum(sizes), "tokens", sum(sizes[:first]))
        unread: list[Tensor] = []
        for step, batch in enumerate(
            corpus.read(islice(schedule(corpus, settings), first, None), device, dtype), first
        ):
            loss = draft.loss(batch, step) / int(batch.loss_mask.sum())
            loss.backward()
            optimizer.step(step, peak_rate * _rate_factor(step, len(sizes)))
            unread.append(loss.detach())
            last, save = step + 1 == len(sizes), checkpoints.due
            if last or save or len(unread) == STEPS_PER_REPORT:
                losses += _read_losses(unread, len(losses), peak_rate)
            if save and not last:
                checkpoints.save(optimizer.state(), losses)
            progress.advance(sizes[step], f"loss {np.mean(losses[-STEPS_PER_REPORT:]):.2f}" if losses else "")
        optimizer.finish()
        save_draft(writer, draft, target, torch.float32 if inputs.states.dtype == "float32" else torch.bfloat16)
        manifest = writer.commit(
            samples=len(corpus.training),
            tokens=sum(sizes),
            resumed_tokens=sum(sizes[:first]),
            steps=len(sizes),
            batch_tokens=max(sizes),
            learning_rate=peak_rate,
            loss_curve=[float(np.mean(span)) for span in np.array_split(losses, min(CURVE_POINTS, len(losses)))],
        )
    checkpoints.clear()
    return manifest


def _first_draft(
    corpus: Corpus, inputs: Inputs, target: TargetParts, device: torch.device, dtype: torch.dtype
) -> Draft:
    def sample() -> Batch:
        spread = corpus.training[:: -(-len(corpus.training) // 256)]
        [batch] = corpus.read(pack(spread, corpus.lengths, FULL_BATCH)[:1], device, dtype)
        return batch

    counts = partial(corpus.answer_counts, len(target.embedding))
    return starting_draft(target, inputs.settings, inputs.states.layers, counts, sample, device, dtype)


def _resume(checkpoints: Checkpoints, optimizer: Optimizer, device: torch.device) -> list[float]:
    """The loss of each step already taken."""
    if not (checkpoint := checkpoints.load(device)):
        return []
    optimizer.restore(checkpoint[0])
    return checkpoint[1]


def _rate_factor(step: int, steps: int) -> float:
    """Up in a straight line, then down to zero in another."""
    rise = math.ceil(WARM_UP * steps)
    return min((step + 1) / rise, (steps - step) / max(1, steps - rise))


def _read_losses(unread: list[Tensor], first_step: int, peak_rate: float) -> list[float]:
    losses = torch.stack(unread).tolist()
    unread.clear()
    for step, loss in enumerate(losses, first_step + 1):
        if not math.isfinite(loss):
            raise UserError(f"The loss is not finite at step {step}. Set draft.learning_rate below {peak_rate:.1e}.")
    return losses
