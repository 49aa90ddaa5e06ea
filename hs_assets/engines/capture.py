"""What `capture` asks of an engine."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from hs_assets.engines.capture_check import CaptureCheck
from hs_assets.utils.memory import free_memory


@dataclass(frozen=True)
class CaptureRequest:
    samples: Sequence[np.ndarray]
    ids: Sequence[str] = ()  # of their conversations, where they have any
    probed: Sequence[int] = ()  # the samples that the capture check will look at


@dataclass(frozen=True)
class CaptureResult:
    states: Tensor  # [tokens, layers + 1, hidden], for the samples laid end to end
    logprobs: dict[int, dict[int, float]] = field(default_factory=dict)  # by probed sample, if the engine has its own


@runtime_checkable
class CaptureEngine(Protocol):
    name: str
    batch_tokens: int
    token_bytes: int  # of the states that it holds ahead of its reader. 0 if it holds none
    check: CaptureCheck | None

    def stream(self, requests: Iterable[CaptureRequest], held_tokens: int) -> Generator[CaptureResult, None, None]:
        """A result for each request, in order. It may read ahead, and hold the states of `held_tokens` tokens."""

    def close(self) -> None:
        """Free the device. Dropping the engine does so too."""


class Forward(Protocol):
    batch_tokens: int

    def __call__(self, samples: Sequence[np.ndarray]) -> Tensor:
        """[tokens, layers + 1, hidden] for the samples laid end to end. It need not wait for the device."""


class SynchronousEngine:
    """An engine that runs one batch at a time."""

    name = "torch"
    token_bytes = 0

    def __init__(self, forward: Forward, check: CaptureCheck | None = None) -> None:
        self.forward, self.check = forward, check
        self.batch_tokens = forward.batch_tokens

    def stream(self, requests: Iterable[CaptureRequest], held_tokens: int) -> Generator[CaptureResult, None, None]:
        for request in requests:
            yield CaptureResult(self.forward(request.samples))

    def close(self) -> None:
        vars(self).pop("forward", None)
        free_memory()


def capture_batch(engine: CaptureEngine, samples: Sequence[np.ndarray]) -> Tensor:
    """One batch, unencoded."""
    (result,) = engine.stream([CaptureRequest(samples)], 0)
    return result.states
