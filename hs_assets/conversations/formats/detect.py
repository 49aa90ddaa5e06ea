"""Detect the format of each row, and convert the row to a Conversation."""

import json
from collections.abc import Iterator
from typing import Any

from hs_assets.conversations.columnar import plain_name
from hs_assets.conversations.conversation import (
    MALFORMED,
    MAX_DEPTH,
    NOT_TEXT,
    TOO_DEEP,
    Conversation,
    InvalidRow,
    Message,
    has_answer,
)
from hs_assets.conversations.formats import columns, logs, tokenized
from hs_assets.conversations.formats.columns import AMBIGUOUS, UNKNOWN, AmbiguousColumns, column_value
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, first_of, without_nulls
from hs_assets.conversations.formats.media import refuse_media_columns
from hs_assets.conversations.formats.messages import REASONING, is_turn, plain_message, text_of, to_messages
from hs_assets.conversations.formats.tools import is_padded, to_tools
from hs_assets.conversations.labels import clean_label
from hs_assets.recipe.data import Columns

NO_PROMPT = "no user turn"

Row = dict[Any, Any]  # as it was read. Its `Fields` have plain names, and no empty values.


def split_instances(row: Any) -> Iterator[Any]:
    """Yield a row for each example that Self-Instruct lists under one instruction. Other rows pass unchanged."""
    instances = row.get("instances") if isinstance(row, dict) else None
    if isinstance(instances, list) and instances and all(isinstance(instance, dict) for instance in instances):
        shared = {key: value for key, value in row.items() if key != "instances"}
        yield from (shared | instance for instance in instances)
    else:
        yield row


