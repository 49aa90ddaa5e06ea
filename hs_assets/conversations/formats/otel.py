"""OpenTelemetry: OTLP's encoding of attributes, the GenAI conventions, and OpenInference's and the AI SDK's names."""

from typing import Any

from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, first_of, unflattened
from hs_assets.conversations.formats.responses import first_object, objects_of

NAMESPACES = ("gen_ai", "llm", "ai")
# Where each namespace has a part of a call, with the newest convention first.
PLACES = {
    "messages": ("input.messages", "input_messages", "prompt.messages", "prompt", "prompts"),
    "system": ("system_instructions",),
    "tools": ("tool.definitions", "tools", "prompt.tools", "request.tools", "request.functions"),
    "answer": ("output.messages", "output_messages", "completion", "completions"),
}
MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
CHOICE_EVENT = "gen_ai.choice"
WRAPPERS = ("message", "message_content", "tool_call", "tool", "json_schema")  # OpenInference puts these around items
SCALARS = ("stringValue", "boolValue", "doubleValue", "intValue", "bytesValue")


def is_attribute_list(value: Any) -> bool:
    return {"key", "value"} <= first_object(value).keys()


def from_otlp(value: Any) -> Any:
    """Return a list of attributes as an object, or one of OTLP's typed values as a plain one."""
    if is_attribute_list(value):
        return {str(item.get("key")): from_otlp(item.get("value")) for item in value if isinstance(item, dict)}
    if not isinstance(value, dict) or len(value) != 1:
        return value
    [(kind, inner)] = value.items()
    if kind == "kvlistValue" and isinstance(inner, dict):
        return from_otlp(inner.get("values")) or {}
    if kind == "arrayValue" and isinstance(inner, dict) and isinstance(inner.get("values", []), list):
        return [from_otlp(item) for item in inner.get("values", [])]
    if kind == "intValue" and str(inner).removeprefix("-").isdecimal():  # JSON holds 64 bits only as text
        return int(inner)
    return inner if kind in SCALARS else value


def message_event(record: Any) -> tuple[str, Fields] | None:
    """Return a span's id and its event, if the record is a log record that holds one message of that span's call."""
    if not isinstance(record, dict) or "body" not in record:
        return None
    attributes = record.get("attributes")
    name = first_of(fields_of(record), "eventname", "event_name") or (
        attributes.get("event.name") if isinstance(attributes, dict) else None
    )
    span_id = record.get("spanId") or record.get("span_id")
    if not span_id or name not in (*MESSAGE_EVENTS, CHOICE_EVENT):
        return None
    return str(span_id), {"name": name, "attributes": decoded(from_otlp(record["body"]))}


def event_attributes(events: Any) -> Fields:
    """Return what a span's events say of its call, as the attributes that the newest convention has for it."""
    attributes: Fields = {}
    for event in events if isinstance(events, list) else ():
        if not isinstance(event, dict):
            continue
        name = str(event.get("name") or event.get("event.name"))
        found = from_otlp(event.get("attributes")) or event
        if not name.startswith("gen_ai.") or not isinstance(found, dict):
            continue
        body = decoded(found.get("gen_ai.event.content", found))
        if name in MESSAGE_EVENTS and isinstance(body, dict):
            parts = decoded(body.get("content"))
            is_parts = first_object(parts).keys() & {"text", "toolUse", "toolResult", "reasoningContent"}
            turn = {"content": parts if is_parts else body.get("content"), "tool_calls": body.get("tool_calls")}
            turn["tool_call_id"] = body.get("id")
            attributes.setdefault("gen_ai.prompt.messages", []).append(turn | {"role": MESSAGE_EVENTS[name]})
        elif name == CHOICE_EVENT and isinstance(body, dict):
            message = decoded(body.get("message"))
            turn = message if isinstance(message, dict) else {"content": message}
            choice = turn | {"role": "assistant", "finish_reason": body.get("finish_reason")}
            attributes.setdefault("gen_ai.output.messages", [choice])
        else:
            attributes |= {key: value for key, value in found.items() if key != "gen_ai.prompt.messages"}
    return attributes


