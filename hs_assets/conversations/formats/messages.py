"""Convert a list of turns in any chat format to OpenAI's messages, with plain text as their content."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from hs_assets.conversations.columnar import columns_to_rows, plain_name
from hs_assets.conversations.conversation import MALFORMED, NOT_TEXT, InvalidRow, Message, to_json
from hs_assets.conversations.formats import bedrock, columns, gemini, harmony, langchain, otel
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, first_of
from hs_assets.conversations.formats.media import refuse_media_columns, refuse_media_part, refuse_placeholders
from hs_assets.conversations.formats.options import is_switch
from hs_assets.conversations.formats.responses import (
    CUT_OFF,
    MISSING_HISTORY,
    SERVER_TOOL,
    first_object,
    refuse_cut,
    with_texts_joined,
)
from hs_assets.conversations.formats.tokenized import ANSWER_IDS, served_ids, to_ids
from hs_assets.conversations.formats.tools import to_calls

SPEAKER = ("role", "from", "speaker", "author", "sender", "type", "source")
CONTENT = ("content", "value", "text", "parts", "message", "output", "refusal")
OTHER_CONTENT = ("result", "response", "blocks", "system_prompt")  # these count only in a turn that has nothing else
REASONING = ("reasoning_content", "reasoning", "thinking", "reasoningcontent")
REASONING_BLOCKS = ("thinking_blocks", "reasoning_details")  # a gateway's copy, which a client may send back alone
CALL_FIELDS = ("tool_calls", "function_call", "toolcalls", "functioncall", "tool_call", "function_calls", "tool_uses")
# A turn with one of these holds calls or results in a form that is not read.
UNREAD_FIELDS = ("tool_results", "tool_responses", "toolresults", "toolinvocations", "invalid_tool_calls")
ATTACHMENTS = {"files", "attachments", "experimental_attachments"}
PARENTS = ("parentid", "parent_id", "parentmessageid", "parent_message_id", "parent_message_uuid", "ancestors")
TRAINED = {
    *("weight", "loss", "train", "trainable", "training", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"),
}
UNTRAINED = (0, "0", "0.0", "false", "False")
PREFILLS = ("prefix", "partial")  # these mark an answer that the model was asked to continue
EXCHANGE = {
    "system": ("system",),
    "user": ("user", "human", "prompt", "question", "query", "input", *sorted(columns.PROMPTS)),
    "assistant": ("assistant", "gpt", "bot", "response", "answer", "output", "ai", "chatbot", *sorted(columns.ANSWERS)),
}

CALLS = ("function_call", "tool_call", "tool_calls", "tool_use", "custom_tool_call")
RESULTS = ("tool", "function", "observation", "ipython", "tool_result", "tool_response", "function_response")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "agent"), "assistant"),
    **dict.fromkeys(("chatbot", *CALLS, "reasoning"), "assistant"),
    **dict.fromkeys((*RESULTS, "function_call_output", "custom_tool_call_output"), "tool"),
}
PLAIN_SPEAKERS = ("user", "assistant", "system", "human", "gpt")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = (*REASONING, "reasoning_text", "summary_text")
OPAQUE_PARTS = ("redacted_thinking", "redacted_reasoning", "step_start")  # they hold nothing that can be read
SERVER_TOOL_ITEM = re.compile(r"server_tool_\w+|mcp_\w+|\w+_tool_result|(?!function_|tool_|custom_)\w+_call(_output)?")
LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.S)
# Open WebUI stores reasoning, and the tools that it ran, as HTML in the answer.
SHOWN_REASONING = re.compile(r'\s*<details type="reasoning"[^>]*>\s*<summary>[^<]*</summary>(.*?)</details>\s*', re.S)
SHOWN_TOOL = re.compile(r'<details type="(tool_calls|code_interpreter)" done=')
PART_READERS = (gemini.to_part, bedrock.to_part)  # for parts that name no type
TYPED_PART_READERS = (harmony.to_part, otel.to_part)


def to_messages(turns: Any, speakers: tuple[str, ...] = ("user", "assistant")) -> list[Message]:
    """Return the turns as messages. Turns that name no role get those in `speakers`, in rotation.

    A message has `settings` if its turn says something of the whole conversation, such as its tools.
    """
    turns = _unbatched(turns)
    turns = columns_to_rows(turns) or turns
    if not isinstance(turns, list):
        raise InvalidRow(MALFORMED, "the messages are not a list")
    messages: list[Message] = []
    links: list[tuple[str, Any]] = []
    previous = ""
    follows_item = False  # whether the previous turn is a message item of the Responses API
    for turn, default in zip(turns, cycle(speakers)):
        if previous != "reasoning" and (plain := plain_turn(turn)):
            messages.append(plain)
            previous = plain["role"]
            follows_item = False
            continue
        for speaker, fields in _turns_in(turn, default):
            *results, message = _turn_messages(speaker, fields)
            messages += results
            # Some formats write one answer's reasoning, text and calls as turns of their own.
            is_piece = speaker in (*CALLS, "reasoning") or previous == "reasoning" or "channel" in fields
            is_item = fields.get("type") == "message"
            is_piece = is_piece or (is_item and (follows_item or previous in CALLS))
            if is_piece and ROLES.get(previous) == message["role"] == "assistant":
                _merge(messages[-1], message)
            elif message["content"] or not results:
                messages.append(message)
                if message["role"] != "tool" and "tool_calls" not in message:
                    links.append((message["role"], first_of(fields, *PARENTS)))
            previous = speaker
            follows_item = is_item and "stop_reason" not in fields  # Anthropic's whole responses have that type too
    _refuse_branches(links)
    return messages


def plain_message(role: str, content: Any) -> Message:
    """Return a message whose content may be nothing but text."""
    return _refuse_media({"role": role, "content": text_of(content)})


def is_turn(value: Any) -> bool:
    """Return whether the value is an object that names a known role."""
    return isinstance(value, dict) and role_of(value) is not None


def role_of(turn: Fields) -> str | None:
    """Return the role that an object names, or None if it names none that is known."""
    return ROLES.get(_speaker(langchain.to_turn(fields_of(turn))))


def is_same_answer(first: Message, second: Message) -> bool:
    """Return whether two answers have the same text, and either both call tools or neither does."""
    return first["content"].strip() == second["content"].strip() and ("tool_calls" in first) == ("tool_calls" in second)


def is_turns(value: Any) -> bool:
    """Return whether the value is a list of turns, or holds one as text."""
    turns = _unbatched(value)
    first = first_object(turns)
    if not first:
        return False
    return is_turn(first) or first.keys() == {"parts"} or bool(SERVER_TOOL_ITEM.fullmatch(str(first.get("type"))))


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
        if SERVER_TOOL_ITEM.fullmatch(kind):
            raise InvalidRow(SERVER_TOOL, str(part.get("name", kind))[:40])
        if kind not in (*TEXT_PARTS, *REASONING_PARTS):
            raise InvalidRow(NOT_TEXT, f"a part of type '{kind:.40}'")
        texts.append(_part_text(part))
    return _joined(texts)


def _refuse_branches(links: list[tuple[str, Any]]) -> None:
    """Raise InvalidRow if two turns of one role have the same parent, as when a chat app keeps every retry and edit."""
    named = [str(link) for link in links if link[1] is not None]
    if len(set(named)) < len(named) and any(parent != links[0][1] for _, parent in links):
        raise InvalidRow("several branches", "two of its turns follow the same turn")


def _unbatched(turns: Any) -> Any:
    """Return the turns decoded, and out of the batch of one conversation in which LangChain puts them."""
    turns = decoded(turns)
    return turns[0] if isinstance(turns, list) and len(turns) == 1 and is_turn(first_object(turns[0])) else turns


def plain_turn(turn: Any) -> Message | None:
    """Return the message for a turn that is only a role and a text, as most are. This saves time and nothing else."""
    if type(turn) is not dict or len(turn) != 2:
        return None
    speaker, text = (turn["from"], turn.get("value")) if "from" in turn else (turn.get("role"), turn.get("content"))
    if speaker in PLAIN_SPEAKERS and type(text) is str and not text.startswith(harmony.ANSWER_STARTS):
        return _refuse_media({"role": ROLES[speaker], "content": text})
    return None


def _turns_in(turn: Any, default: str) -> Iterator[tuple[str, Fields]]:
    """Yield the speaker and the fields of each turn in one item of a list, which may hold a whole exchange."""
    if isinstance(turn, str):
        stored = decoded(turn)
        turn = stored if is_turn(stored) else {"role": default, "content": turn}
    elif isinstance(turn, list) and len(turn) == 2:  # a role and its text, or Alpaca's history
        has_role = isinstance(turn[0], str) and turn[0].lower() in (*PLAIN_SPEAKERS, "ai")
        turn = dict(zip(("role", "content") if has_role else ("user", "assistant"), turn, strict=True))
    if not isinstance(turn, dict):
        raise InvalidRow(MALFORMED, "a turn is not an object")
    fields = langchain.to_turn(fields_of(turn))
    refuse_media_columns(fields)
    if speaker := _speaker(fields):
        yield from _spoken_turns(speaker, fields)
    elif first_of(fields, *EXCHANGE["user"]) is not None:
        yield from _exchange_turns(fields)
    elif is_turn(fields.get("message")):  # a choice of a response
        yield from _turns_in(fields["message"] | {"finish_reason": fields.get("finish_reason")}, default)
    elif fields.keys() == {"content"}:
        yield default, fields
    elif fields.keys() == {"parts"}:  # Gemini's default
        yield "user", fields
    else:
        raise InvalidRow(MALFORMED, "a turn has no role")


def _exchange_turns(fields: Fields) -> Iterator[tuple[str, Fields]]:
    """Yield the speaker and the fields of each turn in an object that holds a prompt and its answer."""
    contents = {role: first_of(fields, *names) for role, names in EXCHANGE.items()}
    if contents["assistant"] is None and (columns.may_hide_an_answer(fields) or first_of(fields, *CONTENT)):
        raise InvalidRow(MALFORMED, f"a turn has neither a role nor an answer among {', '.join(fields):.80}")
    if "instruction" in fields and contents["user"] is fields.get("input"):
        contents["user"] = f"{text_of(fields['instruction'])}\n\n{text_of(fields['input'])}"
    for role, content in contents.items():
        reasoning = first_of(fields, *REASONING) if role == "assistant" else None
        if content is not None:
            yield role, {"content": content} | ({"reasoning": reasoning} if isinstance(reasoning, str) else {})


def _spoken_turns(speaker: str, fields: Fields) -> Iterator[tuple[str, Fields]]:
    """Yield a turn that names its speaker, or the several turns that it stands for."""
    if speaker == "exit":  # an agent's note of how its run ended, which no model saw
        return
    text = first_of(fields, *CONTENT)
    is_answer = ROLES.get(speaker) == "assistant"
    is_raw = is_answer and isinstance(text, str) and text.startswith(harmony.ANSWER_STARTS)
    if is_raw and (turns := harmony.turns_in_answer(text)):
        shared = {key: value for key, value in fields.items() if key not in (*CONTENT, *SPEAKER)}
        yield from (harmony.to_turn(turn["role"], shared | fields_of(turn)) for turn in turns)
        return
    yield harmony.to_turn(speaker, fields)
    observation = fields.get("observation")  # an agent's trajectory may keep a step's results with the step
    for result in observation.get("results") or () if is_answer and isinstance(observation, dict) else ():
        if isinstance(result, dict):
            yield "tool", fields_of({"content": result.get("content"), "call_id": result.get("source_call_id")})


def _speaker(fields: Fields) -> str:
    speaker = first_of(fields, *SPEAKER)
    if "source" in fields and speaker is fields["source"] and "message" not in fields:  # elsewhere it names a dataset
        return ""
    name = plain_name(speaker.get("role") if isinstance(speaker, dict) else speaker or "")
    return "reasoning" if fields.get("isthought") is True else name


@dataclass
class _Content:
    """What one turn holds, sorted by kind."""

    reasoning: list[str]
    calls: list[Fields]
    texts: list[str] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # tool results that the turn carries as parts
    settings: Fields = field(default_factory=dict)


def _turn_messages(speaker: str, fields: Fields) -> list[Message]:
    """Return a message for each tool result that the turn carries as a part, and then one for the turn itself."""
    if speaker == "item_reference":
        raise InvalidRow(MISSING_HISTORY, speaker)
    if SERVER_TOOL_ITEM.fullmatch(speaker):
        raise InvalidRow(SERVER_TOOL, speaker[:40])
    if speaker not in ROLES:
        raise InvalidRow("unknown role", speaker[:40])
    role = ROLES[speaker]
    content = _sort_content(speaker, fields)
    _refuse_unread(role, fields, content)
    message: Message = {"role": role, "content": _joined(content.texts)}
    field_reasoning, *parts = content.reasoning
    if reasoning := _joined(parts if _joined(parts) == field_reasoning else content.reasoning):  # it may be in both
        message["reasoning_content"] = reasoning
    if content.calls:
        message["tool_calls"] = content.calls
    if "name" in fields and speaker not in CALLS:
        message["name"] = text_of(fields["name"])
    call_id = first_of(fields, "tool_call_id", "tool_use_id", "call_id", "toolcallid")
    if role == "tool" and call_id is not None:
        message["tool_call_id"] = text_of(call_id)
    if role == "assistant":
        if _is_untrained(fields):
            message["train"] = False
        message |= _generation_fields(fields, message)
    elif role != "tool" and (settings := content.settings | _settings_of(fields)):
        message["settings"] = settings
    return [*content.results, _refuse_media(message)]


def _refuse_unread(role: str, fields: Fields, content: _Content) -> None:
    """Raise InvalidRow if the turn holds something that the model saw or wrote, and that its message would lack."""
    name = next((name for name in UNREAD_FIELDS if isinstance(fields.get(name), list)), None)
    if name and role != "tool":
        raise InvalidRow(MALFORMED, f"'{name}' is not read, so give calls as tool_calls and results as tool turns")
    if role == "user" and any(isinstance(fields[name], list) for name in fields.keys() & ATTACHMENTS):
        raise InvalidRow(NOT_TEXT, "an attached file")
    if role == "assistant" and ((content.calls and content.results) or any(map(SHOWN_TOOL.search, content.texts))):
        raise InvalidRow(SERVER_TOOL, "a call and its result are inside one answer")


def reasoning_of(fields: Fields) -> str:
    """Return the reasoning that a turn holds beside its content, without any tags around it."""
    reasoning = first_of(fields, *REASONING, "tool_plan")
    if reasoning is None and isinstance(blocks := first_of(fields, *REASONING_BLOCKS), list):
        return "".join(_part_text(fields_of(block)) for block in blocks if isinstance(block, dict))
    text = "" if is_switch(reasoning) else text_of(reasoning)
    tagged = LEADING_REASONING.match(text)
    return tagged[1].strip("\n") if tagged and not tagged[2].strip() else text


def _sort_content(speaker: str, fields: Fields) -> _Content:
    value = first_of(fields, *CONTENT)
    calls = first_of(fields, *CALL_FIELDS) if ROLES[speaker] == "assistant" else first_of(fields, *CALL_FIELDS[:2])
    content = _Content(reasoning=[reasoning_of(fields)], calls=[] if type(calls) in (bool, int) else to_calls(calls))
    if value is None and speaker not in CALLS and not content.calls:
        value = first_of(fields, *OTHER_CONTENT)
    if speaker in CALLS:
        if isinstance(value, str) and (found := LEADING_REASONING.match(value)):
            content.reasoning.append(found[1].strip("\n"))
            value = found[2]
        if isinstance(value, str) and value.rstrip().endswith("</tool_call>"):
            value = re.findall(r"<tool_call>(.*?)</tool_call>", value, re.S) or value
        content.calls = content.calls or to_calls(fields if value is None else value)
    elif speaker == "reasoning":
        content.reasoning.append(text_of(value or fields.get("summary")))
    elif speaker == "assistant" and isinstance(value, str) and (shown := SHOWN_REASONING.match(value)):
        content.reasoning.append(html.unescape(re.sub(r"(?m)^(>|&gt;) ?", "", shown[1])).strip("\n"))
        content.texts.append(value[shown.end() :])
    elif not isinstance(value, list | dict):
        content.texts.append(text_of(value))
    elif ROLES[speaker] == "tool" and not _is_parts(value):
        content.texts.append(to_json(value))
    else:
        for kind, part in _parts(_with_citations_joined(speaker, value)):
            if kind in CALLS:
                known_ids = {call.get("id") for call in content.calls} - {None}  # a framework may list a call twice
                calls = to_calls(first_of(part, "value", kind) or part)
                content.calls += [
                    call for call in calls if call.get("id") not in known_ids or fields.keys().isdisjoint(CALL_FIELDS)
                ]
            elif kind in RESULTS:
                content.results += _turn_messages("tool", part)
            elif kind in REASONING_PARTS:
                content.reasoning.append(_part_text(part))
            elif kind not in OPAQUE_PARTS:
                content.texts.append(text_of([part]))
                content.settings |= _settings_of(part)
    return content


def _with_citations_joined(speaker: str, parts: Any) -> Any:
    """Return the parts with adjacent texts as one, if they are an answer that an API has cut around its citations."""
    if ROLES[speaker] != "assistant" or not all(isinstance(part, dict) for part in parts):
        return parts
    is_cited = any(part.get("citations") or part.get("annotations") for part in parts)
    return with_texts_joined(parts) if is_cited else parts


def _is_untrained(fields: Fields) -> bool:
    if isinstance(fields.get("metadata"), dict):
        fields = fields["metadata"] | fields
    return fields.get("masked") is True or any(fields[name] in UNTRAINED for name in TRAINED & fields.keys())


def _settings_of(fields: Fields) -> Fields:
    """Return what a system or user turn says of the whole conversation."""
    given = fields.get("settings")
    settings: Fields = {name: fields[name] for name in ("tools", "functions") if name in fields}
    return settings | fields_of(given) if isinstance(given, dict) else settings


def _generation_fields(fields: Fields, message: Message) -> Message:
    """Return what a turn notes of how its answer was generated: where it starts and stops, and its tokens.

    Ids that name no tokenizer and come without their prompt's may be any model's, so the text is read instead.
    """
    found: Message = {}
    if fields.get("cut") in (True, "1", "true", "True"):
        found["cut"] = True
    elif message.get("train", True):
        metadata = fields.get("response_metadata")
        refuse_cut(fields_of(metadata) | fields if isinstance(metadata, dict) else fields)
        if fields.get("status") == "incomplete":
            raise InvalidRow(CUT_OFF, "status: incomplete")
        is_open = fields.get("done") is False or any(map(fields.get, ("interrupted", "unfinished", "error")))
        if is_open and first_of(fields, *PARENTS):  # outside a chat app, these may be about a task
            raise InvalidRow(CUT_OFF, "the chat app did not finish it")
    if any(fields.get(name) is True for name in PREFILLS):
        found["prefill"] = message["content"]
    elif isinstance(fields.get("prefill"), str) and message["content"].startswith(fields["prefill"]):
        found["prefill"] = fields["prefill"]
    if "prompt_token_ids" in fields:
        return found | served_ids(fields["prompt_token_ids"], first_of(fields, *ANSWER_IDS, "token_ids"))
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
    media = ("image", "image_url", "input_image", "audio", "input_audio", "video")
    kinds = (*TEXT_PARTS, *media, "tool_call_response", "tool_result", "tool-result")
    results = {"functionResponse", "function_response", "toolResult"}
    return isinstance(content, list) and all(
        isinstance(part, dict) and (part.get("type") in kinds or part.keys() & results) for part in content
    )


def _parts(content: Any) -> Iterator[tuple[str, Fields]]:
    """Yield the type and the fields of each part of the content."""
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        if not isinstance(part, str | dict):
            raise InvalidRow(MALFORMED, "its content is not text")
        fields = fields_of({"type": "text", "text": part} if isinstance(part, str) else part)
        refuse_media_columns(fields)
        for read in TYPED_PART_READERS if "type" in fields else PART_READERS:
            if converted := read(fields):
                fields = fields_of(converted)
                break
        kind = plain_name(fields.get("type") or ("text" if "text" in fields else next(iter(fields), "text")))
        refuse_media_part(str(fields.get("modality", kind)) if kind in ("blob", "uri", "file") else kind)
        yield kind, fields


def _part_text(part: Fields) -> str:
    return text_of(first_of(part, *CONTENT, *REASONING, "summary"))


def _joined(texts: list[str]) -> str:
    """Return the texts as one, with a line break between two that have no space between them."""
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()):
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)
