"""Blank out the patterns that a dataset's `redact` lists."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from hs_assets.conversations.conversation import Conversation, InvalidRow, Message

BLANK = "[redacted]"
ONLY_TOKENS = "tokens cannot be redacted"
TOKEN_KEYS = ("token_ids", "prompt_token_ids")
# The words that give tools and calls their structure. A template could not print a row without them.
STRUCTURE = frozenset({"type", "function", "name", "arguments", "id", "description", "parameters"})
JSON_ESCAPE = re.compile(r'\\(?:u[0-9a-fA-F]{4}|[nrt/"\\])')


class Redactor:
    """Replaces each match of its regular expressions with BLANK."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns]

    def text(self, text: str) -> str:
        """Return the text without the matches. All are found first, so that blanking one cannot hide another."""
        spans = self._spans(text) + (self._escaped_spans(text) if "\\" in text else [])
        pieces = []
        position = 0
        for start, end in sorted(spans):
            if start >= position:
                pieces += [text[position:start], BLANK]
            position = max(position, end)
        return "".join([*pieces, text[position:]])

    def conversation(self, row: Conversation) -> Conversation:
        """Return the row without the matches and without token ids, which spell out text that cannot be searched."""
        if row.input_ids is not None:
            raise InvalidRow(ONLY_TOKENS, "log the text as well, or remove `redact`")
        is_id_clean = row.given_id is None or self.text(row.given_id) == row.given_id
        return replace(
            row,
            given_id=row.given_id if is_id_clean else None,
            messages=list(map(self._message, row.messages)),
            tools=self._value(row.tools),
            category=self._value(row.category),
        )

    def _spans(self, text: str) -> list[tuple[int, int]]:
        return [match.span() for pattern in self._patterns for match in pattern.finditer(text) if match[0]]

    def _escaped_spans(self, text: str) -> list[tuple[int, int]]:
        """Return the spans that match once JSON's escapes are decoded. A tool's result is often JSON."""
        places = []  # of each escape, in the decoded text
        shifts = [0]  # how much longer the text is after each
        for escape in JSON_ESCAPE.finditer(text):
            places.append(escape.start() - shifts[-1])
            shifts.append(shifts[-1] + len(escape[0]) - 1)
        spans = self._spans(JSON_ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), text))
        return [
            (start + shifts[bisect_left(places, start)], end + shifts[bisect_left(places, end)]) for start, end in spans
        ]

    def _message(self, message: Message) -> Message:
        redacted = {key: self._value(value) for key, value in message.items() if key not in TOKEN_KEYS}
        redacted["role"] = message["role"]
        if not redacted["content"].startswith(redacted.get("prefill", "")):  # a match runs on past the prefill
            redacted["prefill"] = ""
        return redacted

    def _value(self, value: Any) -> Any:
        """Return a JSON value without the matches in its texts, its keys and its numbers."""
        if isinstance(value, dict):
            return {self._value(key): self._value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._value, value))
        if value is None or isinstance(value, bool) or value in STRUCTURE:
            return value
        redacted = self.text(str(value))
        return value if redacted == str(value) else redacted