def to_call(namespace: Fields) -> Fields | None:
    """Return the attributes of one namespace as a request and its answer, or None if they hold no prompt."""
    found = {part: _first_at(namespace, places) for part, places in PLACES.items()}
    if found["messages"] is None or (isinstance(found["messages"], dict) and "messages" not in found["messages"]):
        return None
    request = found["messages"]
    if not isinstance(request, dict):
        is_text = '"role"' not in request if isinstance(request, str) else not first_object(request)
        request = {"prompt": request} if is_text else {"messages": _items(request)}
    request = fields_of({"system": found["system"], "tools": _items(found["tools"])}) | request
    answer = _items(found["answer"])
    response = namespace.get("response")
    parameters = first_of(namespace, "invocation_parameters", "request")
    if first_object(answer):
        answer = [_one_answer([item for item in answer if isinstance(item, dict)], decoded(parameters))]
    elif answer is None and isinstance(response, dict):
        answer = [{"role": "assistant", "content": response.get("text"), "tool_calls": response.get("toolCalls")}]
        answer[0]["reasoning"] = response.get("reasoning")
    settings = {"parameters": parameters, "outcome": response}
    return {"request": request, "output": answer} | settings


def to_part(part: Fields) -> Fields | None:
    """Return a tool's result in the form that `messages` reads, or None for any other part."""
    if part.get("type") == "tool_call_response":
        return {"type": "tool_result", "call_id": part.get("id"), "content": first_of(part, "response", "result")}
    if part.get("type") == "tool-result":
        output = first_of(part, "output", "result")
        content = output["value"] if isinstance(output, dict) and output.keys() == {"type", "value"} else output
        return {"type": "tool_result", "call_id": part.get("toolcallid"), "content": content}
    return None


def _one_answer(items: list[Fields], parameters: Any) -> Fields:
    """Return the first choice. A tracer may list its reasoning, its text and each of its calls as messages."""
    thoughts = [item for item in items if item.get("role") == "thinking"]
    first, *others = [item for item in items if item not in thoughts] or [{}]
    answer = {"role": "assistant"} | first
    if thoughts:
        answer["reasoning"] = [item.get("content") or "" for item in thoughts]
    has_choices = isinstance(parameters, dict) and parameters.get("n") not in (None, 1)
    for item in () if has_choices else others:
        if "finish_reason" not in item and isinstance(calls := item.get("tool_calls"), list):
            answer["tool_calls"] = [*objects_of(answer.get("tool_calls")), *calls]
    return answer


def _first_at(namespace: Fields, places: tuple[str, ...]) -> Any:
    for place in places:
        value: Any = namespace
        for step in place.split("."):
            value = decoded(value.get(step)) if isinstance(value, dict) else None
        if value:
            return value
    return None


def _is_parts(value: Any) -> bool:
    """Return whether the value is a list of content parts, each of which has its payload under its type's name."""
    part = first_object(value)
    return part.get("type") in ("text", "image_url", "thinking") and part["type"] in part


def _items(value: Any) -> Any:
    """Return messages or tools without OpenInference's wrappers."""
    if not isinstance(value, list):
        return value
    items = []
    for item in value:
        item = unflattened(item) if isinstance(item, dict) else item
        while isinstance(item, dict) and len(item) == 1 and next(iter(item)) in WRAPPERS:
            item = decoded(next(iter(item.values())))
        if isinstance(item, dict):
            if "contents" in item:
                item = {"content": _items(item["contents"])} | item
            elif item.get("role") != "tool" and _is_parts(parts := decoded(item.get("content"))):
                item = item | {"content": parts}  # an attribute can hold them only as JSON
            if "tool_calls" in item:
                item = item | {"tool_calls": _items(item["tool_calls"])}
        items.append(item)
    return items
