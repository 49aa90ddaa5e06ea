"""Convert a list of turns in any chat format to OpenAI's messages, with plain text as their content."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from hs_assets.conversations.columnar import columns_to_rows, plain_name
from hs_assets.conversations.conversation import MALFORMED, NOT_TEXT, InvalidRow, Message, to_json
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, first_of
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
    """Return the turns as messages. Turns that name no role get those in `speakers`, in rotation."""
    turns = decoded(turns)
    turns = columns_to_rows(turns) or turns
    if not isinstance(turns, list):
        raise InvalidRow(MALFORMED, "the messages are not a list")
    messages: list[Message] = []
    previous = ""
    for turn, default in zip(turns, cycle(speakers)):
        for speaker, fields in _turns_in(turn, default):
            *results, message = _turn_messages(speaker, fields)
            messages += results
            # Some formats write one answer's reasoning, text and calls as turns of their own.
            if (speaker in CALLS or previous == "reasoning") and ROLES.get(previous) == message["role"] == "assistant":
                _merge(messages[-1], message)
            elif message["content"] or not results:
                messages.append(message)
            previous = speaker
    return messages


def plain_message(role: str, content: Any) -> Message:
    """Return a message whose content may be nothing but text."""
    return _refuse_media({"role": role, "content": text_of(content)})


def is_turn(value: Any) -> bool:
    """Return whether the value is an object that names a known role."""
    return isinstance(value, dict) and _speaker(fields_of(value)) in ROLES


def text_of(content: Any) -> str:
    """Return content as one text, or raise InvalidRow if it has a part that is not text."""
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if isinstance(content, int | float):
        return to_json(content)
    if isinstance(content, bytes):
        return content.decode(errors="surrogateescape")
    texts = []
    for kind, part in _parts(content):
        if kind not in (*TEXT_PARTS, *REASONING_PARTS):
            raise InvalidRow(NOT_TEXT, f"a part of type '{kind:.40}'")
        texts.append(_part_text(part))
    return _joined(texts)


def _turns_in(turn: Any, default: str) -> Iterator[tuple[str, Fields]]:
    """Yield the speaker and the fields of each turn in one item of a list, which may hold a whole exchange."""
    if isinstance(turn, str):
        stored = decoded(turn)
        turn = stored if is_turn(stored) else {"role": default, "content": turn}
    elif isinstance(turn, list) and len(turn) == 2:  # a role and its text, or Alpaca's history
        has_role = turn[0] in ("system", "user", "human", "assistant", "ai")
        turn = dict(zip(("role", "content") if has_role else ("user", "assistant"), turn, strict=True))
    if not isinstance(turn, dict):
        raise InvalidRow(MALFORMED, "a turn is not an object")
    fields = fields_of(turn)
    refuse_media_columns(fields)
    if speaker := _speaker(fields):
        yield speaker, fields
    elif first_of(fields, *EXCHANGE["user"]) is not None:
        contents = {role: first_of(fields, *names) for role, names in EXCHANGE.items()}
        yield from ((role, {"content": content}) for role, content in contents.items() if content is not None)
    elif fields.keys() == {"content"}:
        yield default, fields
    else:
        raise InvalidRow(MALFORMED, "a turn has no role")


def _speaker(fields: Fields) -> str:
    speaker = first_of(fields, *SPEAKER)
    return plain_name(speaker.get("role") if isinstance(speaker, dict) else speaker or "")


@dataclass
class _Content:
    """What one turn holds, sorted by kind."""

    reasoning: list[str]
    calls: list[Fields]
    texts: list[str] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # tool results that the turn carries as parts


def _turn_messages(speaker: str, fields: Fields) -> list[Message]:
    """Return a message for each tool result that the turn carries as a part, and then one for the turn itself."""
    if speaker not in ROLES:
        raise InvalidRow("unknown role", speaker[:40])
    role = ROLES[speaker]
    content = _sort_content(speaker, fields)
    message: Message = {"role": role, "content": _joined(content.texts)}
    if reasoning := _joined(content.reasoning):
        message["reasoning_content"] = reasoning
    if content.calls:
        message["tool_calls"] = content.calls
    if "name" in fields and speaker not in CALLS:
        message["name"] = text_of(fields["name"])
    call_id = first_of(fields, "tool_call_id", "tool_use_id", "call_id")
    if role == "tool" and call_id is not None:
        message["tool_call_id"] = text_of(call_id)
    if role == "assistant":
        if any(fields.get(name) in (0, "0", "false", "False") for name in TRAINED):
            message["train"] = False
        message |= _generation_fields(fields)
    return [*content.results, _refuse_media(message)]


def _sort_content(speaker: str, fields: Fields) -> _Content:
    value = first_of(fields, *CONTENT)
    content = _Content(
        reasoning=[text_of(first_of(fields, *REASONING))],
        calls=to_calls(first_of(fields, "tool_calls", "function_call")),
    )
    if speaker in CALLS:
        content.calls = content.calls or to_calls(fields if value is None else value)
    elif speaker == "reasoning":
        content.reasoning.append(text_of(value or fields.get("summary")))
    elif not isinstance(value, list | dict):
        content.texts.append(text_of(value))
    elif ROLES[speaker] == "tool" and not _is_parts(value):
        content.texts.append(to_json(value))
    else:
        for kind, part in _parts(value):
            if kind in CALLS:
                content.calls += to_calls(first_of(part, "value", kind) or part)
            elif kind in RESULTS:
                content.results += _turn_messages("tool", part)
            elif kind in REASONING_PARTS:
                content.reasoning.append(_part_text(part))
            else:
                content.texts.append(text_of([part]))
    return content


def _generation_fields(fields: Fields) -> Message:
    """Return what `show answers --json` notes of an answer: that it was cut off, and the tokens as generated.

    Ids that do not name their tokenizer may be any model's, so such an answer is read from its text alone.
    """
    found: Message = {}
    if fields.get("cut") in (True, "1", "true", "True"):
        found["cut"] = True
    if "token_ids" in fields and isinstance(fields.get("tokenizer"), str):
        found |= {"token_ids": to_ids(fields["token_ids"], "token_ids"), "tokenizer": fields["tokenizer"]}
    return found


def _refuse_media(message: Message) -> Message:
    """Return the message, or raise InvalidRow if it is a user's and holds a placeholder for media."""
    if message["role"] == "user":
        refuse_placeholders(message["content"])
    return message


