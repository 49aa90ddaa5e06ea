"""How ranks hold a draft: each all of it, under DDP, or each some rows of every tensor, under FSDP2.

Nothing is sent while a rank works through its samples. So it may have none, or run out of memory and
begin again, and no other rank hangs. The gradients are averaged afterwards, once a step.
"""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hs_assets.training.distributed import Ranks

BYTES_PER_PARAMETER = 18  # the weight, its gradient, DDP's copy of that, the master and two moments


class Whole:
    """One rank, which holds everything."""

    sharded = False

    def wrap(self, model: nn.Module) -> None:
        """Call this once the model has its device and type."""

    def gather(self) -> None:
        """Make the model's parameters whole, before a step."""

    def reduce(self) -> None:
        """Average the ranks' gradients, after it."""

    def local(self, tensor: Tensor) -> Tensor:
        """What this rank holds of a parameter or a gradient."""
        return tensor

    def own(self, whole: Tensor) -> Tensor:
        return whole

    def whole(self, own: Tensor, shape: torch.Size) -> Tensor:
        return own.view(shape)

    def norm(self, own: Tensor) -> Tensor:
        """Of a tensor, from that of this rank's part."""
        return own


class Replicas(Whole):
    def wrap(self, model: nn.Module) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch 2.11 lacks the newer name of `broadcast_buffers`
            self._wrapped = nn.parallel.DistributedDataParallel(_Touch(model), broadcast_buffers=False, init_sync=False)

    def reduce(self) -> None:
        self._wrapped(0).backward()


class Shards(Whole):
    """The masters and the moments, which are most of the memory, are never whole."""

    sharded = True

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks, self._device = ranks, device

    def wrap(self, model: nn.Module) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self._device.type, (self._ranks.size,))
        self._wrapped: Any = fully_shard(_Touch(model), mesh=mesh, reshard_after_forward=False)

    def gather(self) -> None:
        self._wrapped.unshard()

    def reduce(self) -> None:
        self._wrapped(0).backward()

    def local(self, tensor: Any) -> Tensor:
        return tensor.to_local()

    def own(self, whole: Tensor) -> Tensor:
        rows = -(-len(whole) // self._ranks.size)  # as FSDP2 cuts it: the last ranks may get fewer, or none
        return whole[self._ranks.rank * rows :][:rows]

    def whole(self, own: Tensor, shape: torch.Size) -> Tensor:
        parts = own.new_empty(self._ranks.size, -(-shape[0] // self._ranks.size) * shape[1:].numel())
        dist.all_gather(list(parts), nn.functional.pad(own.flatten(), (0, parts.shape[1] - own.numel())))
        return parts.view(-1)[: shape.numel()].view(shape)

    def norm(self, own: Tensor) -> Tensor:
        return self._ranks.sum(own.square()).sqrt()


class _Touch(nn.Module):
    """Adds nothing to every gradient, so that the wrapper around it takes them all for ready."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, zero: int) -> Tensor:
        """On a GPU, torch 2.11's FSDP2 fails a call that has no argument."""
        return zero * torch.stack([parameter.sum() for parameter in self.model.parameters()]).sum()


def holding(model: nn.Module, ranks: Ranks, device: torch.device) -> Whole:
    if not ranks.parallel:
        return Whole()
    needed = BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in model.parameters())
    large = device.type == "cuda" and needed > torch.cuda.get_device_properties(device).total_memory / 2
    sharded = ranks.any(large)[0] if ranks.parallel == "auto" else ranks.parallel == "fsdp"
    return Shards(ranks, device) if sharded else Replicas()
