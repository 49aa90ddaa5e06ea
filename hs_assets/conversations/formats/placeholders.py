"""Refuse turns that a logger has blanked or shortened, or that NumPy has printed."""

import re

from hs_assets.conversations.conversation import MALFORMED, InvalidRow, Message
from hs_assets.conversations.formats.responses import NOT_LOGGED, TRUNCATED

_WORD = r"(?:redacted|masked|hidden|omitted|scrubbed|removed|filtered|truncated|not (?:logged|captured|recorded))"
PLACEHOLDER = re.compile(
    rf"\s*(?i:(?:[\[<(]+|__|\*\*\*)[\w -]{{0,30}}{_WORD}[\w :,.-]{{0,50}}(?:[\]>)]+|__|\*\*\*)|redacted[-_ ]by[-_ ]\w+"
    r"|(?-i:REDACTED)|\[object \w+\]|<[\w. <>]+ at 0x[0-9a-f]+>|<not serializable[^>]*>)\s*"
)
MAX_PLACEHOLDER = 200
SHORTENED = re.compile(r"(?:\.\.\.|…) ?[\[(<][\w ]{0,20}truncated[^\n]{0,40}[\])>]\Z|\[truncated\]\Z", re.IGNORECASE)
# pandas saves a Parquet file's lists to CSV so: turns without commas between them, or SQuAD's answers as arrays.
PRINTED_ARRAY = re.compile(r"\[\{'(?:role|content|from)': [^\n]*\}\n \{'|\{'(?:text|answer_start)': array\(")
GATEWAY_MARK = "litellm_truncated"  # it stands in the middle of any text


def refuse_blanked(messages: list[Message], is_logged: bool) -> None:
    """Raise InvalidRow if a turn is a placeholder, or was shortened. A tool's result may have been shown that way."""
    for message in messages:
        text = message["content"]
        if GATEWAY_MARK in text:
            raise InvalidRow(TRUNCATED, GATEWAY_MARK)
        if message["role"] == "tool":
            continue
        if text.endswith(("}]", ")}")) and PRINTED_ARRAY.match(text):
            raise InvalidRow(MALFORMED, "it is an array as NumPy prints it, so save the table as JSONL or Parquet")
        if len(text) < MAX_PLACEHOLDER and PLACEHOLDER.fullmatch(text):
            raise InvalidRow(NOT_LOGGED, f"the placeholder {text.strip():.40}")
        if is_logged and message["role"] == "assistant" and SHORTENED.search(text[-100:]):
            raise InvalidRow(TRUNCATED, "the answer ends in a note that says so")
