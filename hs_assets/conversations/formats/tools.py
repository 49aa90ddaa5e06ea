"""Tool definitions and calls, in the form in which a server hands them to a template."""

from typing import Any

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields, decoded, first, without_nulls

SCHEMA_NAMES = ("parameters", "input_schema", "inputSchema")
MEANT_NULLS = ("default", "const")


def to_tools(value: Any) -> list[Fields] | None:
    """OpenAI's envelope in OpenAI's order. Inside `parameters` the writer's order stays, as it does when served."""
    tools = [_tool(tool) for tool in _listed(value)]
    return without_nulls(tools, MEANT_NULLS) or None


def to_calls(value: Any) -> list[Fields]:
    return [_call(call) for call in _listed(value)]


def is_padded(tools: Any) -> bool:
    """Whether the row has been through a table, which gave each tool the others' properties as nulls."""
    if isinstance(tools, list):
        return any(map(is_padded, tools))
    if not isinstance(tools, dict):
        return False
    properties = tools.get("properties")
    return (isinstance(properties, dict) and None in properties.values()) or any(map(is_padded, tools.values()))


def _listed(value: Any) -> list[Any]:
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
    schema = decoded(first(function, *SCHEMA_NAMES))
    head = {"name": function["name"], "description": function.get("description"), "parameters": schema}
    rest = {key: value for key, value in function.items() if key not in ("type", *SCHEMA_NAMES)}
    return {"type": "function", "function": head | rest}


def _call(call: Any) -> Fields:
    function = _function(call, "malformed tool call")
    arguments = decoded(first(function, "arguments", "parameters", "input", "args")) or {}
    if not isinstance(arguments, dict):  # templates encode them, so they must not be text
        raise InvalidRow("malformed tool call", "its arguments are not a JSON object")
    given = call.get("call_id") or call.get("id")
    named = {"id": str(given)} if given else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
