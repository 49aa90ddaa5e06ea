"""Every step's samples and learning rate. They follow from the data and the settings, never from the ranks."""

import math

import numpy as np

from hs_assets.recipe.draft import DraftSettings
from hs_assets.training.dataset import DraftDataset, pack

FULL_BATCH, LARGEST_BATCH = 8192, 2**19
FEWEST_STEPS = 1000  # a small corpus gets smaller batches, down to one sample, to take about this many
MOST_STEPS = 50_000  # a large one gets larger batches, which many ranks can share
WARM_UP = 0.03


def default_batch_tokens(trained_tokens: int) -> int:
    large = min(LARGEST_BATCH, trained_tokens // MOST_STEPS // FULL_BATCH * FULL_BATCH)
    small = min(1024, trained_tokens // 250)  # Muon costs as much for a small step as for a full one
    return max(1, large, small, min(FULL_BATCH, trained_tokens // FEWEST_STEPS))


class Schedule:
    def __init__(self, corpus: DraftDataset, settings: DraftSettings) -> None:
        size, orders, counts = settings.batch_tokens or default_batch_tokens(settings.epochs * corpus.tokens), [], [0]
        for epoch in range(settings.epochs):
            steps = pack(corpus.epoch(settings.seed, epoch), corpus.lengths, size)
            orders.append(np.concatenate(steps))
            counts += map(len, steps)
        self._order, self.starts = np.concatenate(orders), np.cumsum(counts)
        self.tokens: list[int] = np.add.reduceat(corpus.lengths[self._order], self.starts[:-1]).tolist()

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, step: int) -> np.ndarray:
        return self._order[self.starts[step] : self.starts[step + 1]]

    def rate_factor(self, step: int) -> float:
        """Up in a straight line, then down to zero in another."""
        rise = math.ceil(WARM_UP * len(self))
        return min((step + 1) / rise, (len(self) - step) / max(1, len(self) - rise))
