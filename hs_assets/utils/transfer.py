"""Copies from an accelerator to the host that do not stall the accelerator."""

from typing import Any

import torch
from torch import Tensor


class Transfer:
    """Starts to copy tensors to the host, on a separate stream. Any thread may take the result."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self._copied = None  # the event that marks the end of the copy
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
        event_options = {"blocking": True} if device.type == "cuda" else {}  # or the waiting thread spins
        self._copied = stream.record_event(backend.Event(**event_options))

    def take(self) -> dict[str, Tensor]:
        """Wait for the copy, and hand over the tensors. It can be called once."""
        if self._copied:
            self._copied.synchronize()
        tensors = self._tensors
        self._tensors = {}
        return tensors

    def __reduce__(self) -> Any:
        """Pickle as the tensors themselves, so that another process receives a plain dict."""
        return dict, (self.take(),)
