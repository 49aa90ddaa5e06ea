"""The training loop. It is the same for every draft method, for stored and online states, and for any world size."""

import math
import threading
from contextlib import closing, nullcontext
from itertools import chain

import numpy as np
import torch

from hs_assets.drafts.base import Draft
from hs_assets.drafts.checkpoint_io import save_draft
from hs_assets.drafts.vocabulary import VocabularyUpdate, extend_vocabulary, reselect_vocabulary
from hs_assets.registry.versions import DraftSpec
from hs_assets.states.shards import Batch
from hs_assets.store.artifacts import Manifest, Writer
from hs_assets.store.store import Store
from hs_assets.target.weights import TargetParts
from hs_assets.training.checkpoints import Checkpoints
from hs_assets.training.dataset import DraftDataset, pack
from hs_assets.training.defaults import default_learning_rate, weight_decay, with_anchor_share
from hs_assets.training.distributed import SINGLE_RANK, Ranks
from hs_assets.training.history import LossHistory
from hs_assets.training.loader import Loader
from hs_assets.training.microbatch import GradientAccumulator
from hs_assets.training.model_init import init_draft
from hs_assets.training.optimizer import Optimizer
from hs_assets.training.parallel import choose_parallelism
from hs_assets.training.schedule import STANDARD_BATCH_TOKENS, Schedule
from hs_assets.utils.device import default_device, draft_dtype
from hs_assets.utils.progress import Progress
from hs_assets.utils.signals import on_sigterm

CALIBRATION_CANDIDATES = 256  # evenly spaced training samples, from which the calibration batch is packed


def train(
    store: Store,
    inputs: DraftSpec,
    target: TargetParts,
    progress: Progress,
    loader: Loader | None = None,
    ranks: Ranks = SINGLE_RANK,
) -> Manifest | None:
    """Train a version's draft, resuming from its last checkpoint. Rank 0 commits it and returns its manifest.

    After SIGTERM to any rank, all ranks finish their step, save a checkpoint and raise KeyboardInterrupt.
    """
    return Trainer(store, inputs, target, progress, loader, ranks).run()


