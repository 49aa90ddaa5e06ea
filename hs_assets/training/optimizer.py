"""AdamW on float32 master weights. In bfloat16 alone, small updates round away and norms never move."""

from typing import Any

import torch
from torch import Tensor, nn

MAX_GRADIENT_NORM = 1.0
MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class Optimizer:
    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        """Takes the masters from `model`, then moves the model to `device` and `dtype`."""
        self._masters = {name: p.detach().to(device, torch.float32, copy=True) for name, p in model.named_parameters()}
        self._model = model.to(device, dtype)
        for master in self._masters.values():
            master.grad = torch.zeros_like(master)
        self._adam = torch.optim.AdamW(self._masters.values(), betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        parameters: list[Any] = list(self._model.parameters())
        masters: list[Any] = list(self._masters.values())
        torch._foreach_copy_([master.grad for master in masters], [parameter.grad for parameter in parameters])
        self._model.zero_grad()
        nn.utils.clip_grad_norm_(masters, MAX_GRADIENT_NORM, foreach=True)
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        torch._foreach_copy_(parameters, masters)

    def state(self) -> dict[str, Tensor]:
        """All that the next step depends on."""
        state = dict(self._model.state_dict()) | self._masters
        for name, master in self._masters.items():
            state |= {f"{name}.{moment}": self._adam.state[master][moment] for moment in MOMENTS}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self._model.load_state_dict({name: state[name] for name in self._model.state_dict()})
        for name, master in self._masters.items():
            master.copy_(state[name])
            self._adam.state[master] = {m: state[f"{name}.{m}"].to(master.device, copy=True) for m in MOMENTS}

    def finish(self) -> None:
        """Give the model the masters' full precision."""
        for name, parameter in self._model.named_parameters():
            parameter.data = self._masters[name]
