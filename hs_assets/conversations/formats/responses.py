"""What every wire format's response is read into, and the checks that they share."""

import re
from dataclasses import dataclass, field
from typing import Any

from hs_assets.conversations.conversation import MALFORMED, InvalidRow
from hs_assets.conversations.formats.fields import Fields, fields_of

FAILED = "failed request"
CUT_OFF = "answer cut off"
MISSING_HISTORY = "history not in the log"
NOT_LOGGED = "content not logged"
TRUNCATED = "truncated by the logger"
SERVER_TOOL = "server-side tool"
NO_REQUEST = "response without its request"
UNKNOWN_RESPONSE = "unknown response format"

FINISH_NAMES = (
    *("finish_reason", "finish_reasons", "finishreason", "finish_details"),
    *("stop_reason", "stopreason", "done_reason", "completionreason", "stop_type"),
)
UNFINISHED = {
    *("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded", "incomplete"),
    *("content_filter", "content_filtered", "guardrail_intervened", "refusal", "abort", "error", "repetition", "limit"),
    *("safety", "recitation", "blocklist", "prohibited_content", "spii", "malformed_function_call", "pause_turn"),
    *("other", "language", "unexpected_tool_call", "too_many_tool_calls", "insufficient_system_resource", "sensitive"),
    *("max_length", "aborted", "cancelled", "canceled", "timeout", "network_error", "error_limit", "error_toxic"),
}
STATUS_NAMES = (
    *("status_code", "statuscode", "status", "http_status", "http_status_code"),
    *("response_status", "response_status_code", "response_code", "upstream_status"),
)
ERROR_STATUS = re.compile(r"[45]\d\d\b")


@dataclass
class Response:
    """What a model answered to one request."""

    turns: list[Any]  # in any form that `to_messages` reads
    settings: Fields = field(default_factory=dict)  # what the response repeats of its request, such as the tools
    prompt_ids: Any = None
    answer_ids: Any = None
    continues_last_turn: bool = False  # whether the API takes a request's final assistant turn as a prefill


def refuse_cut(fields: Fields) -> None:
    """Raise InvalidRow if a finish reason says that the answer was cut off. Its end of turn was never written."""
    if fields.get("status") in ("truncated", "aborted"):  # as trainers mark a rollout
        raise InvalidRow(CUT_OFF, f"status: {fields['status']}")
    if fields.get("amazon_bedrock_guardrailaction") == "INTERVENED":  # the text is then the guardrail's
        raise InvalidRow(CUT_OFF, "a guardrail intervened")
    for name in filter(fields.__contains__, FINISH_NAMES):
        reason = fields[name][0] if isinstance(fields[name], list) else fields[name]
        if isinstance(reason, dict):
            reason = reason.get("type") or reason.get("reason")
        if str(reason).lower().replace("-", "_").removeprefix("finishreason.") in UNFINISHED:
            raise InvalidRow(CUT_OFF, f"{name}: {reason}")


def refuse_failure(fields: Fields) -> None:
    """Raise InvalidRow if the record holds an error, or an HTTP status that stands for one."""
    if fields.get("error") or fields.get("exception") or fields.get("object") == "error":
        raise InvalidRow(FAILED)
    refuse_error_status(fields)


def refuse_error_status(fields: Fields) -> None:
    """Raise InvalidRow if the record has an HTTP status of 400 or more, or says that an error ended it."""
    for name in fields.keys() & STATUS_NAMES:
        if ERROR_STATUS.match(str(fields[name])):
            raise InvalidRow(FAILED)
    if fields.get("success") is False and fields.get("error"):
        raise InvalidRow(FAILED)


def checked(record: Any) -> Fields:
    """Return a response, a choice or an event, unless it says that the call failed or was cut off."""
    fields = fields_of(object_of(record))
    refuse_failure(fields)
    refuse_cut(fields)
    return record


def object_of(value: Any) -> Fields:
    """Return a part of a response that must be an object. A missing one is empty."""
    if not isinstance(value or {}, dict):
        raise InvalidRow(MALFORMED, "the response does not follow its API's format")
    return value or {}


def objects_of(value: Any) -> list[Fields]:
    """Return a part of a response that must be a list of objects. A missing one is empty."""
    return [object_of(item) for item in (value if isinstance(value, list) else [value]) if item]


def first_object(value: Any) -> Fields:
    """Return the first item of a list if it is an object, and else an empty one."""
    return value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}


def append_text(target: Fields, key: str, text: Any) -> None:
    """Add a stream's delta to the text under this key."""
    if text:
        previous = str(target.pop(key, None) or "")  # with no other reference left, Python extends it in place
        previous += str(text)
        target[key] = previous


def with_texts_joined(parts: list[Fields]) -> list[Fields]:
    """Return a response's parts with adjacent texts as one. An API cuts an answer anywhere, as around a citation."""
    joined: list[Fields] = []
    previous = None
    for part in parts:
        kind = (part.get("type"), bool(part.get("thought"))) if isinstance(part.get("text"), str) else None
        if kind and kind == previous:
            append_text(joined[-1], "text", part["text"])
        else:
            joined.append(dict(part))
        previous = kind
    return joined


def unfinished_stream(last_event: str) -> InvalidRow:
    return InvalidRow(CUT_OFF, f"its stream has no {last_event}")
