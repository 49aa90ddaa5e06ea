"""A shortcut for plain rows, which are most rows. It gives what `row` would give, in half the time."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from hs_assets.conversations.conversation import Message
from hs_assets.conversations.formats import (
    columns,
    context,
    harmony,
    logs,
    media,
    options,
    rendered,
    spans,
    spare_prompts,
    tokenized,
    tools,
)
from hs_assets.conversations.formats.envelopes import STRUCTURED
from hs_assets.conversations.formats.fields import Fields
from hs_assets.conversations.formats.messages import REASONING, plain_message, plain_turn
from hs_assets.conversations.formats.nesting import RESPONSE_KEYS
from hs_assets.conversations.formats.placeholders import refuse_blanked
from hs_assets.conversations.formats.responses import FINISH_NAMES, STATUS_NAMES
from hs_assets.conversations.formats.row import TURN_WEIGHTS

TURN_LISTS = ("messages", "conversations", "conversation")
# A row with any of these names needs more than the shortcut does.
TELLING_NAMES = {
    *(*tools.TOOL_NAMES, *options.NAMES, *REASONING, *RESPONSE_KEYS, *TURN_WEIGHTS, *tokenized.COLUMNS),
    *(*columns.HISTORIES, *columns.MESSAGES, *spans.KIND_NAMES, *spans.SPAN_IDS, *media.COLUMNS),
    *(*columns.THOUGHTS, *columns.SECOND_OPTIONS, "rejected", "tool_calls"),
    *("call_type", "options", "c", "continue_final_message", *options.HISTORY_NAMES),
} - set(TURN_LISTS)
CONTEXT_NAMES = {*columns.CONTEXTS, *context.SOURCES}
OUTCOMES = {*FINISH_NAMES, *STATUS_NAMES, "success"}
FINISHED = ("stop", "end_turn", "completed", "success", 200, True)
PLAIN_KEY = re.compile(r"[a-z0-9_]+")
SUSPECT_STARTS = (*rendered.MAY_START, *harmony.ANSWER_STARTS)


class _Layout(NamedTuple):
    """Which of a row's columns hold what."""

    turns: str | None
    system: str | None
    prompt: str  # empty beside a list of turns
    answer: str | None
    others: list[str]


def plain_messages(fields: Fields, named: tuple[str, ...]) -> list[Message] | None:
    """Return the messages of a row that holds only a list of simple turns, or a prompt and an answer. Else None.

    `named` holds the columns that the recipe names for the prompt and the answer: both, or neither.
    """
    layout = _layout(tuple(fields), named)
    if not layout:
        return None
    for name in layout.others:
        if not _is_inert(fields[name]) or (name in spans.MARKS and spans.named_kind(fields[name])):
            return None
        if name in columns.LABELS and str(fields[name]).lower() == "false":
            return None
        if name in OUTCOMES and fields[name] not in FINISHED:
            return None
    messages = _listed_turns(fields[layout.turns], layout.answer) if layout.turns else _exchange(fields, layout)
    if not messages:
        return None
    if layout.system:
        if not _is_plain_text(fields[layout.system]) or any(turn["role"] == "system" for turn in messages):
            return None
        messages.insert(0, {"role": "system", "content": fields[layout.system]})
    refuse_blanked(messages, is_logged=False)
    if layout.turns:
        spare_prompts.refuse_spare_prompt(fields, layout.turns, messages, named=set())
    return messages


@lru_cache(maxsize=256)
def _layout(names: tuple[str, ...], named: tuple[str, ...]) -> _Layout | None:
    if not TELLING_NAMES.isdisjoint(names) or any("." in name for name in names):
        return None
    fields = {name: name for name in names}
    system = next((name for name in columns.SYSTEMS if name in fields), None)
    answers = columns.answer_columns(fields)
    prompts = columns.prompt_columns(fields, answered=bool(answers))
    answer_like = answers or [name for name in names if columns.ANSWER_LIKE_NAME.search(name)]
    if named:
        prompts, answers = [named[0]], [named[1]]
        if not fields.keys() >= set(named) or not CONTEXT_NAMES.isdisjoint(fields.keys() - named):
            return None
    elif turns := next((name for name in TURN_LISTS if name in fields), None):
        return _Layout(turns, system, "", next(iter(answer_like), None), [name for name in names if name != turns])
    elif len(prompts) != 1 or len(answers) > 1 or (answer_like and not answers):
        return None
    others = [name for name in names if name not in (*prompts, *answers)]
    return _Layout(None, system, prompts[0], next(iter(answers), None), others)


def _listed_turns(turns: Any, answer_column: str | None) -> list[Message] | None:
    if type(turns) is not list:
        return None
    messages = []
    has_prompt = False
    for turn in turns:
        message = plain_turn(turn)
        if not message or not message["content"].strip():
            return None
        has_prompt |= message["role"] == "user"
        messages.append(message)
    is_whole = has_prompt and (messages[-1]["role"] == "assistant" or not answer_column)
    return messages if is_whole and not messages[0]["content"].startswith(rendered.MAY_START) else None


def _exchange(fields: Fields, layout: _Layout) -> list[Message] | None:
    texts = [fields[layout.prompt]]
    if not CONTEXT_NAMES.isdisjoint(layout.others):  # most rows have none, and skip the search
        names = context.context_columns(fields, layout.prompt, layout.answer)
        try:
            names += context.source_columns(fields, layout.prompt, layout.answer, named=())
        except columns.UnreadColumn:  # `row` may find an earlier fault
            return None
        texts += [fields[name] for name in names]
    if not all(map(_is_plain_text, texts)) or texts[0] in texts[1:]:
        return None
    messages = [plain_message("user", "\n\n".join(texts))]
    if layout.answer:
        answer = fields[layout.answer]
        if (
            type(answer) is list
            and layout.answer not in columns.LIST_IS_THE_ANSWER
            and all(map(_is_plain_text, answer))
        ):
            answer = answer[0]
        if not _is_plain_text(answer) or answer.rstrip().endswith(">"):
            return None
        messages.append({"role": "assistant", "content": answer})
    return messages


def _is_plain_text(value: Any) -> bool:
    if type(value) is not str or not value or value.isspace():
        return False
    return not (value.startswith(SUSPECT_STARTS) or STRUCTURED.match(value))


def _is_inert(value: Any) -> bool:
    """Return whether the value can say nothing about the row's conversation."""
    if type(value) is str:
        return not STRUCTURED.match(value)
    if type(value) is dict:
        return _are_inert_names(tuple(value)) and all(map(_is_inert, value.values()))
    if type(value) is list:
        return all(type(item) is not dict and _is_inert(item) for item in value)
    return value is None or type(value) in (int, float, bool)


@lru_cache(maxsize=256)
def _are_inert_names(names: tuple[Any, ...]) -> bool:
    telling = {*TELLING_NAMES, *OUTCOMES, *columns.KNOWN, *logs.TURN_LISTS, *spans.MARKS, *media.AUDIO_KEYS}
    telling = (telling - set(columns.IDS)) | {"text", "name"}
    return all(type(name) is str and PLAIN_KEY.fullmatch(name) for name in names) and telling.isdisjoint(names)
