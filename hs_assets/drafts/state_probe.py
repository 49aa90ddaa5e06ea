"""An auxiliary loss for a new draft: from its first step's output, predict the target's states for the token it read.

The target's output distribution says little about how the target computed it, and the hidden states say more.
The probe is used only in training, and is not exported.
"""

import torch
from torch import Tensor, nn

from hs_assets.drafts.layers.decoder import answer_states, floor_channels, linear
from hs_assets.states.shards import Batch

MAX_DEVIATIONS = 10.0  # a few tokens have states that are thousands of standard deviations from the mean


class StateProbe(nn.Module):
    """A linear probe that predicts hidden states, standardized by the statistics of a sample."""

    centre: Tensor  # the mean of each channel
    spread: Tensor  # its standard deviation

    def __init__(self, sample: Batch) -> None:
        super().__init__()
        std, mean = torch.std_mean(answer_states(sample).float(), 0, correction=0)
        self.register_buffer("centre", mean)
        self.register_buffer("spread", floor_channels(std).clamp(min=1e-6))
        self.guess = linear(mean.shape[1], mean.numel(), 0.1).to(mean.device)

    def forward(self, outputs: Tensor, states: Tensor) -> Tensor:
        """Return each output's mean squared error on its row of the standardized states."""
        wanted = ((states - self.centre) / self.spread).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS).flatten(1)
        return (self.guess(outputs) - wanted).square().mean(-1, dtype=torch.float32)
