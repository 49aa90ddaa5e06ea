"""OpenAI's Responses API. `messages` reads its items, which are turns."""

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
    return Response(objects_of(body.get("output")), {key: body[key] for key in REPEATED if body.get(key)})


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
            deltas = [str(event.get("delta")) for event in events if event.get("type") == "response.output_text.delta"]
            output = body.get("output") or items or [{"role": "assistant", "content": "".join(deltas)}]
            return {"status": event["type"].removeprefix("response.")} | body | {"output": output}
    raise unfinished_stream("response.completed")
