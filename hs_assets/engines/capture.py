"""The interface of an engine that captures hidden states."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from hs_assets.engines.capture_check import CaptureCheck
from hs_assets.utils.memory import free_memory


@dataclass(frozen=True)
class CaptureRequest:
    """One batch of samples, each an array of token ids."""

    samples: Sequence[np.ndarray]
    ids: Sequence[str] = ()  # the id of each sample's conversation, where they have any
    probed: Sequence[int] = ()  # the indices of the samples that the capture check will look at


@dataclass(frozen=True)
class CaptureResult:
    """The hidden states of one batch."""

    states: Tensor  # [tokens, layers + 1, hidden], for the samples concatenated
    # For each probed sample, the log-probabilities of the likeliest next tokens, if the engine computes them.
    logprobs: dict[int, dict[int, float]] = field(default_factory=dict)


class CaptureEngine(Protocol):
    """A loaded target that turns batches of tokens into hidden states."""

    name: str  # recorded in the manifest of each chunk
    batch_tokens: int  # the largest batch that it wants
    token_bytes: int  # the size of one token's states, if it computes ahead of its reader and holds them; else 0
    check: CaptureCheck | None

    def stream(self, requests: Iterable[CaptureRequest], held_tokens: int) -> Generator[CaptureResult, None, None]:
        """Yield a result for each request, in order. It may read ahead, and hold the states of `held_tokens` tokens."""

    def close(self) -> None:
        """Free the device. Dropping the engine does so too."""


class Forward(Protocol):
    """A forward pass that returns hidden states. `SynchronousEngine` makes an engine of it."""

    batch_tokens: int

    def __call__(self, samples: Sequence[np.ndarray]) -> Tensor:
        """Return [tokens, layers + 1, hidden] for the samples concatenated. It need not wait for the device."""


class SynchronousEngine:
    """A capture engine that runs one batch at a time, and never reads ahead."""

    token_bytes = 0

    def __init__(self, name: str, forward: Forward, check: CaptureCheck | None) -> None:
        self.name = name
        self.forward = forward
        self.check = check
        self.batch_tokens = forward.batch_tokens

    def stream(self, requests: Iterable[CaptureRequest], held_tokens: int) -> Generator[CaptureResult, None, None]:
        for request in requests:
            yield CaptureResult(self.forward(request.samples))

    def close(self) -> None:
        vars(self).pop("forward", None)
        free_memory()


def capture_batch(engine: CaptureEngine, samples: Sequence[np.ndarray]) -> Tensor:
    """Return the states of one batch, as the engine gives them."""
    (result,) = engine.stream([CaptureRequest(samples)], 0)
    return result.states
