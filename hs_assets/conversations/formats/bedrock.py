"""Amazon Bedrock's Converse and ConverseStream."""

from hs_assets.conversations.conversation import NOT_A_CALL, InvalidRow, to_json
from hs_assets.conversations.formats.fields import Fields
from hs_assets.conversations.formats.responses import (
    FAILED,
    NOT_LOGGED,
    Response,
    append_text,
    checked,
    object_of,
    objects_of,
    unfinished_stream,
)

EVENTS = {"messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop"}


def is_response(body: Fields) -> bool:
    output = body.get("output")
    return isinstance(output, dict) and isinstance(output.get("message"), dict) and "stopReason" in body


def read_response(body: Fields) -> Response:
    return Response([checked(body)["output"]["message"]], continues_last_turn=True)


def is_event(event: Fields) -> bool:
    return not EVENTS.isdisjoint(event)


def join_events(events: list[Fields]) -> Fields:
    """Return the response that a stream's events add up to."""
    blocks: dict[str, Fields] = {}
    finished = False
    for event in events:
        if any(str(key).endswith("Exception") for key in checked(event)):
            raise InvalidRow(FAILED)
        finished |= bool(checked(object_of(event.get("messageStop"))))
        change = object_of(event.get("contentBlockStart") or event.get("contentBlockDelta"))
        delta = object_of(change.get("start") or change.get("delta"))
        if not delta:
            continue
        block = blocks.setdefault(str(change.get("contentBlockIndex")), {"type": "text"})
        append_text(block, "text", delta.get("text"))
        if reasoning := object_of(delta.get("reasoningContent")):
            block["type"] = "reasoning"
            append_text(block, "text", reasoning.get("text"))
        if call := object_of(delta.get("toolUse")):
            block["type"] = "tool_call"
            for key, name in (("id", "toolUseId"), ("name", "name"), ("input", "input")):
                append_text(block, key, call.get(name))
    if not finished:
        raise unfinished_stream("messageStop")
    return {"output": {"message": {"role": "assistant", "content": list(blocks.values())}}}


def refuse_log_without_text(objects: list[Fields]) -> None:
    """Raise InvalidRow if the objects of an invocation log hold embeddings, or only point to a large body."""
    for fields in objects:
        if fields.keys() & {"inputbodys3path", "outputbodys3path"}:
            raise InvalidRow(NOT_LOGGED, "its body is in a separate S3 object")
        if fields.keys() & {"embedding", "embeddings"}:
            raise InvalidRow(NOT_A_CALL)


def to_part(part: Fields) -> Fields | None:
    """Return one of Converse's blocks, which name no type, in the form that `messages` reads. Else return None."""
    if call := object_of(part.get("tooluse")):
        return {"type": "tool_call", "value": call | {"id": call.get("toolUseId")}}
    if result := object_of(part.get("toolresult")):
        found = objects_of(result.get("content"))
        blocks = [{"text": to_json(block["json"])} if "json" in block else block for block in found]
        content = [{"type": "text" if "text" in block else next(iter(block))} | block for block in blocks]
        return {"type": "tool_result", "call_id": result.get("toolUseId"), "content": content}
    if reasoning := object_of(part.get("reasoningcontent")):
        return {"type": "reasoning", "text": object_of(reasoning.get("reasoningText")).get("text")}
    if guarded := object_of(object_of(part.get("guardcontent")).get("text")):
        return {"type": "text", "text": guarded.get("text")}
    return {"type": "text"} if "cachepoint" in part else None
