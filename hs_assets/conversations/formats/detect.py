"""Recognise what a row means, and turn it into a Conversation."""

import json
from collections.abc import Iterator
from typing import Any

from hs_assets.conversations.conversation import (
    MALFORMED,
    MAX_DEPTH,
    NOT_TEXT,
    TOO_DEEP,
    Conversation,
    InvalidRow,
    Message,
)
from hs_assets.conversations.formats import columns, logs, tokenized
from hs_assets.conversations.formats.columns import AMBIGUOUS, UNKNOWN, AmbiguousColumns, named
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, first, name_of, without_nulls
from hs_assets.conversations.formats.media import refuse_media_columns
from hs_assets.conversations.formats.messages import REASONING, is_turn, plain_message, text_of, to_messages
from hs_assets.conversations.formats.tools import is_padded, to_tools
from hs_assets.conversations.labels import clean_label
from hs_assets.recipe.data import Columns

NO_PROMPT = "no user turn"


def has_answer(message: Message) -> bool:
    unfinished = message.get("cut") and message.get("reasoning_content")
    written = message["content"].strip() or message.get("tool_calls") or message.get("token_ids") or unfinished
    return message["role"] == "assistant" and bool(written)


def instances_of(row: Any) -> Iterator[Any]:
    """Self-Instruct lists several examples under one instruction. Each is a row."""
    listed = row.get("instances") if isinstance(row, dict) else None
    if isinstance(listed, list) and listed and all(isinstance(instance, dict) for instance in listed):
        shared = {key: value for key, value in row.items() if key != "instances"}
        yield from (shared | instance for instance in listed)
    else:
        yield row


