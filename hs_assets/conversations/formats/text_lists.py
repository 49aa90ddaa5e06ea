"""Tell what a list of texts in an answer column is: a stream's chunks, several choices, or an answer in JSON."""

from itertools import pairwise
from typing import Any

from hs_assets.conversations.columnar import plain_name
from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats import columns, spans
from hs_assets.conversations.formats.answers import TEXT_KEYS
from hs_assets.conversations.formats.fields import decoded, first_of
from hs_assets.conversations.formats.logs import Call
from hs_assets.conversations.formats.responses import UNKNOWN_RESPONSE


def as_answer(answer: Any, column: str, call: Call, is_structured: bool) -> Any:
    """Return the text that a logged list of texts stands for. Any other value is returned as it is.

    Raises InvalidRow if the log does not show what the list is. `is_structured` says that the prompt was a list.
    """
    is_wrapped = call.is_logged and isinstance(answer, dict) and len(answer) == 1
    texts = first_of(answer, *TEXT_KEYS) if is_wrapped else answer
    if not isinstance(texts, list) or not texts or not all(isinstance(text, str) for text in texts):
        return answer
    if call.is_logged and any(fields.get("n") == len(texts) for fields in call.settings):
        return texts[0]
    if any(fields.get("stream") is True for fields in call.settings):
        return "".join(texts)
    is_one_answer = plain_name(column) in columns.LIST_IS_THE_ANSWER
    may_be_traced = call.is_logged or (is_one_answer and (is_structured or spans.is_telemetry(call.fields)))
    if may_be_traced and _are_chunks(texts):
        return "".join(texts)
    if not call.is_logged or call.asks_for_json or not (is_one_answer or is_wrapped):
        return answer
    if len(texts) > 1:
        raise InvalidRow(UNKNOWN_RESPONSE, "a list of texts that may be a stream's chunks, choices or parsed JSON")
    return texts[0]


def _are_chunks(texts: list[str]) -> bool:
    """Return whether the texts are cut as only a stream cuts them: at a space, or within a JSON value."""
    if all(text.startswith(" ") for text in texts):  # as each of several completions does
        return False
    if any(before.endswith(" ") or after.startswith(" ") for before, after in pairwise(texts)):
        return True
    return len(texts) > 1 and isinstance(decoded("".join(texts)), dict | list)
