"""The one form that every chat file is brought into, and the account of rows that did not fit it."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel

Message = dict[str, Any]  # OpenAI's form: role and content; also reasoning_content, tool_calls, ...

EXAMPLES_PER_REASON = 3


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
        content = json.dumps([self.messages, self.tools], ensure_ascii=False)
        return hashlib.blake2b(content.encode(), digest_size=16).hexdigest()

    @property
    def id(self) -> str:
        return self.key if self.given_id is None else self.given_id

    @property
    def split(self) -> float:
        """A number in [0, 1) from the first user turn. The lowest form the validation split."""
        opening = next(message["content"] for message in self.messages if message["role"] == "user")
        return int.from_bytes(hashlib.blake2b(opening.strip().encode(), digest_size=6).digest()) / 2**48


class Unusable(Exception):
    """Drops one row. `reason` is one of a few fixed phrases, by which drops are counted."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason, self.detail = reason, detail


class Account(BaseModel):
    """read = kept + dropped."""

    read: int = 0
    dropped: dict[str, int] = {}
    examples: dict[str, list[str]] = {}

    @property
    def kept(self) -> int:
        return self.read - sum(self.dropped.values())

    def drop(self, reason: str, example: str) -> None:
        self._count(reason, 1, [example])

    def add(self, other: "Account") -> None:
        self.read += other.read
        for reason, count in other.dropped.items():
            self._count(reason, count, other.examples[reason])

    def explain(self) -> str:
        return "; ".join(f"{reason}: {n}, such as {self.examples[reason][0]}" for reason, n in self.dropped.items())

    def _count(self, reason: str, count: int, examples: list[str]) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + count
        self.examples[reason] = [*self.examples.get(reason, []), *examples][:EXAMPLES_PER_REASON]
