"""Convert tool definitions and tool calls to the form in which a server hands them to a chat template."""

from typing import Any

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields, decoded, first_of, without_nulls

SCHEMA_NAMES = ("parameters", "input_schema", "inputSchema")
NULLABLE_KEYS = ("default", "const")  # a null in these is a value, and not padding


def to_tools(value: Any) -> list[Fields] | None:
    """Return the tool definitions with OpenAI's keys in OpenAI's order, or None if there are none.

    Inside `parameters` the keys keep their order, as they do when the model is served.
    """
    tools = [_tool(tool) for tool in _as_list(value)]
    return without_nulls(tools, NULLABLE_KEYS) or None


def to_calls(value: Any) -> list[Fields]:
    """Return the tool calls in OpenAI's form, with their arguments as objects."""
    return [_call(call) for call in _as_list(value)]


def is_padded(tools: Any) -> bool:
    """Return whether the tools have been through a table, which gave each the others' properties as nulls."""
    if isinstance(tools, list):
        return any(map(is_padded, tools))
    if not isinstance(tools, dict):
        return False
    properties = tools.get("properties")
    return (isinstance(properties, dict) and None in properties.values()) or any(map(is_padded, tools.values()))


def _as_list(value: Any) -> list[Any]:
    value = decoded(value)
    if not value or (isinstance(value, str) and value.isspace()):
        return []
    return [decoded(item) for item in value] if isinstance(value, list) else [value]


def _function(item: Any, reason: str) -> Fields:
    function = decoded(item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRow(reason, "it is not a JSON object with a name")
    return {key: value for key, value in function.items() if value is not None}


def _tool(tool: Any) -> Fields:
    function = _function(tool, "malformed tools")
    schema = decoded(first_of(function, *SCHEMA_NAMES))
    head = {"name": function["name"], "description": function.get("description"), "parameters": schema}
    rest = {key: value for key, value in function.items() if key not in ("type", *SCHEMA_NAMES)}
    return {"type": "function", "function": head | rest}


def _call(call: Any) -> Fields:
    function = _function(call, "malformed tool call")
    arguments = decoded(first_of(function, "arguments", "parameters", "input", "args")) or {}
    if not isinstance(arguments, dict):  # templates encode them, so they must not be text
        raise InvalidRow("malformed tool call", "its arguments are not a JSON object")
    call_id = call.get("call_id") or call.get("id")
    id_field = {"id": str(call_id)} if call_id else {}
    return {**id_field, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
