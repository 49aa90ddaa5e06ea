"""Anthropic's Messages API. `messages` reads its content blocks."""

from hs_assets.conversations.formats.fields import Fields
from hs_assets.conversations.formats.responses import (
    Response,
    append_text,
    checked,
    object_of,
    unfinished_stream,
    with_texts_joined,
)

EVENTS = (
    *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
    *("message_delta", "message_stop"),
)


def is_response(body: Fields) -> bool:
    return body.get("role") == "assistant" and "content" in body and ("stop_reason" in body or "usage" in body)


def read_response(body: Fields) -> Response:
    blocks = checked(body)["content"]
    if isinstance(blocks, list) and all(isinstance(block, dict) for block in blocks):
        body = body | {"content": with_texts_joined(blocks)}
    return Response([body], continues_last_turn=isinstance(blocks, list))


def is_event(event: Fields) -> bool:
    return event.get("type") in EVENTS


def join_events(events: list[Fields]) -> Fields:
    """Return the message that a stream's events add up to."""
    blocks: dict[str, Fields] = {}
    finished = False
    for event in events:
        kind = checked(event).get("type")
        index = str(event.get("index"))
        delta = checked(object_of(event.get("delta")))
        if kind == "content_block_start":
            blocks[index] = dict(object_of(event.get("content_block")))
        elif kind == "content_block_delta":
            block = blocks.setdefault(index, {"type": "thinking" if "thinking" in delta else "text"})
            append_text(block, "text", delta.get("text"))
            append_text(block, "thinking", delta.get("thinking"))
            append_text(block, "arguments", delta.get("partial_json"))
        finished |= kind == "message_stop" or bool(delta.get("stop_reason"))
    if not finished:
        raise unfinished_stream("message_stop")
    return {"role": "assistant", "content": list(blocks.values())}