class FormatDetector:
    """Converts the rows of one dataset, each of which may have its own format.

    `settings` holds the columns that the recipe names. With `prompts_only`, an answer that is ambiguous is left out.
    """

    def __init__(self, settings: Columns, prompts_only: bool = False) -> None:
        self._settings = settings
        self._prompts_only = prompts_only
        self._named_columns = {plain_name(name) for name in settings.model_dump(exclude_none=True).values()}
        self._named_turn_columns = [name for name in (settings.messages, settings.user, settings.assistant) if name]
        # Optional columns that the recipe names, and that no row has had so far.
        self.unseen_columns = {name for name in (settings.system, settings.id) if name}

    def is_column(self, name: str) -> bool:
        """Return whether a known format, or the recipe, has a column of this name."""
        name = plain_name(name)
        return name in columns.KNOWN or name in self._named_columns or name in tokenized.COLUMNS

    def is_row(self, value: Any) -> bool:
        """Return whether the value is meant as a row, whether or not it can be used."""
        try:
            return isinstance(value, dict) and bool(self.conversation(value))
        except InvalidRow as problem:
            return problem.reason not in (UNKNOWN, MALFORMED, NOT_TEXT)

    def is_row_list(self, key: str, first_item: Any) -> bool:
        """Return whether the list under this key of an object holds rows, and not the exchanges of one conversation."""
        names_turns = plain_name(key) != "data" and plain_name(key) in (*columns.MESSAGES, "history")
        is_exchange = names_turns and not fields_of(first_item).keys() & columns.MESSAGES
        return self.is_row(first_item) and not is_exchange

    def conversation(self, row: Any, folder: str = "") -> Conversation:
        """Return the row as a conversation or a bare prompt, or raise InvalidRow. `folder` is its default category."""
        if isinstance(row, InvalidRow):
            raise row
        try:
            conversation = self._convert(_as_object(row), folder)
            _refuse_deep_nesting(conversation)
            _refuse_unstorable(conversation)
        except RecursionError:
            raise InvalidRow(TOO_DEEP) from None
        return conversation

    def _convert(self, row: Row, folder: str) -> Conversation:
        fields = fields_of(row)
        refuse_media_columns(fields)
        self.unseen_columns = {name for name in self.unseen_columns if not _has_column(row, fields, name)}
        row_id = _label(_named_or_usual(fields, self._settings.id, columns.IDS))
        category = (_label(first_of(fields, *columns.CATEGORIES)) or "").strip() or folder or None
        request = None if self._named_turn_columns or "instruction" in fields else logs.unwrap_request(fields)
        fields = request or fields
        if self._is_tokenized(fields):
            input_ids, loss_mask = tokenized.to_tokens(fields)
            return Conversation(row_id, [], input_ids=input_ids, loss_mask=loss_mask, category=category)

        messages = self._messages(row, fields, is_logged=request is not None)
        system = self._system_prompt(fields)
        if system.strip() and not any(message["role"] == "system" for message in messages):
            messages.insert(0, {"role": "system", "content": system})
        while messages and messages[-1]["role"] == "assistant" and not has_answer(messages[-1]):
            messages.pop()  # what is left is a prompt, which the target can be asked to answer
        if not any(message["role"] == "user" and message["content"].strip() for message in messages):
            raise InvalidRow(NO_PROMPT)
        return Conversation(row_id, messages, to_tools(first_of(fields, "tools", "functions")), category=category)

    def _is_tokenized(self, fields: Fields) -> bool:
        """Return whether the row is read from its token ids. Its text is preferred, since that suits any tokenizer."""
        if self._named_turn_columns or first_of(fields, *tokenized.COLUMNS) is None:
            return False
        has_pair = columns.answer_columns(fields) and columns.prompt_columns(fields, answered=True)
        return not (has_pair or _list_column(fields))

    def _system_prompt(self, fields: Fields) -> str:
        system = _named_or_usual(fields, self._settings.system, columns.SYSTEMS)
        return text_of(system.get("parts", system) if isinstance(system, dict) else system)

    def _messages(self, row: Row, fields: Fields, is_logged: bool) -> list[Message]:
        """Return the turns of the prompt, followed by those of the answer column if there is one."""
        if not all(_has_column(row, fields, name) for name in self._named_turn_columns):
            raise AmbiguousColumns(UNKNOWN, row)
        messages, is_list = self._prompt(row, fields)
        if is_list and not is_logged and not self._settings.assistant and messages and has_answer(messages[-1]):
            return messages
        answer = self._answer(row, fields, is_structured=is_list or is_logged)
        if any(message["role"] == "user" for message in answer):  # a preference set's `chosen` repeats the prompt
            return answer
        if is_logged or (is_list and answer):  # earlier answers are trained in another row, or were never generated
            messages = [message | {"train": False} if has_answer(message) else message for message in messages]
        return messages + answer

    def _prompt(self, row: Row, fields: Fields) -> tuple[list[Message], bool]:
        """Return the turns before the answer column, and whether the row holds them as a list."""
        settings = self._settings
        list_column = settings.messages or (None if settings.user else _list_column(fields))
        if list_column:
            speakers = ("user",) if plain_name(list_column) == "turns" else ("user", "assistant")
            return to_messages(column_value(fields, list_column) or [], speakers), True
        answered = bool(settings.assistant or columns.answer_columns(fields))
        found = [settings.user] if settings.user else columns.prompt_columns(fields, answered)
        if not found and isinstance(fields.get("chosen"), list):
            return [], True
        if len(found) != 1:
            raise _prompt_problem(row, fields, found)
        prompt = column_value(fields, found[0]) if settings.user else fields[found[0]]
        if _is_turns(prompt):
            return to_messages(prompt), True
        if isinstance(prompt, list) and all(isinstance(text, str) for text in prompt):
            if answered and len(prompt) > 1:
                raise InvalidRow(MALFORMED, "it has several prompts for one answer")
            return to_messages(prompt, ("user",)), True
        text = self._with_context(row, fields, found[0], text_of(prompt))
        history = to_messages(first_of(fields, *columns.HISTORIES) or [])
        return [*history, plain_message("user", text)], False

    def _with_context(self, row: Row, fields: Fields, column: str, prompt: str) -> str:
        """Return the prompt of a known column with the row's context below it, such as Alpaca's `input`."""
        if plain_name(column) not in columns.KNOWN:
            return prompt
        names = [name for name in columns.CONTEXTS if name in fields and name not in (column, *self._named_columns)]
        texts = [text_of(fields[name]) for name in names]
        if not self._settings.user and _has_options(fields):
            raise AmbiguousColumns(AMBIGUOUS, row)
        contexts = [text for text in texts if text.strip() and text != prompt]
        return "\n\n".join(filter(None, [prompt, *contexts]))

    def _answer(self, row: Row, fields: Fields, is_structured: bool) -> list[Message]:
        """Return the turns in the answer column. `is_structured` says that the prompt was a list or a request."""
        if column := self._settings.assistant:
            answer = column_value(fields, column)
        elif "choices" in fields and (turns := logs.answer_turns(fields["choices"])):
            return to_messages(turns)
        elif column := self._find_answer_column(row, fields, is_structured):
            answer = fields[column]
        else:
            return []
        may_be_response = is_structured or not isinstance(answer, str) or '"finish_reason"' in answer
        if may_be_response and (turns := logs.answer_turns(answer)):
            return to_messages(turns)
        answer = _single_answer(answer, column)
        if isinstance(answer, list):
            return to_messages([{"role": "assistant", "content": answer}])
        message = plain_message("assistant", answer)
        reasoning = first_of(fields, *REASONING)
        if isinstance(reasoning, str):
            message["reasoning_content"] = reasoning
        return [message]

    def _find_answer_column(self, row: Row, fields: Fields, is_structured: bool) -> str | None:
        """Return the one column that holds the answer, or None. Raise where leaving it out might lose an answer."""
        found = [name for name in columns.answer_columns(fields) if name not in self._named_columns]
        if len(found) == 1:
            return found[0]
        may_go_without = self._prompts_only or self._settings.user or self._settings.messages
        if not may_go_without and (found or (not is_structured and columns.may_hide_an_answer(fields))):
            raise AmbiguousColumns(AMBIGUOUS, row)
        return None


