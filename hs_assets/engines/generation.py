"""The interface of an engine that generates answers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol

from hs_assets.conversations.conversation import Message


@dataclass(frozen=True)
class GenerationRequest:
    """A prompt, and how to sample its answer."""

    prompt_ids: list[int]
    max_tokens: int
    stop_ids: list[int]
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    row_id: str = ""  # for error messages
    # For a server that applies the chat template itself.
    history: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Reply:
    """One answer, as tokens, as a message, or both."""

    cut: bool  # whether it was cut off by the length limit
    token_ids: list[int] | None = None  # including the token that ended the turn
    message: Message | None = None  # as a server gave it
    accepted: list[int] | None = None  # how many draft tokens were accepted, at each step that had a draft


@dataclass(frozen=True)
class GenerationOptions:
    """How an engine should work through its requests. It chooses whatever is None."""

    concurrency: int | None = None
    replicas: int | None = None
    float8: bool | None = None
    rows: int = 0  # the number of rows to answer. Replicas and float8 pay for their start only if there are many
    processes: int = 1  # the number of processes that each load an engine, and so share this machine's cores


class GenerationEngine(Protocol):
    """A loaded target, or a server, that answers many requests at once."""

    concurrency: int  # how many requests it should hold at once

    def submit(self, key: int, request: GenerationRequest) -> None:
        """Queue a request, whose reply will carry this key."""

    def collect(self) -> list[tuple[int, Reply]]:
        """Work for a while, and return the key and the reply of each request that finished, which may be none."""

    def close(self) -> None:
        """Free the device."""


def generate(
    engine: GenerationEngine, requests: Iterable[GenerationRequest], concurrency: int
) -> Iterable[tuple[int, Reply]]:
    """Yield each request's index and reply as it finishes, keeping `concurrency` of them in flight."""
    waiting = enumerate(requests)
    in_flight = 0
    while True:
        for key, request in islice(waiting, concurrency - in_flight):
            engine.submit(key, request)
            in_flight += 1
        if not in_flight:
            return
        finished = engine.collect()
        in_flight -= len(finished)
        yield from finished
