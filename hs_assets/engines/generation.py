"""What is asked of whatever runs the target."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol

from hs_assets.conversations.conversation import Message


@dataclass(frozen=True)
class GenerationRequest:
    prompt_ids: list[int]
    max_tokens: int
    stop_ids: list[int]
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    # For messages, and for a server that applies the chat template itself.
    row_id: str = ""
    history: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Reply:
    cut: bool  # off by length
    token_ids: list[int] | None = None  # through the token that ended the turn
    message: Message | None = None  # as a server gave it
    accepted: list[int] | None = None  # drafted tokens, at each step that had a draft


class GenerationEngine(Protocol):
    concurrency: int  # how many requests it should hold at once

    def submit(self, key: int, request: GenerationRequest) -> None: ...

    def collect(self) -> list[tuple[int, Reply]]:
        """Work for a while, and return the requests that finished, which may be none."""


def generate(
    backend: GenerationEngine, requests: Iterable[GenerationRequest], concurrency: int
) -> Iterable[tuple[int, Reply]]:
    """Each request's number and reply as it finishes, with `width` of them in flight."""
    waiting, flying = enumerate(requests), 0
    while True:
        for key, request in islice(waiting, concurrency - flying):
            backend.submit(key, request)
            flying += 1
        if not flying:
            return
        finished = backend.collect()
        flying -= len(finished)
        yield from finished