def _merge(answer: Message, more: Message) -> None:
    """Append the text, the reasoning and the calls of `more` to those of `answer`."""
    calls = [*answer.get("tool_calls", []), *more.get("tool_calls", [])]
    for key, value in more.items():
        answer[key] = _joined([answer.get(key, ""), value]) if key in ("content", "reasoning_content") else value
    if calls:
        answer["tool_calls"] = calls


def _is_parts(content: Any) -> bool:
    """Return whether the content is a list of parts, and not a tool's result that happens to be a list of objects."""
    kinds = (*TEXT_PARTS, "image", "image_url", "input_image", "audio", "input_audio", "video")
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _parts(content: Any) -> Iterator[tuple[str, Fields]]:
    """Yield the type and the fields of each part of the content."""
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        if not isinstance(part, str | dict):
            raise InvalidRow(MALFORMED, "its content is not text")
        fields = fields_of({"type": "text", "text": part} if isinstance(part, str) else part)
        refuse_media_columns(fields)
        kind = plain_name(fields.get("type") or ("text" if "text" in fields else next(iter(fields), "text")))
        refuse_media_part(kind)
        yield kind, fields


def _part_text(part: Fields) -> str:
    return text_of(first_of(part, *CONTENT, *REASONING))


def _joined(texts: list[str]) -> str:
    """Return the texts as one, with a line break between two that have no space between them."""
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()):
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)
