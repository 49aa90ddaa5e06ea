"""AdamW or Muon on float32 master weights. In bfloat16 alone, small updates round away and norms never move.

The update is written out, because compiled it clips, steps and casts back in one pass over memory,
where torch.optim needs four.
"""

import numpy as np
import torch
from torch import Tensor, nn

from hs_assets.hardware import compiled_on_cuda, upload
from hs_assets.training import muon

MAX_GRADIENT_NORM = 1.0
BETAS, EPSILON = (0.9, 0.95), 1e-8
SLOTS = ("master", "mean", "square")


class Optimizer:
    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype, kind: str = "adamw") -> None:
        """Takes the masters from `model`, then moves the model to `device` and `dtype`."""
        self._state: dict[str, Tensor] = {}
        for name, parameter in model.named_parameters():
            master = parameter.detach().to(device, torch.float32, copy=True).view(-1)
            matrix = parameter.dim() == 2 and min(parameter.shape) > 1 and name not in getattr(model, "tables", ())
            self._state[f"{name}.master"] = master
            for slot in ("momentum",) if kind == "muon" and matrix else SLOTS[1:]:
                self._state[f"{name}.{slot}"] = torch.zeros_like(master)
        self._model, self._device = model.to(device, dtype), device

    @torch.no_grad()
    def step(self, number: int, learning_rate: float) -> None:
        """Take step `number`, counted from 0."""
        parameters = dict(self._model.named_parameters())
        gradients = [p.grad.view(-1) for p in parameters.values() if p.grad is not None]
        self._model.zero_grad()
        norm = torch.stack(torch._foreach_norm(gradients, dtype=torch.float32)).norm()
        clip = (MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1)
        first, second = 1 - np.array(BETAS) ** (number + 1)
        rates = [learning_rate * second**0.5 / first, EPSILON * second**0.5, learning_rate]
        factors = upload(np.array(rates, np.float32), self._device)
        for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
            if (momentum := self._state.get(f"{name}.momentum")) is not None:
                master = self._state[f"{name}.master"]
                muon.update(parameter.view(-1).data, gradient.data, master, momentum, clip, factors[2], parameter.shape)
                continue
            master, mean, square = (self._state[f"{name}.{slot}"] for slot in SLOTS)
            _update(parameter.view(-1).data, gradient.data, master, mean, square, clip, factors)

    def state(self) -> dict[str, Tensor]:
        """All that the next step depends on."""
        return self._state | {
            name: t for name, t in self._model.state_dict().items() if f"{name}.master" not in self._state
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        for name, parameter in self._model.named_parameters():
            parameter.data.copy_(self._state[f"{name}.master"].view_as(parameter))

    def finish(self) -> None:
        """Give the model the masters' full precision."""
        for name, parameter in self._model.named_parameters():
            parameter.data = self._state[f"{name}.master"].view_as(parameter)
        self._state.clear()


@compiled_on_cuda
def _update(
    weight: Tensor, gradient: Tensor, master: Tensor, mean: Tensor, square: Tensor, clip: Tensor, factors: Tensor
) -> None:
    gradient = gradient.to(torch.float32, copy=True).mul_(clip)
    mean.lerp_(gradient, 1 - BETAS[0])
    square.lerp_(gradient.square_(), 1 - BETAS[1])
    weight.copy_(master.addcdiv_(mean, square.sqrt().add_(factors[1]).div_(factors[0]), value=-1))
