"""Data parallelism: every rank has a full copy of the draft (`ddp`), or a shard of each tensor (`fsdp`, with FSDP2).

Nothing is sent while a rank works through its micro-batches. So a rank may have no samples, or run out of memory and
start again, without making the others hang. The gradients are averaged afterwards, once a step.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hs_assets.training.distributed import Ranks

# The weight and its gradient take 2 bytes each, the master weight and two moments take 4 each, and 2 are a margin.
BYTES_PER_PARAMETER = 18


class Parallelism:
    """How the ranks hold a draft and its optimizer's state. This base class is for a single device."""

    is_sharded = False

    def parallelize(self, model: nn.Module) -> None:
        """Prepare the model, once it has its final device and dtype."""

    def unshard_parameters(self) -> None:
        """Give the model its full parameters, before a step's forward passes."""

    def average_gradients(self) -> None:
        """Average the gradients over the ranks, after a step's backward passes."""

    def to_local(self, tensor: Tensor) -> Tensor:
        """Return this rank's shard of one of the model's parameters or gradients, as a plain tensor."""
        return tensor

    def shard(self, full: Tensor) -> Tensor:
        """Return this rank's rows of a full tensor."""
        return full

    def all_gather(self, shard: Tensor, shape: torch.Size) -> Tensor:
        """Return the full tensor of this shape, given this rank's shard of it."""
        return shard.view(shape)

    def global_norm(self, local_norm: Tensor) -> Tensor:
        """Return the norm of a tensor, given the norm of this rank's shard."""
        return local_norm


class Replicated(Parallelism):
    """Every rank has the full draft, as in DDP.

    torch's DDP wrapper is not used. Its gain is to overlap communication with the backward pass, which is ruled out
    here, and it would hold a second copy of the gradients.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def parallelize(self, model: nn.Module) -> None:
        self._parameters = list(model.parameters())

    def average_gradients(self) -> None:
        for parameter in self._parameters:
            if parameter.grad is None:  # this rank had no samples, or they did not use the parameter
                parameter.grad = torch.zeros_like(parameter)
            self._ranks.all_reduce(parameter.grad.div_(self._ranks.size))


class FullySharded(Parallelism):
    """FSDP2. The master weights and the moments, which take most of the memory, stay sharded throughout."""

    is_sharded = True

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks = ranks
        self._device = device

    def parallelize(self, model: nn.Module) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self._device.type, (self._ranks.size,))
        self._wrapped: Any = fully_shard(_ZeroLoss(model), mesh=mesh, reshard_after_forward=False)

    def unshard_parameters(self) -> None:
        self._wrapped.unshard()

    def average_gradients(self) -> None:
        self._wrapped(0).backward()

    def to_local(self, tensor: Any) -> Tensor:
        return tensor.to_local()

    def shard(self, full: Tensor) -> Tensor:
        rows = self._rows_per_rank(full.shape)
        return full[self._ranks.rank * rows :][:rows]

    def all_gather(self, shard: Tensor, shape: torch.Size) -> Tensor:
        shards = shard.new_empty(self._ranks.size, self._rows_per_rank(shape) * shape[1:].numel())
        dist.all_gather(list(shards), nn.functional.pad(shard.flatten(), (0, shards.shape[1] - shard.numel())))
        return shards.view(-1)[: shape.numel()].view(shape)

    def global_norm(self, local_norm: Tensor) -> Tensor:
        return self._ranks.all_reduce(local_norm.square()).sqrt()

    def _rows_per_rank(self, shape: torch.Size) -> int:
        """Return the rows in a shard, as FSDP2 cuts them. The last ranks may get fewer, or none."""
        return math.ceil(shape[0] / self._ranks.size)


class _ZeroLoss(nn.Module):
    """A loss of zero that depends on every parameter.

    FSDP2 reduces gradients only in the backward pass of the module that it wraps. This module's backward pass triggers
    that for the gradients that the micro-batches have accumulated, and adds nothing to them.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, zero: int) -> Tensor:
        # Zero is an argument because, on a GPU, FSDP2 in torch 2.11 fails on a call that has none.
        return zero * torch.stack([parameter.sum() for parameter in self.model.parameters()]).sum()


def choose_parallelism(model: nn.Module, ranks: Ranks, device: torch.device) -> Parallelism:
    """Return what `cluster.parallel` names. `auto` shards a draft that would fill more than half of any rank's GPU."""
    if not ranks.parallel:
        return Parallelism()
    if ranks.parallel == "auto":
        needed = BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in model.parameters())
        is_large = device.type == "cuda" and needed > torch.cuda.get_device_properties(device).total_memory / 2
        [sharded] = ranks.any(is_large)
    else:
        sharded = ranks.parallel == "fsdp"
    return FullySharded(ranks, device) if sharded else Replicated(ranks)
