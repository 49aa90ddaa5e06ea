"""Gradient accumulation over micro-batches, with a back-off when the device runs out of memory."""

from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor

from hs_assets.drafts.base import Draft
from hs_assets.states.shards import Batch
from hs_assets.training.dataset import DraftDataset, pack
from hs_assets.training.distributed import Ranks
from hs_assets.training.schedule import Schedule
from hs_assets.utils.errors import UserError
from hs_assets.utils.memory import free_memory, is_out_of_memory
from hs_assets.utils.progress import Progress

# Once more samples have been dropped than both limits allow, the device is too small and training stops.
MAX_DROPPED_SAMPLES = 8
MAX_DROPPED_SHARE = 0.05


class GradientAccumulator:
    """Runs this rank's samples of each step in micro-batches that fit the device.

    If it runs out of memory, it repeats the step with micro-batches of half the size. A sample that fails twice alone
    is dropped.
    """

    def __init__(
        self,
        dataset: DraftDataset,
        schedule: Schedule,
        ranks: Ranks,
        device: torch.device,
        dtype: torch.dtype,
        progress: Progress,
    ) -> None:
        self._dataset = dataset
        self._schedule = schedule
        self._ranks = ranks
        self._device = device
        self._dtype = dtype
        self._progress = progress
        self._batch_tokens = dataset.loader.micro_batch_tokens
        self._batches: Generator[Batch, None, None] | None = None  # reads ahead into later steps
        self._failed_once: int | None = None  # the last sample that ran out of memory alone
        self.dropped = np.zeros(len(dataset.lengths), bool)

    def backward(self, draft: Draft, step: int) -> Tensor:
        """Accumulate this rank's gradients in the draft, and return its loss. The step's is the mean over the ranks."""
        while True:
            loss, failed = self._try_step(draft, step)
            if failed is None:
                return loss
            self.close()
            draft.zero_grad()  # the failed backward pass has added to some gradients and not to others
            free_memory()
            self._back_off(failed, step)

    def sync_dropped(self, step: int) -> None:
        """Add the samples that other ranks have dropped to `dropped`. Every rank must call this."""
        self.dropped |= self._ranks.all_reduce(torch.from_numpy(self.dropped).int()).numpy() > 0
        self._require_few_dropped(step)

    def close(self) -> None:
        """Stop reading ahead."""
        if self._batches is not None:
            self._batches.close()
        self._batches = None

    def _try_step(self, draft: Draft, step: int) -> tuple[Tensor, np.ndarray | None]:
        """Return the loss so far, and the samples of the micro-batch that ran out of memory, if one did."""
        scale = self._ranks.size / int(self._dataset.answer_lengths[self._schedule[step]].sum())
        if self._batches is None:
            steps_left = range(step, len(self._schedule))
            upcoming = (samples for later in steps_left for samples in self._micro_batches(later))
            self._batches = self._dataset.read(upcoming, self._device, self._dtype)
        total = torch.zeros((), device=self._device)
        for samples in self._micro_batches(step):
            try:
                total += _forward_backward(draft, next(self._batches), step, scale)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                return total, samples
        return total, None

    def _micro_batches(self, step: int) -> list[np.ndarray]:
        samples = self._ranks.local_samples(self._schedule[step], self._dataset.lengths)
        return pack(samples[~self.dropped[samples]], self._dataset.lengths, self._batch_tokens)

    def _back_off(self, failed: np.ndarray, step: int) -> None:
        """Halve the micro-batches, give a single sample a second try, or drop it."""
        tokens = int(self._dataset.lengths[failed].sum())
        if len(failed) > 1:
            self._batch_tokens = tokens // 2
            self._progress.say(f"Out of memory. Retrying with batches of {self._batch_tokens:,} tokens.")
        elif self._failed_once != failed[0]:  # emptying the allocator's cache may have been enough
            self._failed_once = failed[0]
        else:
            self.dropped[failed] = True
            self._progress.say(f"Dropping a sample of {tokens:,} tokens, which does not fit the device even alone.")
            self._require_few_dropped(step)

    def _require_few_dropped(self, step: int) -> None:
        samples_so_far = self._schedule.starts[step + 1]
        allowed = max(MAX_DROPPED_SAMPLES, MAX_DROPPED_SHARE * samples_so_far)
        count = self.dropped.sum()
        if count > min(allowed, len(self._dataset.training) / 2):
            raise UserError(
                f"{count:,} samples, of {self._dataset.lengths[self.dropped].min():,} tokens or more, do not fit the "
                "device even alone. Lower tokens.max_length or draft.steps, or free the device. Checkpoints are kept."
            )


def _forward_backward(draft: Draft, batch: Batch, step: int, scale: float) -> Tensor:
    loss = draft.loss(batch, step) * scale
    loss.backward()
    return loss.detach()
