"""Every step's samples and learning rate. They depend on the data and the settings, never on the number of ranks."""

import math

import numpy as np

from hs_assets.recipe.draft import DraftSettings
from hs_assets.training.dataset import DraftDataset, pack

STANDARD_BATCH_TOKENS = 8192
MAX_BATCH_TOKENS = 2**19
MIN_STEPS = 1000  # a small dataset gets smaller batches, down to one sample, to take about this many steps
MAX_STEPS = 50_000  # a large one gets larger batches, which many ranks can share
WARMUP_SHARE = 0.03


def default_batch_tokens(trained_tokens: int) -> int:
    """Return the default global batch size for a run that trains on this many tokens, over all its epochs."""
    standard = min(STANDARD_BATCH_TOKENS, trained_tokens // MIN_STEPS)
    standard_batches = trained_tokens // MAX_STEPS // STANDARD_BATCH_TOKENS
    for_large_data = min(MAX_BATCH_TOKENS, standard_batches * STANDARD_BATCH_TOKENS)
    for_small_data = min(1024, trained_tokens // 250)  # Muon costs as much for a small step as for a full one
    return max(1, standard, for_large_data, for_small_data)


class Schedule:
    """The optimizer steps of all epochs. `schedule[step]` is that step's samples, for all ranks together."""

    def __init__(self, dataset: DraftDataset, settings: DraftSettings) -> None:
        batch_tokens = settings.batch_tokens or default_batch_tokens(settings.epochs * dataset.tokens)
        epochs = []
        sample_counts = [0]
        for epoch in range(settings.epochs):
            steps = pack(dataset.epoch(settings.seed, epoch), dataset.lengths, batch_tokens)
            epochs.append(np.concatenate(steps))
            sample_counts += map(len, steps)
        self._samples = np.concatenate(epochs)
        self.starts = np.cumsum(sample_counts)  # the number of samples before each step
        self.tokens: list[int] = np.add.reduceat(dataset.lengths[self._samples], self.starts[:-1]).tolist()

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, step: int) -> np.ndarray:
        return self._samples[self.starts[step] : self.starts[step + 1]]

    def lr_factor(self, step: int) -> float:
        """Return the step's share of the peak learning rate: a linear warm-up, and then a linear decay to zero."""
        warmup_steps = math.ceil(WARMUP_SHARE * len(self))
        return min((step + 1) / warmup_steps, (len(self) - step) / max(1, len(self) - warmup_steps))
