"""AdamW or Muon on float32 master weights. In bfloat16 alone, small updates round away and norms never move.

The AdamW update is written out because, once compiled, it clips, steps and casts back in one pass over memory.
`torch.optim` needs four.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from hs_assets.training import muon
from hs_assets.training.defaults import MIN_WEIGHT_DECAY
from hs_assets.training.parallel import Parallelism
from hs_assets.utils.cuda_graph import CudaGraph
from hs_assets.utils.device import compiled_on_cuda, upload

MAX_GRADIENT_NORM = 1.0
BETAS = (0.9, 0.95)
EPSILON = 1e-8
# Up to this size, launching a step's kernels takes longer than running them, so they are replayed as a CUDA graph.
MAX_REPLAYED_PARAMETERS = 150_000_000


class Optimizer:
    """A mixed-precision optimizer. Under Muon, embeddings and parameters that are not matrices still use AdamW."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        kind: str = "adamw",
        parallelism: Parallelism | None = None,
        weight_decay: float = MIN_WEIGHT_DECAY,
    ) -> None:
        """Copy the master weights from `model`, then move the model to `device` and `dtype`, and parallelize it.

        Only Muon's matrices have a weight decay.
        """
        self._weight_decay = weight_decay
        self._parallelism = parallelism or Parallelism()
        self._device = device
        self._lr_multipliers: dict[str, float] = {}
        if kind == "muon":
            self._lr_multipliers = getattr(model, "embedding_lr_multipliers", {})
        # Each parameter's master weights and moments, as flat tensors of this rank's shard. The keys name checkpoints.
        self._state: dict[str, dict[str, Tensor]] = {}
        for name, parameter in model.named_parameters():
            master = self._parallelism.shard(parameter.detach()).to(device, torch.float32, copy=True).view(-1)
            is_matrix = parameter.dim() == 2 and min(parameter.shape) > 1 and name not in self._lr_multipliers
            moments = ("momentum",) if kind == "muon" and is_matrix else ("mean", "square")
            self._state[name] = {"master": master} | {moment: torch.zeros_like(master) for moment in moments}
        self._model = model.to(device, dtype)
        self._buffers = {name: tensor for name, tensor in model.state_dict().items() if name not in self._state}
        self._parallelism.parallelize(model)
        self._parameters = dict(model.named_parameters())
        self._multipliers = sorted({1.0, *self._lr_multipliers.values()})
        is_small = sum(parameter.numel() for parameter in model.parameters()) <= MAX_REPLAYED_PARAMETERS
        is_replayed = device.type == "cuda" and is_small and not self._parallelism.is_sharded
        self._replayed_update = CudaGraph(self._update) if is_replayed else None

    @torch.no_grad()
    def step(self, number: int, learning_rate: float) -> Tensor:
        """Take step `number`, counted from 0, and clear the gradients. Return their norm before clipping."""
        local = self._parallelism.to_local
        gradients = [local(torch.zeros_like(p) if p.grad is None else p.grad) for p in self._parameters.values()]
        self._model.zero_grad()
        factors = self._step_factors(number, learning_rate)
        return (self._replayed_update or self._update)(factors, *gradients)

    def _update(self, all_factors: Tensor, *gradients: Tensor) -> Tensor:
        """Clip the gradients and update every parameter. Return the gradients' norm before clipping."""
        local = self._parallelism.to_local
        norm = self._parallelism.global_norm(torch.stack(torch._foreach_norm(gradients, dtype=torch.float32)).norm())
        clip = (MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1)
        factors_by_multiplier = {key: row.clone() for key, row in zip(self._multipliers, all_factors, strict=True)}
        for (name, parameter), gradient in zip(self._parameters.items(), gradients, strict=True):
            factors = factors_by_multiplier[self._lr_multipliers.get(name, 1.0)]
            tensors = [local(parameter).view(-1).data, gradient.view(-1).data, *self._state[name].values()]
            if "momentum" in self._state[name]:
                self._muon_update(tensors, clip, factors[2:], parameter.shape)
            elif gradient.numel():  # a rank's shard may be empty
                weight, flat_gradient, master, mean, square = tensors
                _adamw_update(weight, flat_gradient, master, mean, square, clip, factors)
        return norm

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every tensor that the next step depends on, unsharded. Every rank must consume the whole iterator."""
        for name, state in self._state.items():
            for key, shard in state.items():
                yield f"{name}.{key}", self._parallelism.all_gather(shard, self._parameters[name].shape)
        yield from self._buffers.items()

    @torch.no_grad()
    def restore(self, load: Callable[[str, Tensor], Tensor]) -> None:
        """Restore what `state` yielded. `load` overwrites a tensor with the one of that name, and returns it."""
        for name, parameter in self._parameters.items():
            for key, shard in self._state[name].items():
                shard.copy_(self._parallelism.shard(load(f"{name}.{key}", shard.new_empty(parameter.shape))).view(-1))
            self._parallelism.to_local(parameter).view(-1).copy_(self._state[name]["master"])
        for name, buffer in self._buffers.items():
            load(name, buffer)

    def finish(self) -> None:
        """Replace the model's parameters with the unsharded float32 master weights, and free the moments."""
        masters = {name: state["master"] for name, state in self._state.items()}
        self._replayed_update = None
        self._state.clear()
        for name, parameter in self._parameters.items():
            module, _, attribute = name.rpartition(".")
            full = nn.Parameter(self._parallelism.all_gather(masters.pop(name), parameter.shape))
            setattr(self._model.get_submodule(module), attribute, full)

    def _step_factors(self, number: int, learning_rate: float) -> Tensor:
        """Return a row for each LR multiplier, with AdamW's bias-corrected step size and epsilon, and Muon's rates."""
        correction1, correction2 = 1 - np.array(BETAS) ** (number + 1)
        step_size = learning_rate * correction2**0.5 / correction1
        shared = [EPSILON * correction2**0.5, learning_rate, self._weight_decay]
        rows = [[step_size * multiplier, *shared] for multiplier in self._multipliers]
        return upload(np.array(rows, np.float32), self._device)

    def _muon_update(self, shards: list[Tensor], clip: Tensor, rates: Tensor, shape: torch.Size) -> None:
        """Take Muon's step. It needs the full matrix, so every rank takes the same step and keeps only its shard."""
        tensors = [self._parallelism.all_gather(shard, shape).view(-1).data for shard in shards]
        weight, gradient, master, momentum = tensors
        muon.update(weight, gradient, master, momentum, clip, rates, shape)
        if self._parallelism.is_sharded:
            for shard, full in zip(shards, tensors, strict=True):
                shard.copy_(self._parallelism.shard(full.view(shape)).view(-1))


@compiled_on_cuda
def _adamw_update(
    weight: Tensor, gradient: Tensor, master: Tensor, mean: Tensor, square: Tensor, clip: Tensor, factors: Tensor
) -> None:
    gradient = gradient.to(torch.float32, copy=True).mul_(clip)
    mean.lerp_(gradient, 1 - BETAS[0])
    square.lerp_(gradient.square_(), 1 - BETAS[1])
    weight.copy_(master.addcdiv_(mean, square.sqrt().add_(factors[1]).div_(factors[0]), value=-1))
