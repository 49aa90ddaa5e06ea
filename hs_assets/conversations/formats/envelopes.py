"""Find the structure in a logged text: JSON, a Python repr, an HTTP message, or the events of a stream."""

import base64
import json
import re
from contextlib import suppress
from typing import Any

from hs_assets.conversations.formats.fields import Fields, decoded
from hs_assets.conversations.formats.literals import STRING, from_repr

HTTP_MESSAGE = r"HTTP/[\d.]+ (?P<status>\d{3})\b|POST \S+ HTTP/|(?i:content-type|date|server): .*\r\n"
EVENT_STREAM = r"(?:(?:event|id|retry|):[^\n]*+\s++){0,8}data: ?[{\[]"
REPR = r"content=['\"]|\[?[A-Z]\w+\(\w+=|b['\"](?:[{\[]|data:|event:)"
BASE64_JSON = r"eyJ[\w+/]{40,}=*\Z"
JSON = r'"?[{\[]|"(?:data|event):'
STRUCTURED = re.compile(
    rf"\s*+(?:(?P<http>{HTTP_MESSAGE})|(?P<events>{EVENT_STREAM})|(?P<repr>{REPR})|(?P<base64>{BASE64_JSON})|{JSON})"
)
FIELD_GAP = re.compile(rf"{STRING}|(?<!,) (?=\w+=)")
HEX_ESCAPE = re.compile(rb"\\x([0-9A-Fa-f]{2})")
GAP = {"finish_reason": "incomplete"}  # stands for an event that cannot be parsed


def opened(value: Any) -> Any:
    """Return the object or list that a text holds, or else the value as it is. A stream becomes a list of events."""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    found = STRUCTURED.match(value) if isinstance(value, str) else None
    if not found:
        return value
    if r"{\x22" in value[:200] and '"' not in value:  # as nginx escapes a body
        unescaped = HEX_ESCAPE.sub(lambda code: bytes.fromhex(code[1].decode()), value.encode(errors="replace"))
        return _structure(unescaped, value)
    if found["http"]:
        headers, _, body = value.replace("\r\n", "\n").partition("\n\n")
        return {"status_code": found["status"], "headers": headers, "body": body}
    if found["events"]:
        return _events(value) or value
    if found["base64"]:
        with suppress(ValueError):
            return _structure(base64.b64decode(value), value)
    if found["repr"]:
        if value.startswith("content="):  # how `str` prints a LangChain message
            return _structure(from_repr(f"AIMessage({FIELD_GAP.sub(_comma, value)})"), value)
        return _structure(from_repr(value), value)
    if value.startswith('"'):  # it was encoded twice
        with suppress(ValueError):
            return _structure(json.loads(value), value)
    parsed = decoded(value)
    if not isinstance(parsed, str):
        return parsed
    if "}\n{" in value:  # an event on each line
        return _events(value) or value
    return _structure(from_repr(value), value) if value.startswith(("{'", "[{'")) else value


def events_in(items: list[Any]) -> list[Fields]:
    """Return the events in a list, whose items may be a stream's lines, or wrappers around its events."""
    if all(isinstance(item, str) for item in items):
        is_lines = all(item.startswith(("data:", "event:", "{", ":")) or not item.strip() for item in items)
        return _events(("\n" if is_lines else "").join(items)) if STRUCTURED.match("\n".join(items[:9])) else []
    events = []
    for item in items:
        while isinstance(item, dict) and len(item) <= 4 and (inner := item.keys() & {"data", "chunk", "bytes"}):
            item = opened(item[min(inner)])
        if isinstance(item, dict):
            events.append(item)
    return events


def _comma(found: re.Match[str]) -> str:
    return ", " if found[0] == " " else found[0]


def _structure(parsed: Any, text: str) -> Any:
    parsed = opened(parsed)
    return parsed if isinstance(parsed, dict | list) else text


def _events(text: str) -> list[Fields]:
    """Return the objects on a stream's lines. A damaged one becomes GAP."""
    lines = (line.strip().removeprefix("data:").strip() for line in text.split("\n"))
    events = [decoded(line) for line in lines if line.startswith("{")]
    return [event if isinstance(event, dict) else GAP for event in events]
