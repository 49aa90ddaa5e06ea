"""Replays a function's kernels as one CUDA graph, so that the host does not launch each of them."""

from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraph:
    """A function of CUDA tensors whose shapes never change. Any other tensor that it uses must stay where it is.

    `torch.cuda.make_graphed_callables` would run the function for a warm-up, and so repeat its side effects.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._inputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Return the function's result. The first call runs it plainly, so that it compiles, and the next records."""
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in inputs]
            return self._function(*self._inputs)
        torch._foreach_copy_(self._inputs, inputs)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            # A loader's threads keep copying meanwhile. Their streams come from torch's pool of the usual priority.
            stream = torch.cuda.Stream(priority=-1)
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._output = self._function(*self._inputs)
        self._graph.replay()
        return self._output.clone()
