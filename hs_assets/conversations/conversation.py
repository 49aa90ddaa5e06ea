"""The one form into which every chat format is converted, and the statistics of the rows that were dropped."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from hs_assets.conversations.labels import clean_label

Message = dict[str, Any]  # OpenAI's form: role and content; also reasoning_content, tool_calls, ...

# Each row of a file comes with its place in the file. A row that cannot be parsed comes as an `InvalidRow`.
Rows = Iterator[tuple[str, Any]]

EXAMPLES_PER_REASON = 3
MAX_ROW_SIZE = 16 << 20  # characters of text, or bytes of Arrow data
MAX_DEPTH = 64

TOO_LARGE = "over 16 MiB"
TOO_DEEP = "nested too deeply"
MALFORMED = "malformed message"
NOT_TEXT = "content that is not text"
NOT_A_CALL = "not a model call"  # a span or a line that every log has, and which is therefore no sign of bad data

SERVED = "served"  # an answer's `tokenizer`, where a log gives its token ids and does not say whose they are

to_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(frozen=True)
class Conversation:
    given_id: str | None
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    input_ids: list[int] | None = None  # for a row that came tokenized, and has no messages
    loss_mask: list[int] | None = None
    category: str | None = None  # a label for reports, which is neither part of the key nor stored

    def __post_init__(self) -> None:
        if self.category:
            object.__setattr__(self, "category", clean_label(self.category))

    @cached_property
    def key(self) -> str:
        """Return the row's identity, a 128-bit hash of its content. Its id, file and position do not count."""
        parts = [self.messages, self.tools] if self.input_ids is None else [self.input_ids, self.loss_mask]
        # Keys are not sorted: templates print schemas and arguments in their order.
        return hashlib.blake2b(to_json(parts).encode(), digest_size=16).hexdigest()

    @property
    def id(self) -> str:
        """Return the id that the dataset gives the row, or else its key."""
        return self.key if self.given_id is None else self.given_id

    @property
    def split(self) -> float:
        """Return a hash in [0, 1) of the first prompt. The rows with the lowest values form the validation split."""
        if self.input_ids is None:
            prompt = next(message["content"] for message in self.messages if message["role"] == "user")
        else:
            start = self.loss_mask.index(1) if self.loss_mask and 1 in self.loss_mask else 0
            prompt = str(self.input_ids[:start] if start > 1 else self.input_ids)  # a BOS alone is no prompt
        return int.from_bytes(hashlib.blake2b(prompt.strip().encode(), digest_size=6).digest()) / 2**48


def has_answer(message: Message) -> bool:
    """Return whether the message is an assistant's, and holds text, a tool call, tokens or unfinished reasoning."""
    unfinished = message.get("cut") and message.get("reasoning_content")
    written = message["content"].strip() or message.get("tool_calls") or message.get("token_ids") or unfinished
    return message["role"] == "assistant" and bool(written)


def template_options_of(messages: list[Message]) -> dict[str, Any]:
    """Return the variables that a row gives to the chat template. They are stored with its first user turn."""
    return next((message.get("template_options", {}) for message in messages if message["role"] == "user"), {})


class TextLine(str):
    """A line of a text log that is not JSON."""


class InvalidRow(Exception):
    """Raised to drop one row. `reason` is one of a few fixed phrases, by which drops are counted."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason = reason
        self.detail = detail

    def at(self, place: str) -> str:
        """Return the row's place with the detail, to be shown as an example of the reason."""
        return f"{place} ({self.detail})" if self.detail else place


class DropStats(BaseModel):
    """Counts the rows that were read, and those that were dropped for each reason: read = kept + dropped."""

    read: int = 0
    dropped: dict[str, int] = {}
    examples: dict[str, list[str]] = {}
    unread_files: int = 0  # files that were skipped, whose rows cannot be counted
    unread_examples: list[str] = []

    @property
    def kept(self) -> int:
        return self.read - sum(self.dropped.values())

    def drop(self, reason: str, example: str) -> None:
        """Count one dropped row."""
        self._count(reason, 1, [_printable(example)])

    def skip_file(self, file: str) -> None:
        """Count a file that may hold rows, but is not read."""
        self._count_unread(1, [_printable(file)])

    def add(self, other: "DropStats") -> None:
        self.read += other.read
        self._count_unread(other.unread_files, other.unread_examples)
        for reason, count in other.dropped.items():
            self._count(reason, count, other.examples[reason])

    def explain(self) -> str:
        """Return each reason for dropping rows, with its count and an example."""
        return "; ".join(f"{reason}: {n}, such as {self.examples[reason][0]}" for reason, n in self.dropped.items())

    def explain_unread(self) -> str:
        """Return a sentence on the files that were not read, or nothing if there are none."""
        if not self.unread_files:
            return ""
        return (
            f"Files not read, since their format is not known or they belong to no split: {self.unread_files:,}, such "
            f"as {', '.join(self.unread_examples)}. If they hold rows, save them as JSONL, CSV or Parquet, or add "
            "them as a dataset of their own."
        )

    def _count_unread(self, count: int, examples: list[str]) -> None:
        self.unread_files += count
        self.unread_examples = [*self.unread_examples, *examples][:EXAMPLES_PER_REASON]

    def _count(self, reason: str, count: int, examples: list[str]) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + count
        self.examples[reason] = [*self.examples.get(reason, []), *examples][:EXAMPLES_PER_REASON]


def _printable(example: str) -> str:
    """Return an example without the bad bytes and control characters that it may quote."""
    return clean_label(example.encode(errors="replace").decode())
