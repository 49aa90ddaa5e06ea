"""Convert tool definitions and tool calls to the form in which a server hands them to a chat template."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hs_assets.conversations.conversation import InvalidRow, Message
from hs_assets.conversations.formats.fields import Fields, decoded, first_of, without_nulls

SCHEMA_NAMES = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
TOOL_NAMES = ("tools", "functions", "available_tools", "tool_definitions", "tool_schemas", "tool_specs", "oai_tools")
ARGUMENT_NAMES = ("arguments", "parameters", "input", "args", "params", "tool_input", "tool_args", "tool_arguments")
GROUP_NAMES = ("functionDeclarations", "function_declarations", "tools")
# Tools that the server runs and describes to the model itself. They have no name and no schema.
HOSTED_TOOL = re.compile(
    r"(web|file|google|x|tool)_?search|code_?(interpreter|execution)|computer|image_generation|mcp|(local_)?shell"
    r"|url_?context|retrieval|google_?maps|apply_patch|cachepoint|systemtool",
    re.IGNORECASE,
)
RESULT_TAGS = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.S)
NULLABLE_KEYS = ("default", "const")  # a null in these is a value, and not padding


def to_tools(value: Any) -> list[Fields] | None:
    """Return the tool definitions with OpenAI's keys in OpenAI's order, or None if there are none.

    Inside `parameters` the keys keep their order, as they do when the model is served.
    """
    tools = [_tool(tool) for tool in _definitions(value)]
    return without_nulls(tools, NULLABLE_KEYS) or None


def find_tools(sources: list[Fields]) -> list[Fields] | None:
    """Return the first tool definitions in these objects. Only the first object's `tools` must be well formed."""
    if tools := _as_list(sources[0].get("tools")) or sources[0].get("functions"):
        return to_tools(tools)
    for fields in sources:
        for name in TOOL_NAMES:
            if name in fields:
                with suppress(InvalidRow):  # elsewhere the name may mean anything
                    tools = to_tools(fields[name])
                    if tools and any(len(tool["function"]) > 1 for tool in tools):
                        return tools
    return None


def without_definitions(messages: list[Message]) -> tuple[list[Message], list[Any]]:
    """Return the messages without the tool definitions that a tracer has listed as tool turns, and the definitions."""
    kept = []
    definitions = []
    unanswered = 0
    for message in messages:
        if message["role"] != "tool":
            unanswered = len(message.get("tool_calls", ()))
        elif unanswered > 0 or len(message) > 2 or not _is_definition(message["content"]):
            unanswered -= 1
        else:
            definitions.append(message["content"])
            continue
        kept.append(message)
    return kept, definitions


def without_result_tags(messages: list[Message]) -> list[Message]:
    """Return the messages without the tags around tool results, which the template adds itself."""
    plain = []
    for message in messages:
        content = message["content"].strip() if message["role"] == "tool" else ""
        if content.startswith("<tool_response>") and content.endswith("</tool_response>"):
            plain += [message | {"content": result} for result in RESULT_TAGS.findall(content)]
        else:
            plain.append(message)
    return plain


def are_listed_in(system: Message, tools: list[Fields]) -> bool:
    """Return whether a system prompt already holds the definition of every tool."""
    text = system["content"]
    if system["role"] != "system" or "parameters" not in text:
        return False
    listed = set(re.findall(r"""["']name["']: ?["']([^"']+)["']""", text))
    return all(tool["function"]["name"] in listed for tool in tools)


def to_calls(value: Any) -> list[Fields]:
    """Return the tool calls in OpenAI's form, with their arguments as objects."""
    return [_call(call) for call in _as_list(value)]


def are_calls(value: Any) -> bool:
    """Return whether the value is a list of tool calls, or holds one as text."""
    functions = [decoded(item.get("function", item)) if isinstance(item, dict) else None for item in _as_list(value)]
    return bool(functions) and all(
        isinstance(call, dict) and {"name", "arguments"} <= call.keys() for call in functions
    )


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


def _definitions(value: Any) -> Iterator[Any]:
    """Yield each function that the model was offered, out of the groups and wrappers of each API."""
    for item in _as_list(value):
        if not isinstance(item, dict) or "function" in item:
            yield item
        elif "toolSpec" in item and isinstance(spec := item["toolSpec"], dict):
            schema = spec.get("inputSchema")
            yield spec | {"inputSchema": schema.get("json", schema) if isinstance(schema, dict) else schema}
        elif group := next((item[name] for name in GROUP_NAMES if item.get(name)), None):
            yield from _definitions(group)
        elif "name" in item or not any(HOSTED_TOOL.match(str(word)) for word in (item.get("type"), *item)):
            yield item


def _is_definition(text: str) -> bool:
    value = decoded(text)
    function = value.get("function", value) if isinstance(value, dict) else None
    return isinstance(function, dict) and "name" in function and not function.keys().isdisjoint(SCHEMA_NAMES)


def _function(item: Any, reason: str) -> Fields:
    function = decoded(item.get("function") or item) if isinstance(item, dict) else None
    if isinstance(function, dict) and "name" not in function:
        function = {"name": first_of(function, "toolName", "toolname", "tool_name", "function_name")} | function
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRow(reason, "it is not a JSON object with a name")
    return {key: value for key, value in function.items() if value is not None}


def _tool(tool: Any) -> Fields:
    function = _function(tool, "malformed tools")
    if function.get("type") == "custom" and function.keys().isdisjoint(SCHEMA_NAMES):
        function = _custom_tool_as_function(function)
    schema = decoded(first_of(function, *SCHEMA_NAMES))
    head = {"name": function["name"], "description": function.get("description"), "parameters": schema}
    rest = {key: value for key, value in function.items() if key not in ("type", *SCHEMA_NAMES)}
    return {"type": "function", "function": head | rest}


def _custom_tool_as_function(tool: Fields) -> Fields:
    """Return a Responses `custom` tool as vLLM shows it to a model. The wording must match for the prompt to match."""
    paragraphs = [str(tool.get("description", ""))]
    grammar = tool.get("format")
    if isinstance(grammar, dict) and grammar.get("type") == "grammar":
        syntax, definition = grammar.get("syntax"), grammar.get("definition")
        paragraphs.append(f"The `input` argument must match this {syntax} grammar:\n{definition}")
    properties = {"input": {"type": "string", "description": "The text payload for this tool."}}
    schema = {"type": "object", "properties": properties, "required": ["input"], "additionalProperties": False}
    return {"name": tool["name"], "description": "\n\n".join(filter(None, paragraphs)) or None, "parameters": schema}


def _call(call: Any) -> Fields:
    function = _function(call, "malformed tool call")
    arguments = decoded(first_of(function, *ARGUMENT_NAMES)) or {}
    if function.get("type") == "custom_tool_call":
        arguments = {"input": function.get("input", "")}
    if not isinstance(arguments, dict):  # templates encode them, so they must not be text
        raise InvalidRow("malformed tool call", "its arguments are not a JSON object")
    call_id = next(filter(None, map(call.get, ("call_id", "id", "tool_call_id", "toolCallId", "toolcallid"))), None)
    id_field = {"id": str(call_id)} if call_id else {}
    return {**id_field, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
