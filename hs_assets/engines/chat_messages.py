"""Converts a conversation to the messages that OpenAI's chat API takes."""

import json
from itertools import count, takewhile
from typing import Any

from hs_assets.conversations.conversation import Message

SENT_FIELDS = ("role", "content", "reasoning_content", "name", "tool_call_id")


def chat_messages(history: list[Message]) -> list[Message]:
    """Return the messages to send, in which every tool call has an id and every result names its call."""
    sent = [{key: message[key] for key in SENT_FIELDS if key in message} for message in history]
    new_ids = (f"call{number:05d}" for number in count())  # nine letters and digits suit every template
    for turn, message in enumerate(history):
        if calls := [_with_text_arguments(call) for call in message.get("tool_calls", ())]:
            results = list(takewhile(lambda later: later["role"] == "tool", sent[turn + 1 :]))
            for call, result in _unpaired(calls, results):
                call["id"] = call.get("id") or result.get("tool_call_id") or next(new_ids)
                result.setdefault("tool_call_id", call["id"])
            sent[turn]["tool_calls"] = [{"id": call.get("id") or next(new_ids), **call} for call in calls]
    for message in sent:
        if message["role"] == "tool" and "tool_call_id" not in message:  # it answers no recorded call
            message["tool_call_id"] = next(new_ids)
    return sent


def _unpaired(calls: list[dict[str, Any]], results: list[Message]) -> list[tuple[dict[str, Any], Message]]:
    """Return the calls and results that no id joins yet, paired in order."""
    joined = {call["id"] for call in calls if "id" in call} & {result.get("tool_call_id") for result in results}
    calls = [call for call in calls if call.get("id") not in joined]
    results = [result for result in results if result.get("tool_call_id") not in joined]
    return list(zip(calls, results, strict=False))


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
