"""Recognise what a row means, and turn it into a Conversation."""

import json
from typing import Any

from hs_assets.conversations.containers import MAX_ROW_BYTES
from hs_assets.conversations.conversation import Conversation, Message, Unusable
from hs_assets.recipe import Columns

MAX_DEPTH = 64
UNKNOWN_COLUMNS = "unknown columns"

ID_COLUMNS = ("conversation_id", "uuid", "id")
MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
PAIR_COLUMNS = (("question", "answer"),)
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


def to_conversation(row: Any, columns: Columns) -> Conversation:
    """Raises Unusable for a row that is neither a conversation nor a prompt."""
    if isinstance(row, Unusable):
        raise row
    if not isinstance(row, dict):
        raise Unusable("not an object")
    fields = _fields(row)
    turns = _turns(fields, columns)
    if turns is None:
        # Blank columns of a known shape are an empty row, not another shape.
        if _turns(dict.fromkeys(map(_name, row), ""), columns) is not None:
            raise Unusable("no answer")
        raise Unusable(UNKNOWN_COLUMNS, ", ".join(map(str, row))[:300])
    if not isinstance(turns, list):
        raise Unusable("malformed message", "the messages are not a list")
    messages = [_message(turn) for turn in turns]
    system = _text(fields.get(_name(columns.system or "system")))
    if system.strip() and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    while messages and messages[-1]["role"] == "assistant" and not has_answer(messages[-1]):
        messages.pop()  # what is left is a prompt, which the target can be asked to answer
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise Unusable("no user turn")
    tools = _decoded(fields.get("tools")) or None
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise Unusable("malformed tools")
    given = _first(fields, *([_name(columns.id)] if columns.id else ID_COLUMNS))
    category = str(fields.get("category", "")) or None
    return _checked(Conversation(None if given in (None, "") else str(given), messages, tools, category=category))


def has_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))


def _turns(fields: dict[str, Any], columns: Columns) -> Any:
    """The row's turns as they were written, or None if it has none of the known shapes."""
    pairs: tuple[tuple[str, str], ...] = PAIR_COLUMNS
    if columns.messages:
        return _decoded(fields.get(_name(columns.messages)))
    if columns.user or columns.assistant:
        pairs = ((_name(columns.user or "question"), _name(columns.assistant or "answer")),)
    elif (turns := _first(fields, *MESSAGE_COLUMNS)) is not None:
        return _decoded(turns)
    for user, assistant in pairs:
        if user in fields and assistant in fields:
            return [{"role": "user", "content": fields[user]}, {"role": "assistant", "content": fields[assistant]}]
    return None


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise Unusable("malformed message", "a turn is not an object")
    fields = _fields(turn)
    speaker = _name(_first(fields, "role", "from"))
    if speaker not in ROLES:
        raise Unusable("unknown role", speaker[:40])
    content, calls = _first(fields, "content", "value"), _first(fields, "tool_calls", "function_call")
    if speaker == "function_call":
        content, calls = None, content
    message: Message = {"role": ROLES[speaker], "content": _text(content)}
    if reasoning := _text(_first(fields, "reasoning_content", "reasoning", "thinking")):
        message["reasoning_content"] = reasoning
    if calls := _decoded(calls):
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {key: _text(fields[key]) for key in ("name", "tool_call_id") if key in fields}


def _tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Unusable("malformed tool call")
    arguments = _decoded(function.get("arguments")) or {}  # templates encode them, so they must not be text
    if not isinstance(arguments, dict):
        raise Unusable("malformed tool call", "its arguments are not a JSON object")
    named = {"id": str(call["id"])} if call.get("id") else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _text(content: Any) -> str:
    if content is None or isinstance(content, str | int | float):
        return "" if content is None else str(content)
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise Unusable("malformed message", "its content is not text")
    for part in content:
        if part.get("type") != "text":
            raise Unusable("content that is not text", str(part.get("type"))[:40])
        if not isinstance(_first(part, "text", "value"), str):
            raise Unusable("malformed message", "a text part has no text")
    return "".join(_first(part, "text", "value") for part in content)


def _checked(conversation: Conversation) -> Conversation:
    """Refuse what later stages could not store or render."""
    level: list[Any] = [conversation.tools, *(message.get("tool_calls") for message in conversation.messages)]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
        if not level:
            break
    else:
        raise Unusable("nested too deeply")
    if sum(len(message["content"]) for message in conversation.messages) > MAX_ROW_BYTES:
        raise Unusable("over 16 MiB")
    try:
        (conversation.key + conversation.id).encode()
    except UnicodeEncodeError:
        raise Unusable("not UTF-8", "it holds half of a surrogate pair") from None
    except TypeError:
        raise Unusable("malformed tools", "they hold a value that JSON cannot") from None
    return conversation


def _fields(row: dict[Any, Any]) -> dict[str, Any]:
    """Keys in any letter case. Parquet fills absent fields with nulls, so a null counts as absent."""
    return {_name(key): value for key, value in row.items() if value is not None}


def _name(key: Any) -> str:
    return str(key).strip().lower()


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _decoded(value: Any) -> Any:
    """Structured fields are often stored as JSON text."""
    if not isinstance(value, str) or not value.strip():
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
