"""The one form that every chat file is brought into, and the account of rows that did not fit it."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel

Message = dict[str, Any]  # OpenAI's form: role and content; also reasoning_content, tool_calls, ...

# Each row of a file comes with its place in it. One that cannot be parsed comes as its `Unusable`.
Rows = Iterator[tuple[str, Any]]

EXAMPLES_PER_REASON = 3
MAX_ROW_SIZE = 16 << 20  # characters of text, or bytes of Arrow data
MAX_DEPTH = 64

TOO_LARGE = "over 16 MiB"
TOO_DEEP = "nested too deeply"
MALFORMED = "malformed message"
NOT_TEXT = "content that is not text"

to_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(frozen=True)
class Conversation:
    given_id: str | None
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    input_ids: list[int] | None = None  # of a row that came tokenized, and has no messages
    loss_mask: list[int] | None = None
    category: str | None = None  # a label for reports: no part of the key, and not stored

    @cached_property
    def key(self) -> str:
        """The row's identity: 128 bits of its content, whatever its id, file or place."""
        parts = [self.messages, self.tools] if self.input_ids is None else [self.input_ids, self.loss_mask]
        # Keys are not sorted: templates print schemas and arguments in their order.
        return hashlib.blake2b(to_json(parts).encode(), digest_size=16).hexdigest()

    @property
    def id(self) -> str:
        return self.key if self.given_id is None else self.given_id

    @property
    def split(self) -> float:
        """A number in [0, 1) from the first user turn, or prompt tokens. The lowest form the validation split."""
        if self.input_ids is None:
            opening = next(message["content"] for message in self.messages if message["role"] == "user")
        else:
            start = self.loss_mask.index(1) if self.loss_mask and 1 in self.loss_mask else 0
            opening = str(self.input_ids[:start] if start > 1 else self.input_ids)  # a BOS alone is no prompt
        return int.from_bytes(hashlib.blake2b(opening.strip().encode(), digest_size=6).digest()) / 2**48


class Unusable(Exception):
    """Drops one row. `reason` is one of a few fixed phrases, by which drops are counted."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason, self.detail = reason, detail

    def at(self, place: str) -> str:
        """As an example of its reason."""
        return f"{place} ({self.detail})" if self.detail else place


class Account(BaseModel):
    """read = kept + dropped."""

    read: int = 0
    dropped: dict[str, int] = {}
    examples: dict[str, list[str]] = {}

    @property
    def kept(self) -> int:
        return self.read - sum(self.dropped.values())

    def drop(self, reason: str, example: str) -> None:
        self._count(reason, 1, [example.encode(errors="replace").decode()])  # it may quote a bad byte

    def add(self, other: "Account") -> None:
        self.read += other.read
        for reason, count in other.dropped.items():
            self._count(reason, count, other.examples[reason])

    def explain(self) -> str:
        return "; ".join(f"{reason}: {n}, such as {self.examples[reason][0]}" for reason, n in self.dropped.items())

    def _count(self, reason: str, count: int, examples: list[str]) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + count
        self.examples[reason] = [*self.examples.get(reason, []), *examples][:EXAMPLES_PER_REASON]