class Trainer:
    """One rank's part in training a draft. Every rank makes the same calls in the same order."""

    def __init__(
        self,
        store: Store,
        inputs: DraftSpec,
        target: TargetParts,
        progress: Progress,
        loader: Loader | None,
        ranks: Ranks,
    ) -> None:
        self._store = store
        self._inputs = inputs
        self._target = target
        self._progress = progress
        self._ranks = ranks
        self._sigterm = threading.Event()
        settings = inputs.settings

        self._dataset = DraftDataset(store, inputs, loader)
        self._schedule = Schedule(self._dataset, settings)
        self._device = default_device()
        self._dtype = draft_dtype(inputs.states.dtype, self._device)
        self._draft = self._initial_draft()
        self._peak_lr = self._peak_learning_rate()
        self._parallelism = choose_parallelism(self._draft, ranks, self._device)
        self._optimizer = Optimizer(
            self._draft, self._device, self._dtype, settings.optimizer, self._parallelism, self._weight_decay()
        )
        self._accumulator = GradientAccumulator(
            self._dataset, self._schedule, ranks, self._device, self._dtype, progress
        )
        self._history = LossHistory(self._schedule, self._peak_lr, ranks)
        self._checkpoints = Checkpoints(
            store, inputs.fingerprint, settings.checkpoint_seconds, ranks, self._dataset.training_hash()
        )

    def run(self) -> Manifest | None:
        """Take the remaining steps, and commit the draft on rank 0."""
        first_step = self._resume()
        tokens = self._schedule.tokens
        with (
            Writer(self._inputs.draft(self._store)) if self._ranks.is_rank_zero else nullcontext() as writer,
            on_sigterm(self._sigterm.set),
            closing(self._accumulator),
        ):
            self._progress.start("draft", sum(tokens), "tokens", sum(tokens[:first_step]))
            for step in range(first_step, len(self._schedule)):
                self._train_step(step)
                self._after_step(step)
            self._optimizer.finish()
            self._ranks.barrier()  # no rank leaves while another still needs it
            if not writer:
                return None
            manifest = self._commit(writer, first_step)
        self._checkpoints.clear()
        if self._sigterm.is_set():  # it came too late for a checkpoint, but the caller must still stop
            raise KeyboardInterrupt
        return manifest

    def _train_step(self, step: int) -> None:
        self._parallelism.unshard_parameters()
        loss = self._accumulator.backward(self._draft, step)
        self._parallelism.average_gradients()
        gradient_norm = self._optimizer.step(step, self._peak_lr * self._schedule.lr_factor(step))
        self._history.record(loss, gradient_norm)

    def _after_step(self, step: int) -> None:
        """Report progress, save a checkpoint if one is due, and stop if any rank has received SIGTERM."""
        steps_done = step + 1
        is_last = steps_done == len(self._schedule)
        must_stop, checkpoint_due = self._ranks.any(self._sigterm.is_set(), self._checkpoints.due)
        if is_last or must_stop or checkpoint_due:
            self._history.report(steps_done, self._progress)
            self._accumulator.sync_dropped(step)
            if not is_last:
                self._save_checkpoint(steps_done)
        elif self._history.report_due:
            self._history.report(steps_done, self._progress)
        self._progress.advance(self._schedule.tokens[step], self._history.note)
        if must_stop and not is_last:
            self._progress.say(f"Stopped after step {steps_done:,}, which is saved")
            raise KeyboardInterrupt

    def _save_checkpoint(self, steps_done: int) -> None:
        # The dropped samples are saved by their place in the training split, because compaction renumbers samples.
        dropped = torch.from_numpy(self._accumulator.dropped[self._dataset.training])
        trainer_state = [("history", self._history.values), ("dropped", dropped)]
        self._checkpoints.save(steps_done, chain(self._optimizer.state(), trainer_state))

    def _resume(self) -> int:
        """Restore the latest checkpoint, if there is one, and return the number of steps that are done."""
        steps_done = self._checkpoints.find_latest(self._progress)
        if steps_done:
            self._progress.say(f"Resuming after step {steps_done:,} of {len(self._schedule):,}")
            self._optimizer.restore(self._checkpoints.load)
            self._checkpoints.load("history", self._history.values)
            dropped = self._checkpoints.load("dropped", torch.zeros(len(self._dataset.training), dtype=torch.bool))
            self._accumulator.dropped[self._dataset.training] = dropped.numpy()
        return steps_done

    def _commit(self, writer: Writer, first_step: int) -> Manifest:
        """Write the folder that servers load, and commit it with the run's metadata."""
        dtype = torch.float32 if self._inputs.states.dtype == "float32" else torch.bfloat16
        save_draft(writer, self._draft, self._target, dtype)
        self._dataset.write_seen_rows(writer)
        tokens = self._schedule.tokens
        dropped = np.flatnonzero(self._accumulator.dropped).tolist()
        return writer.commit(
            samples=len(self._dataset.training),
            tokens=sum(tokens),
            resumed_tokens=sum(tokens[:first_step]),
            steps=len(self._schedule),
            batch_tokens=max(tokens),
            learning_rate=self._peak_lr,
            ranks=self._ranks.size,
            out_of_memory=self._dataset.origins(dropped),
            gradient_norm=self._history.final_gradient_norm(),
            loss_curve=self._history.loss_curve(),
        )

    def _peak_learning_rate(self) -> float:
        settings = self._inputs.settings
        default = default_learning_rate(settings.optimizer, self._inputs.states.hidden_size, self._draft.is_shipped)
        return (settings.learning_rate or default) * self._dataset.replay_plan.lr_multiplier(len(self._schedule))

    def _weight_decay(self) -> float:
        is_warm_start = bool(self._inputs.origin(self._store)) or self._draft.is_shipped
        return weight_decay(self._peak_lr, len(self._schedule), is_warm_start)

    def _initial_draft(self) -> Draft:
        """Return the draft to start from, with the same weights on every rank."""
        settings = self._inputs.settings
        draft = init_draft(
            self._target,
            with_anchor_share(settings, settings.epochs * self._dataset.tokens),
            self._inputs.states.layers,
            self._token_counts,
            self._calibration_batch,
            self._device,
            self._dtype,
            folder=self._warm_start_folder(),
            update_vocabulary=self._vocabulary_update(),
            widens_attention=not self._inputs.is_from_0_1,
        )
        for tensor in draft.state_dict().values():
            self._ranks.broadcast(tensor)
        return draft

    def _vocabulary_update(self) -> VocabularyUpdate | None:
        """Return the function that updates a warm start's vocabulary, or None to keep the vocabulary."""
        if not self._inputs.is_from_0_1:
            return reselect_vocabulary
        return extend_vocabulary if self._inputs.refresh else None

    def _warm_start_folder(self) -> str | None:
        """Return the folder of the draft to warm-start from, after verifying its checksums, or None."""
        warm_start = self._inputs.origin(self._store)
        if not warm_start:
            return None
        folder = self._store.url(warm_start.folder())
        for name in warm_start.manifest().files:
            warm_start.open(name).close()
        return folder

    def _token_counts(self) -> np.ndarray:
        """Return how often each token appears in the answers. Only rank 0 reads the data."""
        size = len(self._target.embedding)
        counts = self._dataset.answer_counts(size) if self._ranks.is_rank_zero else np.zeros(size)
        return self._ranks.broadcast(torch.from_numpy(counts)).numpy()

    def _calibration_batch(self) -> Batch:
        """Return one batch of samples from across the training split. Only rank 0 reads the data."""
        samples = _calibration_samples(self._dataset)
        lengths = self._dataset.lengths[samples]
        tokens = int(lengths.sum())
        states = torch.empty(tokens, *self._inputs.states.shape, dtype=self._dtype, device=self._device)
        batch = Batch(lengths, np.empty(tokens, np.int32), np.empty(tokens, bool), states)
        if self._ranks.is_rank_zero:
            # Reading one sample at a time needs the least memory.
            parts = list(self._dataset.read(samples[:, None], self._device, self._dtype))
            torch.cat([part.states for part in parts], out=states)
            np.concatenate([part.input_ids for part in parts], out=batch.input_ids)
            np.concatenate([part.loss_mask for part in parts], out=batch.loss_mask)
        for tensor in (torch.from_numpy(batch.input_ids), torch.from_numpy(batch.loss_mask), states):
            self._ranks.broadcast(tensor)
        return batch


def _calibration_samples(dataset: DraftDataset) -> np.ndarray:
    """Return evenly spaced training samples that fill a standard batch, or the shortest if all are longer than one."""
    stride = math.ceil(len(dataset.training) / CALIBRATION_CANDIDATES)
    candidates = dataset.training[::stride]
    lengths = dataset.lengths[candidates]
    short_enough = candidates[lengths <= max(STANDARD_BATCH_TOKENS, lengths.min())]
    return pack(short_enough, dataset.lengths, STANDARD_BATCH_TOKENS)[0]
