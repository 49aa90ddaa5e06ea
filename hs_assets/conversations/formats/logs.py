"""Convert requests and responses as an OpenAI-compatible server, or a proxy in front of it, logs them."""

from typing import Any

from hs_assets.conversations.conversation import MALFORMED, InvalidRow
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, first_of
from hs_assets.conversations.formats.messages import is_turn

REQUESTS = ("request", "request_body", "req", "body", "payload", "input")
RESPONSES = ("response_body", "res", "resp", "result")
FAILED = "failed request"


def unwrap_request(row: Fields) -> Fields | None:
    """Return the row with its request's fields as columns, or None if it holds no request."""
    for name in REQUESTS:
        request = _body(row[name]) if name in row else None
        if not isinstance(request, dict):
            continue
        if "messages" in request or (request.keys() & {"prompt", "input"} and (name != "input" or "model" in request)):
            _refuse_failure(row)
            renamed = {"system": request.get("instructions"), "response": first_of(row, *RESPONSES)}
            wanted = {key: request.get(key) for key in ("messages", "prompt", "input", "tools", "functions", "system")}
            outer = {key: value for key, value in row.items() if key not in (name, "user", "prompt", "messages")}
            return fields_of(renamed) | outer | fields_of(wanted)
    return None


def answer_turns(response: Any) -> list[Any] | None:
    """Return the turns in a whole or streamed response, or None if the value is not a response."""
    if isinstance(response, str) and response.startswith("data: {"):  # server-sent events
        response = [decoded(line.removeprefix("data:")) for line in response.split("\n") if line.startswith("data: {")]
    body = _body(response)
    if isinstance(body, list) and body and all(isinstance(item, dict) for item in body):
        if "choices" in body[0]:
            return [_join_stream(body)]
        if body[0].keys() & {"message", "finish_reason"} and not is_turn(body[0]):
            body = {"choices": body}
    if not isinstance(body, dict):
        return body if isinstance(body, list) and body and is_turn(body[0]) else None
    if isinstance(response, dict):
        _refuse_failure(response)
        _refuse_failure(body)
    elif isinstance(body.get("error"), dict) and len(body) == 1:  # other JSON text may be an answer about an error
        _refuse_failure(body)
    return _turns_in_body(body)


def _turns_in_body(body: Fields) -> list[Any] | None:
    if choice := _first_choice(body):
        return [{"role": "assistant", **_require_object(choice.get("message") or {"content": choice.get("text")})}]
    _refuse_cut(body)
    if isinstance(body.get("output"), list) and body["output"] and is_turn(body["output"][0]):
        return list(body["output"])
    return next(([turn] for turn in (body, body.get("message")) if is_turn(turn)), None)


def _body(value: Any) -> Any:
    """Return the decoded body of a request or response, which may be logged with an envelope around it."""
    value = decoded(value)
    return decoded(value["body"]) if isinstance(value, dict) and value.get("body") else value


def _first_choice(body: Fields) -> Fields:
    choices = body.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    _refuse_cut(choice)
    return choice


def _join_stream(events: list[Fields]) -> Fields:
    """Return the assistant's turn that the events of a streamed response add up to."""
    texts: dict[str, list[str]] = {}
    calls: dict[str, Fields] = {}
    finished = False
    for event in events:
        _refuse_failure(event)
        choice = _first_choice(event)
        if choice.get("index"):  # only the first of several choices is kept
            continue
        finished |= bool(choice.get("finish_reason"))
        delta = _require_object(choice.get("delta") or {"content": choice.get("text")})
        for key in ("content", "reasoning_content", "reasoning"):
            texts.setdefault(key, []).append(str(delta.get(key) or ""))
        pieces = delta.get("tool_calls") or []
        for piece in map(_require_object, pieces if isinstance(pieces, list) else [pieces]):
            call = calls.setdefault(str(piece.get("index")), {"id": piece.get("id"), "name": "", "arguments": ""})
            for key in ("name", "arguments"):
                call[key] += str(_require_object(piece.get("function") or {}).get(key) or "")
    if not finished:
        raise InvalidRow("answer cut off", "its stream has no finish_reason")
    return {"role": "assistant", "tool_calls": list(calls.values())} | {key: "".join(texts[key]) for key in texts}


def _require_object(value: Any) -> Fields:
    if not isinstance(value, dict):
        raise InvalidRow(MALFORMED, "the response is not in OpenAI's form")
    return value


def _refuse_failure(record: Fields) -> None:
    status = str(record.get("status_code") or record.get("status"))
    if record.get("error") or record.get("object") == "error" or (len(status) == 3 and status[0] in "45"):
        raise InvalidRow(FAILED)


def _refuse_cut(record: Fields) -> None:
    """Raise InvalidRow for an answer that was cut off. A template would add an end of turn that was never written."""
    for name in ("finish_reason", "stop_reason", "done_reason", "status"):
        if record.get(name) in ("length", "max_tokens", "incomplete", "content_filter", "abort"):
            raise InvalidRow("answer cut off", f"{name}: {record[name]}")
