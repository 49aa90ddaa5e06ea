"""Gemini's generateContent. Its REST API writes names in camel case, and its Python SDK with underscores."""

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields, fields_of, first_of
from hs_assets.conversations.formats.responses import (
    CUT_OFF,
    FAILED,
    SERVER_TOOL,
    Response,
    checked,
    first_object,
    object_of,
    objects_of,
    unfinished_stream,
    with_texts_joined,
)

FINISH = {"finishReason", "finish_reason"}
STOP = 1  # where a finish reason is logged as the number that protobuf gives it
METADATA = {"usageMetadata", "usage_metadata", "promptFeedback", "prompt_feedback"}


def is_response(body: Fields) -> bool:
    candidate = first_object(body.get("candidates"))
    content = candidate.get("content")
    if isinstance(content, dict) and "parts" in content:
        return True
    return (
        bool(candidate.keys() & FINISH)
        or "promptFeedback" in body
        or ("candidates" in body and not METADATA.isdisjoint(body))
    )


def read_response(body: Fields) -> Response:
    candidate = checked(first_object(checked(body).get("candidates")))
    if not candidate:
        raise InvalidRow(FAILED, "its prompt was blocked")
    _refuse_unusable(candidate)
    return Response([{"role": "model", "parts": with_texts_joined(_parts(candidate))}])


is_event = is_response  # each event of a stream is a response with the newest parts


def join_events(events: list[Fields]) -> Fields:
    """Return the response that a stream's events add up to. Of several candidates, the first is kept."""
    parts: list[Fields] = []
    finished = False
    for event in events:
        for candidate in objects_of(checked(event).get("candidates")):
            if candidate.get("index"):
                continue
            finished |= any(checked(candidate).get(name) for name in FINISH)
            _refuse_unusable(candidate)
            parts += [part for part in _parts(candidate) if part.get("text") != ""]
    if not finished:
        raise unfinished_stream("finishReason")
    return {"candidates": [{"content": {"parts": parts}}]}


def to_part(part: Fields) -> Fields | None:
    """Return one of Gemini's parts, which name no type, in the form that `messages` reads. Else return None."""
    if call := first_of(part, "functioncall", "function_call"):
        return {"type": "tool_call", "value": call}
    if found := first_of(part, "functionresponse", "function_response"):
        result = object_of(found)
        named = fields_of({"name": result.get("name"), "call_id": result.get("id")})
        return named | {"type": "tool_result", "content": result.get("response")}
    if part.keys() & {"executablecode", "executable_code", "codeexecutionresult", "code_execution_result"}:
        raise InvalidRow(SERVER_TOOL, "codeExecution")
    if part.get("thought") is True or ("text" not in part and part.keys() & {"thoughtsignature", "thought_signature"}):
        return {"type": "reasoning", "text": part.get("text")}
    return None


def _parts(candidate: Fields) -> list[Fields]:
    return objects_of(object_of(candidate.get("content")).get("parts"))


def _refuse_unusable(candidate: Fields) -> None:
    reason = candidate.get("finishReason") or candidate.get("finish_reason")
    if isinstance(reason, int) and reason != STOP:
        raise InvalidRow(CUT_OFF, f"finishReason: {reason}")
    if candidate.get("groundingMetadata") or candidate.get("grounding_metadata"):
        raise InvalidRow(SERVER_TOOL, "grounding")