class FormatDetector:
    def __init__(self, settings: Columns, prompts_only: bool = False) -> None:
        """With `prompts_only`, an answer that is hard to find is done without."""
        self.settings, self.prompts_only = settings, prompts_only
        self._given = {name_of(name) for name in settings.model_dump(exclude_none=True).values()}
        self.unmet = {name for name in (settings.system, settings.id) if name}  # named, and in no row so far
        self._turns_given = [name for name in (settings.messages, settings.user, settings.assistant) if name]

    def knows(self, column: str) -> bool:
        name = name_of(column)
        return name in columns.KNOWN or name in self._given or name in tokenized.COLUMNS

    def recognises(self, value: Any) -> bool:
        """Whether it is meant as a row, usable or not."""
        try:
            return isinstance(value, dict) and bool(self.conversation(value))
        except InvalidRow as problem:
            return problem.reason not in (UNKNOWN, MALFORMED, NOT_TEXT)

    def conversation(self, row: Any, folder: str = "") -> Conversation:
        """Raises Unusable for a row that is neither a conversation nor a prompt. `folder` is its default category."""
        if isinstance(row, InvalidRow):
            raise row
        try:
            if isinstance(row, str):
                row = stored if isinstance(stored := decoded(row), dict) else {"prompt": row}
            elif isinstance(row, list):
                row = {"messages": row}
            if not isinstance(row, dict):
                raise InvalidRow("not an object")
            return _checked(self._conversation(without_nulls(row) if is_padded(row.get("tools")) else row, folder))
        except RecursionError:
            raise InvalidRow(TOO_DEEP) from None

    def _conversation(self, row: dict[Any, Any], folder: str) -> Conversation:
        fields = fields_of(row)
        refuse_media_columns(fields)
        self.unmet = {c for c in self.unmet if named(fields, c) is None and name_of(c) not in map(name_of, row)}
        given = _label(named(fields, self.settings.id) if self.settings.id else first(fields, *columns.IDS))
        category = (_label(first(fields, *columns.CATEGORIES)) or "").strip() or folder or None
        request = None if self._turns_given or "instruction" in fields else logs.unwrap_request(fields)
        fields = request or fields
        if self._is_tokenized(fields):
            return Conversation(given, [], None, *tokenized.to_tokens(fields), category)

        messages = self._messages(row, fields, logged=request is not None)
        system = named(fields, self.settings.system) if self.settings.system else first(fields, *columns.SYSTEMS)
        system = text_of(system.get("parts", system) if isinstance(system, dict) else system)
        if system.strip() and not any(message["role"] == "system" for message in messages):
            messages.insert(0, {"role": "system", "content": system})
        while messages and messages[-1]["role"] == "assistant" and not has_answer(messages[-1]):
            messages.pop()  # what is left is a prompt, which the target can be asked to answer
        if not any(message["role"] == "user" and message["content"].strip() for message in messages):
            raise InvalidRow(NO_PROMPT)
        return Conversation(given, messages, to_tools(first(fields, "tools", "functions")), category=category)

    def _is_tokenized(self, fields: Fields) -> bool:
        """A row that has its text too is read from that, which is right for any tokenizer."""
        if self._turns_given or first(fields, *tokenized.COLUMNS) is None:
            return False
        has_pair = columns.answer_columns(fields) and columns.prompt_columns(fields, answered=True)
        return not (has_pair or _list_column(fields))

    def _messages(self, row: dict[Any, Any], fields: Fields, logged: bool) -> list[Message]:
        for column in self._turns_given:
            if named(fields, column) is None and name_of(column) not in map(name_of, row):
                raise AmbiguousColumns(UNKNOWN, row)
        messages, listed = self._prompt(row, fields)
        if listed and not logged and not self.settings.assistant and messages and has_answer(messages[-1]):
            return messages
        answer = self._answer(row, fields, listed or logged)
        if any(message["role"] == "user" for message in answer):  # a preference set's `chosen` repeats the prompt
            return answer
        if logged or (listed and answer):  # earlier answers are another row's, or nobody's
            messages = [message | {"train": False} if has_answer(message) else message for message in messages]
        return messages + answer

    def _prompt(self, row: dict[Any, Any], fields: Fields) -> tuple[list[Message], bool]:
        """The turns before the answer column, and whether they were written as a list."""
        if column := self.settings.messages or (not self.settings.user and _list_column(fields)):
            speakers = ("user",) if name_of(column) == "turns" else ("user", "assistant")
            return to_messages(named(fields, column) or [], speakers), True
        answered = bool(self.settings.assistant or columns.answer_columns(fields))
        found = [self.settings.user] if self.settings.user else columns.prompt_columns(fields, answered)
        if not found and isinstance(fields.get("chosen"), list):
            return [], True
        if len(found) != 1:
            raise _unsettled(row, fields, found)
        prompt = named(fields, found[0]) if self.settings.user else fields[found[0]]
        if _is_turns(prompt):
            return to_messages(prompt), True
        if isinstance(prompt, list) and all(isinstance(text, str) for text in prompt):
            if answered and len(prompt) > 1:
                raise InvalidRow(MALFORMED, "it has several prompts for one answer")
            return to_messages(prompt, ("user",)), True
        parts = [text_of(prompt)]
        if name_of(found[0]) in columns.KNOWN:
            extras = [name for name in columns.CONTEXTS if name in fields and name not in (found[0], *self._given)]
            parts += [text for name in extras if (text := text_of(fields[name])).strip() and text != parts[0]]
            if not self.settings.user and _has_options(fields):
                raise AmbiguousColumns(AMBIGUOUS, row)
        history = to_messages(first(fields, *columns.HISTORIES) or [])
        return [*history, plain_message("user", "\n\n".join(filter(None, parts)))], False

    def _answer(self, row: dict[Any, Any], fields: Fields, structured: bool) -> list[Message]:
        if column := self.settings.assistant:
            answer = named(fields, column)
        elif "choices" in fields and (turns := logs.answer_turns(fields["choices"])):
            return to_messages(turns)
        else:
            found = [name for name in columns.answer_columns(fields) if name not in self._given]
            if len(found) != 1:
                sure = self.prompts_only or self.settings.user or self.settings.messages
                if not sure and (found or (not structured and columns.may_hide_an_answer(fields))):
                    raise AmbiguousColumns(AMBIGUOUS, row)
                return []
            column, answer = found[0], fields[found[0]]
        if (structured or not isinstance(answer, str) or '"finish_reason"' in answer) and (
            turns := logs.answer_turns(answer)
        ):
            return to_messages(turns)
        if isinstance(answer := _one_answer(answer, column), list):
            return to_messages([{"role": "assistant", "content": answer}])
        message = plain_message("assistant", answer)
        if isinstance(reasoning := first(fields, *REASONING), str):
            message["reasoning_content"] = reasoning
        return [message]


