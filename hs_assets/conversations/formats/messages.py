"""Bring a list of turns, in any dialect, into OpenAI's form with plain text for content."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

from hs_assets.conversations.conversation import MALFORMED, NOT_TEXT, InvalidRow, Message, to_json
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, first, name_of, transposed
from hs_assets.conversations.formats.media import refuse_media_columns, refuse_media_part, refuse_placeholders
from hs_assets.conversations.formats.tokenized import to_ids
from hs_assets.conversations.formats.tools import to_calls

SPEAKER = ("role", "from", "speaker", "author", "sender", "type")
CONTENT = ("content", "value", "text", "parts", "message", "output", "refusal")
REASONING = ("reasoning_content", "reasoning", "thinking")
TRAINED = ("weight", "loss", "train", "trainable", "loss_mask")
EXCHANGE = {
    "system": ("system",),
    "user": ("user", "human", "prompt", "question", "query", "input"),
    "assistant": ("assistant", "gpt", "bot", "response", "answer", "output"),
}

CALLS = ("function_call", "tool_call", "tool_calls", "tool_use")
RESULTS = ("tool", "function", "observation", "ipython", "tool_result", "tool_response", "function_response")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys((*CALLS, "reasoning"), "assistant"),
    **dict.fromkeys((*RESULTS, "function_call_output"), "tool"),
}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = (*REASONING, "reasoning_text", "summary_text")


def to_messages(turns: Any, speakers: tuple[str, ...] = ("user", "assistant")) -> list[Message]:
    """`speakers` take it in turns to say the items that are bare text."""
    turns = decoded(turns)
    turns = transposed(turns) or turns
    if not isinstance(turns, list):
        raise InvalidRow(MALFORMED, "the messages are not a list")
    messages: list[Message] = []
    last = ""
    for turn, default in zip(turns, cycle(speakers)):
        for speaker, fields in _turns(turn, default):
            *results, message = _messages(speaker, fields)
            messages += results
            # Some dialects write one answer's reasoning, text and calls as turns of their own.
            if (speaker in CALLS or last == "reasoning") and ROLES.get(last) == message["role"] == "assistant":
                _merge(messages[-1], message)
            elif message["content"] or not results:
                messages.append(message)
            last = speaker
    return messages


def plain_message(role: str, content: Any) -> Message:
    return _checked({"role": role, "content": text_of(content)})


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and _speaker(fields_of(value)) in ROLES


def text_of(content: Any) -> str:
    """Content that may hold nothing but text."""
    if isinstance(content, str):
        return content
    if content is None or isinstance(content, int | float):
        return "" if content is None else to_json(content)
    if isinstance(content, bytes):
        return content.decode(errors="surrogateescape")
    texts = []
    for kind, part in _parts(content):
        if kind not in (*TEXT_PARTS, *REASONING_PARTS):
            raise InvalidRow(NOT_TEXT, f"a part of type '{kind:.40}'")
        texts.append(_part_text(part))
    return _joined(texts)


def _turns(turn: Any, default: str) -> Iterator[tuple[str, Fields]]:
    if isinstance(turn, str):
        turn = stored if is_turn(stored := decoded(turn)) else {"role": default, "content": turn}
    elif isinstance(turn, list) and len(turn) == 2:  # a role and its text, or Alpaca's history
        named = turn[0] in ("system", "user", "human", "assistant", "ai")
        turn = dict(zip(("role", "content") if named else ("user", "assistant"), turn, strict=True))
    if not isinstance(turn, dict):
        raise InvalidRow(MALFORMED, "a turn is not an object")
    fields = fields_of(turn)
    refuse_media_columns(fields)
    if speaker := _speaker(fields):
        yield speaker, fields
    elif first(fields, *EXCHANGE["user"]) is not None:
        said = {role: first(fields, *names) for role, names in EXCHANGE.items()}
        yield from ((role, {"content": content}) for role, content in said.items() if content is not None)
    elif fields.keys() == {"content"}:
        yield default, fields
    else:
        raise InvalidRow(MALFORMED, "a turn has no role")


def _speaker(fields: Fields) -> str:
    speaker = first(fields, *SPEAKER)
    return name_of(speaker.get("role") if isinstance(speaker, dict) else speaker or "")


def _messages(speaker: str, fields: Fields) -> list[Message]:
    """The tool results that the turn carries as parts, and then the turn itself."""
    if speaker not in ROLES:
        raise InvalidRow("unknown role", speaker[:40])
    role, content = ROLES[speaker], first(fields, *CONTENT)
    texts, thoughts, results = [], [text_of(first(fields, *REASONING))], []
    calls = to_calls(first(fields, "tool_calls", "function_call"))
    if speaker in CALLS:
        calls = calls or to_calls(fields if content is None else content)
    elif speaker == "reasoning":
        thoughts.append(text_of(content or fields.get("summary")))
    elif not isinstance(content, list | dict):
        texts.append(text_of(content))
    elif role == "tool" and not _is_parts(content):
        texts.append(to_json(content))
    else:
        for kind, part in _parts(content):
            if kind in CALLS:
                calls += to_calls(first(part, "value", kind) or part)
            elif kind in RESULTS:
                results += _messages("tool", part)
            elif kind in REASONING_PARTS:
                thoughts.append(_part_text(part))
            else:
                texts.append(text_of([part]))

    message: Message = {"role": role, "content": _joined(texts)}
    if reasoning := _joined(thoughts):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    if "name" in fields and speaker not in CALLS:
        message["name"] = text_of(fields["name"])
    if role == "tool" and (call := first(fields, "tool_call_id", "tool_use_id", "call_id")) is not None:
        message["tool_call_id"] = text_of(call)
    if role == "assistant" and any(fields.get(name) in (0, "0", "false", "False") for name in TRAINED):
        message["train"] = False
    if role == "assistant":
        message |= _generation_marks(fields)
    return [*results, _checked(message)]


def _generation_marks(fields: Fields) -> Message:
    """Return what `show answers --json` notes of an answer: that it was cut off, and the tokens as generated.

    Ids that do not name their tokenizer may be any model's, so such an answer is read from its text alone.
    """
    marks: Message = {"cut": True} if fields.get("cut") in (True, "1", "true", "True") else {}
    if "token_ids" in fields and isinstance(fields.get("tokenizer"), str):
        marks |= {"token_ids": to_ids(fields["token_ids"], "token_ids"), "tokenizer": fields["tokenizer"]}
    return marks


def _checked(message: Message) -> Message:
    if message["role"] == "user":
        refuse_placeholders(message["content"])
    return message


def _merge(answer: Message, more: Message) -> None:
    calls = [*answer.get("tool_calls", []), *more.get("tool_calls", [])]
    for key, value in more.items():
        answer[key] = _joined([answer.get(key, ""), value]) if key in ("content", "reasoning_content") else value
    if calls:
        answer["tool_calls"] = calls


def _is_parts(content: Any) -> bool:
    """As against a tool's result that happens to be a list of objects."""
    kinds = (*TEXT_PARTS, "image", "image_url", "input_image", "audio", "input_audio", "video")
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _parts(content: Any) -> Iterator[tuple[str, Fields]]:
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, str | dict):
            raise InvalidRow(MALFORMED, "its content is not text")
        fields = fields_of({"type": "text", "text": part} if isinstance(part, str) else part)
        refuse_media_columns(fields)
        kind = name_of(fields.get("type") or ("text" if "text" in fields else next(iter(fields), "text")))
        refuse_media_part(kind)
        yield kind, fields


def _part_text(part: Fields) -> str:
    return text_of(first(part, *CONTENT, *REASONING))


def _joined(texts: list[str]) -> str:
    """Parts that do not bring a space of their own are kept apart by a line break."""
    pieces: list[str] = []
    for text in filter(None, texts):
        pieces.append("\n" + text if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()) else text)
    return "".join(pieces)
