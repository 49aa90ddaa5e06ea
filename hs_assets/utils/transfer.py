"""Copies from an accelerator that do not hold it up."""

from typing import Any

import torch
from torch import Tensor


class Transfer:
    """Tensors on their way to the host, on a stream of their own. Any thread may take them."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors, self._copied = tensors, None
        device = next(iter(tensors.values())).device
        if device.type == "cpu":
            return
        backend = torch.get_device_module(device)
        if not hasattr(backend, "Stream"):
            self._tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
            return
        stream = backend.Stream(device)
        stream.wait_stream(backend.current_stream(device))
        with backend.stream(stream):
            self._tensors = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        for tensor in tensors.values():
            tensor.record_stream(stream)
        sleep = {"blocking": True} if device.type == "cuda" else {}  # or the waiting thread spins
        self._copied = stream.record_event(backend.Event(**sleep))

    def take(self) -> dict[str, Tensor]:
        if self._copied:
            self._copied.synchronize()
        tensors, self._tensors = self._tensors, {}
        return tensors

    def __reduce__(self) -> Any:
        """Sent to another process, it arrives as the tensors themselves."""
        return dict, (self.take(),)