def _one_answer(answer: Any, column: str) -> Any:
    """Text, or a list of content parts. An answer that is itself a structure becomes its JSON."""
    if isinstance(answer, dict) and (len(answer) == 1 or answer.keys() & columns.BESIDE_AN_ANSWER):
        answer = first(fields_of(answer), "text", "value", "content") or answer
    if isinstance(answer, list) and answer:
        if all(isinstance(part, dict) and "type" in part for part in answer):
            return answer
        if all(isinstance(text, str) for text in answer) and (len(answer) == 1 or name_of(column) not in columns.WHOLE):
            return answer[0]  # any one of them is right
    return json.dumps(answer, ensure_ascii=False, default=str) if answer and isinstance(answer, list | dict) else answer


def _list_column(fields: Fields) -> str | None:
    for name in columns.MESSAGES:
        if name in fields and isinstance(value := decoded(fields[name]), list | dict):
            vague = name in ("data", "contents")  # these hold turns only where nothing else could be the prompt
            if not vague or (isinstance(value, list) and not columns.prompt_columns(fields, answered=False)):
                return name
    return None


def _is_turns(value: Any) -> bool:
    value = decoded(value)
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def _has_options(fields: Fields) -> bool:
    """A multiple-choice question is not whole without them."""
    options = decoded(first(fields, "choices", "options"))
    listed = isinstance(options, list) and all(not isinstance(option, dict) or "label" in option for option in options)
    return (
        listed
        or isinstance(options, dict)
        or {"a", "b", "c"} <= fields.keys()
        or {"option_a", "option_b"} <= fields.keys()
    )


def _unsettled(row: dict[Any, Any], fields: Fields, prompts: list[str]) -> InvalidRow:
    if prompts:
        return AmbiguousColumns(AMBIGUOUS, row)
    if broken := first(fields, *columns.MESSAGES[:3]):
        return InvalidRow(MALFORMED, f"the messages are not a list, but {broken!r:.40}")
    blank = {name_of(key) for key in row} - fields.keys()
    return InvalidRow(NO_PROMPT) if blank & {*columns.PROMPTS, *columns.MESSAGES} else AmbiguousColumns(UNKNOWN, row)


def _label(value: Any) -> str | None:
    if isinstance(value, float) and value.is_integer():  # one gap turns a table's whole numbers into floats
        value = int(value)
    return clean_label(str(value)) if isinstance(value, str | int | float) else None


def _checked(conversation: Conversation) -> Conversation:
    """Refuse what later stages could not store or render."""
    level: list[Any] = [message["tool_calls"] for message in conversation.messages if "tool_calls" in message]
    level += conversation.tools or []
    for _ in range(MAX_DEPTH):
        if not level:
            break
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
    else:
        raise InvalidRow(TOO_DEEP)
    try:
        f"{conversation.key}{conversation.id}{conversation.category}".encode()
    except UnicodeEncodeError:
        raise InvalidRow("not UTF-8", "save the file as UTF-8, with no half of a surrogate pair") from None
    except TypeError:
        raise InvalidRow("malformed tools", "they hold a value that JSON cannot") from None
    return conversation
