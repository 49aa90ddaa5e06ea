"""Harmony, the format of gpt-oss, in which a message's channel and recipient say what it is."""

import re
from typing import Any

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.fields import Fields, first_of
from hs_assets.conversations.formats.responses import SERVER_TOOL, object_of, objects_of

CHANNELS = ("analysis", "commentary", "final")
NAMESPACE = "functions."
MESSAGE = re.compile(
    r"(?P<header>[^\n]{0,300}?)<\|message\|>(?P<text>.*?)(?:<\|end\|>|<\|return\|>|<\|call\|>|\Z)", re.S
)
ANSWER_STARTS = ("<|channel|>", "<|start|>assistant", " to=functions.", "analysis")
# What is left of an answer that was decoded without its special tokens.
STRIPPED = re.compile(r"analysis(?P<reasoning>\S.*?)assistant(?:final(?P<text>.*)|commentary to=(?P<call>.*))", re.S)
STRIPPED_CALL = re.compile(r"(\S+?) ?(?:json|code)?(\{.*)", re.S)


def to_turn(speaker: str, turn: Fields) -> tuple[str, Fields]:
    """Return a turn's speaker and fields, with its channel and recipient expressed as in the other formats."""
    role, _, suffix = speaker.partition("_")
    channel = suffix if role == "assistant" and suffix else turn.get("channel")
    if isinstance(turn.get("author"), dict) and turn["author"].get("name") and channel:
        turn = {"name": turn["author"]["name"]} | turn
    if speaker.startswith(NAMESPACE):
        return "tool", turn | {"name": speaker.removeprefix(NAMESPACE)}
    if speaker == "tool" and str(turn.get("name")).startswith(NAMESPACE):
        return speaker, turn | {"name": turn["name"].removeprefix(NAMESPACE)}
    recipient = str(turn.get("recipient", "all"))
    if role != "assistant" or (channel not in CHANNELS and not recipient.startswith(NAMESPACE)):
        return speaker, turn
    if recipient not in ("all", "user"):
        if not recipient.startswith(NAMESPACE):
            raise InvalidRow(SERVER_TOOL, recipient[:40])
        content = first_of(turn, "content", "value", "text")
        if isinstance(content, list):
            content = "".join(str(part.get("text")) for part in objects_of(content))
        rest = {key: value for key, value in turn.items() if key not in ("content", "value", "text")}
        return "tool_call", rest | {"tool_calls": [{"name": recipient.removeprefix(NAMESPACE), "arguments": content}]}
    return "reasoning" if channel == "analysis" else "assistant", turn


def to_part(part: Fields) -> Fields | None:
    """Return the content of a system or developer message as text with `settings`, or None for any other part."""
    if part.get("type") == "system_content":
        effort = part.get("reasoning_effort")
        return {"type": "text", "settings": {"reasoning_effort": effort}}
    if part.get("type") == "developer_content":
        namespaces = object_of(part.get("tools")).values()
        tools = [tool for namespace in namespaces for tool in objects_of(object_of(namespace).get("tools"))]
        return {"type": "text", "text": part.get("instructions"), "settings": {"tools": tools}}
    return None


def turns_in_text(text: str) -> list[Fields]:
    """Return the messages of rendered text. One that names no author is the assistant's, as at an answer's start."""
    turns: list[Fields] = []
    position = 0
    while found := MESSAGE.match(text, position):
        position = found.end()
        header = found["header"]
        author = _group(r"<\|start\|>([\w.-]+)", header) or "assistant"
        turn = {"role": author, "content": found["text"], "channel": _group(r"<\|channel\|>(\w+)", header)}
        if author == "assistant":
            turn["recipient"] = _group(r"\bto=([\w.-]+)", header)
        elif author.startswith(NAMESPACE):
            turn |= {"role": "tool", "name": author}
        elif author == "system":  # the template writes all of it
            turn["content"] = [{"type": "system_content", "reasoning_effort": _group(r"Reasoning: (\w+)", found[2])}]
        elif author == "developer":
            turn["content"] = found["text"].removeprefix("# Instructions\n\n").removesuffix("\n\n")
        turns.append(turn)
    return turns


def turns_in_answer(text: str) -> list[Fields]:
    """Return the messages in an answer that was logged as the model wrote it, or nothing for any other text."""
    if not text.startswith("analysis"):
        return turns_in_text(text)
    found = STRIPPED.fullmatch(text)
    call = found and found["call"] and STRIPPED_CALL.fullmatch(found["call"])
    if not found or (found["call"] and not call):
        return []
    last: dict[str, Any] = {"recipient": call[1], "content": call[2]} if call else {"content": found["text"]}
    return [{"role": "assistant_analysis", "content": found["reasoning"]}, {"role": "assistant_final"} | last]


def _group(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[1] if found else None
