"""A rank's share of each step, taken in pieces that fit its device."""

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

DROPS_ALLOWED, DROPPED_SHARE = 8, 0.05  # past both, the fault is not in the samples


class Pieces:
    def __init__(
        self,
        corpus: DraftDataset,
        schedule: Schedule,
        ranks: Ranks,
        device: torch.device,
        dtype: torch.dtype,
        progress: Progress,
    ) -> None:
        self._corpus, self._schedule, self._ranks, self._progress = corpus, schedule, ranks, progress
        self._device, self._dtype, self._limit = device, dtype, corpus.feed.piece_tokens
        self._batches: Generator[Batch, None, None] | None = None
        self._suspect: int | None = None  # a sample that has failed alone, once
        self.dropped = np.zeros(len(corpus.lengths), bool)

    def backward(self, draft: Draft, step: int) -> Tensor:
        """Leave this rank's gradient in the draft, and return its loss. The mean over the ranks is the step's."""
        scale = self._ranks.size / int(self._corpus.answer_lengths[self._schedule[step]].sum())
        while True:
            if self._batches is None:
                later = (piece for number in range(step, len(self._schedule)) for piece in self._of(number))
                self._batches = self._corpus.read(later, self._device, self._dtype)
            total = torch.zeros((), device=self._device)
            for piece in self._of(step):
                try:
                    total += _backward(draft, next(self._batches), step, scale)
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    failed = piece
                    break
            else:
                return total
            self.close()
            draft.zero_grad()  # a backward pass that failed has added to some gradients and not to others
            free_memory()
            self._retreat(failed, step)

    def pool_drops(self, step: int) -> None:
        """Learn of the samples that other ranks have dropped."""
        self.dropped |= self._ranks.sum(torch.from_numpy(self.dropped).int()).numpy() > 0
        self._require_few_drops(step)

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = None

    def _of(self, step: int) -> list[np.ndarray]:
        share = self._ranks.share(self._schedule[step], self._corpus.lengths)
        return pack(share[~self.dropped[share]], self._corpus.lengths, self._limit)

    def _retreat(self, piece: np.ndarray, step: int) -> None:
        tokens = int(self._corpus.lengths[piece].sum())
        if len(piece) > 1:
            self._limit = tokens // 2
            self._progress.say(f"Out of memory on {tokens:,} tokens. Going on with {self._limit:,} at a time")
        elif self._suspect != piece[0]:  # the emptied cache may be enough
            self._suspect = piece[0]
        else:
            self.dropped[piece] = True
            self._progress.say(f"A sample of {tokens:,} tokens does not fit the device, and is left out")
            self._require_few_drops(step)

    def _require_few_drops(self, step: int) -> None:
        allowed = max(DROPS_ALLOWED, DROPPED_SHARE * self._schedule.starts[step + 1])
        if (count := self.dropped.sum()) > min(allowed, len(self._corpus.training) / 2):
            raise UserError(
                f"{count:,} samples, of {self._corpus.lengths[self.dropped].min():,} tokens or more, do not fit the "
                "device even alone. Lower tokens.max_length or draft.steps, or free the device. Checkpoints are kept."
            )


def _backward(draft: Draft, batch: Batch, step: int, scale: float) -> Tensor:
    loss = draft.loss(batch, step) * scale
    loss.backward()
    return loss.detach()