def _as_object(row: Any) -> Row:
    """Return the row as an object. A bare text is a prompt, and a bare list holds messages."""
    if isinstance(row, str):
        stored = decoded(row)
        row = stored if isinstance(stored, dict) else {"prompt": row}
    elif isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise InvalidRow("not an object")
    return without_nulls(row) if is_padded(row.get("tools")) else row


def _has_column(row: Row, fields: Fields, column: str) -> bool:
    """Return whether the row has a column that the recipe names, even an empty one."""
    return column_value(fields, column) is not None or plain_name(column) in map(plain_name, row)


def _named_or_usual(fields: Fields, named: str | None, usual: tuple[str, ...]) -> Any:
    """Return the value of the column that the recipe names or, if it names none, of the first usual one."""
    return column_value(fields, named) if named else first_of(fields, *usual)


def _single_answer(answer: Any, column: str) -> Any:
    """Return the answer as text or as a list of content parts. An answer that is itself a structure becomes JSON."""
    if isinstance(answer, dict) and (len(answer) == 1 or answer.keys() & columns.ANSWER_OBJECT_KEYS):
        answer = first_of(fields_of(answer), "text", "value", "content") or answer
    if isinstance(answer, list) and answer:
        if all(isinstance(part, dict) and "type" in part for part in answer):
            return answer
        is_choice = len(answer) == 1 or plain_name(column) not in columns.LIST_IS_THE_ANSWER
        if is_choice and all(isinstance(text, str) for text in answer):
            return answer[0]  # any one of them is right
    if answer and isinstance(answer, list | dict):
        return json.dumps(answer, ensure_ascii=False, default=str)
    return answer


def _list_column(fields: Fields) -> str | None:
    """Return the column that holds a list of turns, if there is one."""
    for name in columns.MESSAGES:
        value = decoded(fields.get(name))
        if not isinstance(value, list | dict):
            continue
        is_vague = name in ("data", "contents")  # these hold turns only where nothing else could be the prompt
        if not is_vague or (isinstance(value, list) and not columns.prompt_columns(fields, answered=False)):
            return name
    return None


def _is_turns(value: Any) -> bool:
    value = decoded(value)
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def _has_options(fields: Fields) -> bool:
    """Return whether the row is a multiple-choice question, whose prompt is incomplete without its options."""
    options = decoded(first_of(fields, "choices", "options"))
    listed = isinstance(options, list) and all(not isinstance(option, dict) or "label" in option for option in options)
    return (
        listed
        or isinstance(options, dict)
        or {"a", "b", "c"} <= fields.keys()
        or {"option_a", "option_b"} <= fields.keys()
    )


def _prompt_problem(row: Row, fields: Fields, prompt_columns: list[str]) -> InvalidRow:
    """Return the error for a row that has no prompt column, or several."""
    if prompt_columns:
        return AmbiguousColumns(AMBIGUOUS, row)
    if broken := first_of(fields, "messages", "conversations", "conversation"):
        return InvalidRow(MALFORMED, f"the messages are not a list, but {broken!r:.40}")
    empty_columns = {plain_name(key) for key in row} - fields.keys()
    if empty_columns & {*columns.PROMPTS, *columns.MESSAGES}:
        return InvalidRow(NO_PROMPT)
    return AmbiguousColumns(UNKNOWN, row)


def _label(value: Any) -> str | None:
    """Return an id or a category as text, or None if it is neither text nor a number."""
    if isinstance(value, float) and value.is_integer():  # one gap turns a table's whole numbers into floats
        value = int(value)
    return clean_label(str(value)) if isinstance(value, str | int | float) else None


def _refuse_deep_nesting(conversation: Conversation) -> None:
    """Raise InvalidRow if the tools or their calls are nested too deeply for later stages to render."""
    level: list[Any] = [message["tool_calls"] for message in conversation.messages if "tool_calls" in message]
    level += conversation.tools or []
    for _ in range(MAX_DEPTH):
        if not level:
            return
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
    raise InvalidRow(TOO_DEEP)


def _refuse_unstorable(conversation: Conversation) -> None:
    """Raise InvalidRow unless the conversation can be written as JSON in UTF-8, as computing its key does."""
    try:
        f"{conversation.key}{conversation.id}{conversation.category}".encode()
    except UnicodeEncodeError:
        raise InvalidRow("not UTF-8", "save the file as UTF-8, with no half of a surrogate pair") from None
    except TypeError:
        raise InvalidRow("malformed tools", "they hold a value that JSON cannot") from None
