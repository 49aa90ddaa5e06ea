"""OpenAI's Responses API. `messages` reads its items, which are turns."""

from itertools import groupby

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields
from hs_assets.conversations.formats.responses import (
    CUT_OFF,
    FAILED,
    Response,
    checked,
    first_object,
    object_of,
    objects_of,
    unfinished_stream,
)

ITEMS = ("message", "reasoning", "function_call", "custom_tool_call")
LAST_EVENTS = ("response.completed", "response.done", "response.incomplete", "response.failed")
REPEATED = ("instructions", "tools", "reasoning", "previous_response_id", "conversation")


def is_response(body: Fields) -> bool:
    if body.get("object") == "response":
        return True
    return first_object(body.get("output")).get("type") in ITEMS and "status" in body and "input" not in body


def read_response(body: Fields) -> Response:
    status = checked(body).get("status")
    if status == "failed":
        raise InvalidRow(FAILED)
    if status in ("incomplete", "cancelled", "in_progress", "queued"):
        raise InvalidRow(CUT_OFF, f"status: {status}")
    items = [{"type": "message"} | item if "role" in item else item for item in objects_of(body.get("output"))]
    return Response(items, {key: body[key] for key in REPEATED if body.get(key)})


def is_event(event: Fields) -> bool:
    return str(event.get("type")).startswith("response.")


def join_events(events: list[Fields]) -> Fields:
    """Return the response in a stream's last event. Where that leaves out the items, earlier events give them."""
    items = [checked(event).get("item") for event in events if event.get("type") == "response.output_item.done"]
    for event in reversed(events):
        if event.get("type") == "error":
            raise InvalidRow(FAILED)
        if event.get("type") in LAST_EVENTS:
            body = object_of(event.get("response"))
            output = body.get("output") or items or _messages_in_deltas(events)
            return {"status": event["type"].removeprefix("response.")} | body | {"output": output}
    raise unfinished_stream("response.completed")


def _messages_in_deltas(events: list[Fields]) -> list[Fields]:
    """Return a message for each item whose text the events stream."""
    deltas = (event for event in events if event.get("type") == "response.output_text.delta")
    items = groupby(deltas, lambda event: event.get("output_index"))
    return [{"role": "assistant", "content": "".join(str(event.get("delta")) for event in item)} for _, item in items]
