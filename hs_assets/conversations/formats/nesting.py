"""List the objects that are nested in a row, and recognise the responses among them."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from hs_assets.conversations.formats import (
    anthropic,
    bedrock,
    gemini,
    langchain,
    openai_chat,
    openai_responses,
    otel,
    sglang,
    vllm,
)
from hs_assets.conversations.formats.envelopes import STRUCTURED, events_in, opened
from hs_assets.conversations.formats.fields import Fields, fields_of, unflattened
from hs_assets.conversations.formats.messages import is_turn
from hs_assets.conversations.formats.responses import Response

# Each format has `is_response` and `read_response`. One that streams also has `is_event` and `join_events`.
STREAMED_FORMATS: tuple[ModuleType, ...] = (openai_chat, openai_responses, anthropic, gemini, bedrock, sglang)
FORMATS = (*STREAMED_FORMATS, vllm, langchain)

# What lies under these names is the content of a conversation, or a list of numbers, and is not searched.
CONTENT_NAMES = {
    *("messages", "conversations", "contents", "tools", "functions", "tool_calls", "response_format", "usage"),
    *("input_ids", "labels", "loss_mask", "attention_mask", "logprobs", "headers", "arguments"),
}
RESPONSE_KEYS = ("choices", "candidates", "object", "stop_reason", "stopreason", "meta_info", "generations", "outputs")
MAX_DEPTH = 12
MAX_NODES = 1000
MAX_SEARCHED_ITEMS = 3  # a longer list holds data. A list of calls has been split into rows before this.


@dataclass
class Node:
    """An object in a row, or the row itself."""

    path: tuple[str, ...]
    fields: Fields
    parent: "Node | None" = None
    read_response: Callable[[], Response] | None = None  # set if the object is a response, or a stream's events

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else ""

    def lineage(self) -> list["Node"]:
        """Return the node and the objects around it, from the inside out."""
        return [self, *self.parent.lineage()] if self.parent else [self]


def nodes_of(row: Fields, fields: Fields) -> list[Node]:
    """Return the row and the objects in it, the outermost first. `fields` are the row's."""
    if "." in "".join(fields):
        fields = fields_of(unflattened(row))
    nodes = [Node((), fields, None, None if fields.keys().isdisjoint(RESPONSE_KEYS) else _response_reader(row))]
    for node in nodes:  # it grows meanwhile
        if len(node.path) >= MAX_DEPTH or len(nodes) > MAX_NODES or (node.parent and node.read_response):
            continue
        for name, value in node.fields.items():
            if name not in CONTENT_NAMES and (not isinstance(value, str) or STRUCTURED.match(value)):
                nodes += _children(node, name, opened(value))
    return nodes


def stream_format(event: Any) -> ModuleType | None:
    """Return the format of which the value is a stream's event, or None."""
    return next((wire for wire in STREAMED_FORMATS if isinstance(event, dict) and wire.is_event(event)), None)


def _children(parent: Node, name: str, value: Any) -> list[Node]:
    path = (*parent.path, name)
    if isinstance(value, list) and len(value) == 1 and name.endswith("_payload"):  # a repeated column of a table
        value = opened(value[0])
    if isinstance(value, list):
        value = (otel.event_attributes(value) if name == "events" else None) or otel.from_otlp(value)
    if isinstance(value, dict):
        value = unflattened(value)
        if name in otel.NAMESPACES:
            value = otel.to_call(value) or value
        reader = _response_reader(value)
        if reader or not stream_format(value):
            return [Node(path, fields_of(value), parent, reader)]
        value = [value]  # all that was logged of a stream
    if not isinstance(value, list) or not value or not isinstance(value[0], dict | str):
        return []
    if not _response_reader(value[0]) or len(value) > 1 or stream_format(value[0]) is gemini:
        events = events_in(value)
        wire = next(filter(None, map(stream_format, events[:MAX_SEARCHED_ITEMS])), None)
        if wire:
            return [Node(path, {}, parent, lambda: wire.read_response(wire.join_events(events)))]
    if len(value) > MAX_SEARCHED_ITEMS or (is_turn(value[0]) and not _response_reader(value[0])):
        return []
    return [child for item in value if isinstance(item, dict) for child in _children(parent, name, item)]


def _response_reader(body: Any) -> Callable[[], Response] | None:
    for wire in FORMATS if isinstance(body, dict) else ():
        if wire.is_response(body):
            return lambda: wire.read_response(body)
    return None
