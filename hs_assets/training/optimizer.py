"""AdamW or Muon on float32 master weights. In bfloat16 alone, small updates round away and norms never move.

The update is written out, because compiled it clips, steps and casts back in one pass over memory,
where torch.optim needs four.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from hs_assets.training import muon
from hs_assets.training.parallel import Whole
from hs_assets.utils.device import compiled_on_cuda, upload

MAX_GRADIENT_NORM = 1.0
BETAS, EPSILON = (0.9, 0.95), 1e-8


class Optimizer:
    def __init__(
        self, model: nn.Module, device: torch.device, dtype: torch.dtype, kind: str = "adamw", held: Whole | None = None
    ) -> None:
        """Takes the masters from `model`, then moves the model to `device` and `dtype`, and lets `held` wrap it."""
        self._held = held = held or Whole()
        self._paces: dict[str, float] = (
            getattr(model, "embedding_lr_multipliers", {}) if kind == "muon" else {}
        )  # times the rate
        self._slots: dict[str, dict[str, Tensor]] = {}  # by parameter. Each is flat, and this rank's part.
        for name, parameter in model.named_parameters():
            master = held.own(parameter.detach()).to(device, torch.float32, copy=True).view(-1)
            matrix = parameter.dim() == 2 and min(parameter.shape) > 1 and name not in self._paces
            moments = ("momentum",) if kind == "muon" and matrix else ("mean", "square")
            self._slots[name] = {"master": master} | {slot: torch.zeros_like(master) for slot in moments}
        self._model, self._device = model.to(device, dtype), device
        self._buffers = {name: t for name, t in model.state_dict().items() if name not in self._slots}
        held.wrap(model)
        self._parameters = dict(model.named_parameters())

    @torch.no_grad()
    def step(self, number: int, learning_rate: float) -> Tensor:
        """Take step `number`, counted from 0. Returns the norm of the gradient before it was clipped."""
        local = self._held.local
        gradients = [local(torch.zeros_like(p) if p.grad is None else p.grad) for p in self._parameters.values()]
        self._model.zero_grad()
        norm = self._held.norm(torch.stack(torch._foreach_norm(gradients, dtype=torch.float32)).norm())
        clip = (MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1)
        first, second = 1 - np.array(BETAS) ** (number + 1)
        usual = np.array([learning_rate * second**0.5 / first, EPSILON * second**0.5, learning_rate])
        paces = {1.0, *self._paces.values()}
        by_pace = {pace: upload((usual * [pace, 1, 1]).astype(np.float32), self._device) for pace in paces}
        for (name, parameter), gradient in zip(self._parameters.items(), gradients, strict=True):
            factors = by_pace[self._paces.get(name, 1.0)]
            tensors = [local(parameter).view(-1).data, gradient.view(-1).data, *self._slots[name].values()]
            if "momentum" in self._slots[name]:
                self._muon(tensors, clip, factors[2], parameter.shape)
            elif gradient.numel():
                weight, flat, master, mean, square = tensors
                _update(weight, flat, master, mean, square, clip, factors)
        return norm

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """All that the next step depends on, whole, however many ranks hold it. Every rank must run through it."""
        for name, slots in self._slots.items():
            for slot, own in slots.items():
                yield f"{name}.{slot}", self._held.whole(own, self._parameters[name].shape)
        yield from self._buffers.items()

    @torch.no_grad()
    def restore(self, fill: Callable[[str, Tensor], Tensor]) -> None:
        """`fill` overwrites a tensor with the one that `state` gave under that name, and returns it."""
        for name, parameter in self._parameters.items():
            for slot, own in self._slots[name].items():
                own.copy_(self._held.own(fill(f"{name}.{slot}", own.new_empty(parameter.shape))).view(-1))
            self._held.local(parameter).view(-1).copy_(self._slots[name]["master"])
        for name, buffer in self._buffers.items():
            fill(name, buffer)

    def finish(self) -> None:
        """Give the model whole parameters in the masters' full precision."""
        masters = {name: slots["master"] for name, slots in self._slots.items()}
        self._slots.clear()
        for name, parameter in self._parameters.items():
            module, _, attribute = name.rpartition(".")
            whole = nn.Parameter(self._held.whole(masters.pop(name), parameter.shape))
            setattr(self._model.get_submodule(module), attribute, whole)

    def _muon(self, tensors: list[Tensor], clip: Tensor, rate: Tensor, shape: torch.Size) -> None:
        """Muon needs the whole matrix, so every rank takes the same step and keeps its rows."""
        wholes = [self._held.whole(own, shape).view(-1).data for own in tensors]
        weight, gradient, master, momentum = wholes
        muon.update(weight, gradient, master, momentum, clip, rate, shape)
        for own, whole in zip(tensors, wholes, strict=True) if self._held.sharded else ():
            own.copy_(self._held.own(whole.view(shape)).view(-1))


@compiled_on_cuda
def _update(
    weight: Tensor, gradient: Tensor, master: Tensor, mean: Tensor, square: Tensor, clip: Tensor, factors: Tensor
) -> None:
    gradient = gradient.to(torch.float32, copy=True).mul_(clip)
    mean.lerp_(gradient, 1 - BETAS[0])
    square.lerp_(gradient.square_(), 1 - BETAS[1])
    weight.copy_(master.addcdiv_(mean, square.sqrt().add_(factors[1]).div_(factors[0]), value=-1))
