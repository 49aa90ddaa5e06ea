"""A second lesson for a new draft: to tell, from its first step's output, the target's states for the token it read.

The target's distribution says little of how it got there. The probe serves only in training, and is not exported.
"""

import torch
from torch import Tensor, nn

from hs_assets.drafts.layers.decoder import answer_states, floored, linear
from hs_assets.states.shards import Batch

FARTHEST = 10.0  # spreads from the centre. A few tokens have states that are thousands away.


class StateProbe(nn.Module):
    centre: Tensor
    spread: Tensor

    def __init__(self, sample: Batch) -> None:
        super().__init__()
        spread, centre = torch.std_mean(answer_states(sample).float(), 0, correction=0)
        self.register_buffer("centre", centre)
        self.register_buffer("spread", floored(spread).clamp(min=1e-6))
        self.guess = linear(centre.shape[1], centre.numel(), 0.1).to(centre.device)

    def forward(self, outputs: Tensor, states: Tensor) -> Tensor:
        """Each output's mean squared error on its row of the states, in spreads."""
        wanted = ((states - self.centre) / self.spread).clamp(-FARTHEST, FARTHEST).flatten(1)
        return (self.guess(outputs) - wanted).square().mean(-1, dtype=torch.float32)
