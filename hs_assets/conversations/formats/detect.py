"""Detect the format of each row, and convert the row to a Conversation."""

from functools import partial
from typing import Any

from hs_assets.conversations.columnar import plain_name
from hs_assets.conversations.conversation import (
    MALFORMED,
    MAX_DEPTH,
    NOT_A_CALL,
    NOT_TEXT,
    TOO_DEEP,
    Conversation,
    InvalidRow,
)
from hs_assets.conversations.formats import columns, logs, spans, tokenized
from hs_assets.conversations.formats.advice import advise
from hs_assets.conversations.formats.columns import UNKNOWN, AmbiguousColumns, UnreadColumn, has_column, named_or_usual
from hs_assets.conversations.formats.fields import Fields, Row, decoded, fields_of, first_of, without_nulls
from hs_assets.conversations.formats.media import refuse_media_columns
from hs_assets.conversations.formats.nesting import nodes_of
from hs_assets.conversations.formats.plain import plain_messages
from hs_assets.conversations.formats.responses import NO_REQUEST, NOT_LOGGED
from hs_assets.conversations.formats.row import RowConverter
from hs_assets.conversations.formats.tools import is_padded
from hs_assets.conversations.formats.traces import split_record
from hs_assets.conversations.labels import clean_label
from hs_assets.recipe.data import Columns

MAX_UNCLEAR_ROWS = 20  # a suggestion for `columns` is tried on this many


class FormatDetector:
    """Converts the rows of one dataset, each of which may have its own format.

    `settings` holds the columns that the recipe names. With `prompts_only`, an answer that is ambiguous is left out.
    """

    def __init__(self, settings: Columns, prompts_only: bool = False) -> None:
        self._settings = settings
        self._prompts_only = prompts_only
        self._named_columns = {plain_name(name) for name in settings.model_dump(exclude_none=True).values()}
        self._named_pair = tuple(plain_name(name) for name in (settings.user, settings.assistant) if name)
        self._may_be_plain = not (settings.messages or settings.system or len(self._named_pair) == 1)
        self._unclear_rows: list[Row] = []
        # Optional columns that the recipe names, and that no row has had so far.
        self.unseen_columns = {name for name in (settings.system, settings.id) if name}

    def is_column(self, name: str) -> bool:
        """Return whether a known format, or the recipe, has a column of this name."""
        name = plain_name(name)
        return name in columns.KNOWN or name in self._named_columns or name in tokenized.COLUMNS

    def is_row(self, value: Any) -> bool:
        """Return whether the value is meant as a row, whether or not it can be used."""
        if not isinstance(value, dict):
            return False
        try:
            rows = [value] if "instances" in value else split_record(value)
            return rows != [value] or bool(self._convert(_as_object(value), ""))
        except RecursionError:
            return True
        except InvalidRow as problem:
            has_response = any(node.read_response for node in nodes_of(value, fields_of(value)) if len(node.path) == 1)
            return problem.reason not in (UNKNOWN, MALFORMED, NOT_TEXT) or (has_response and "request" in value)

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
            row = _as_object(row)
            conversation = self._convert(row, folder)
            _refuse_deep_nesting(conversation)
            _refuse_unstorable(conversation)
        except RecursionError:
            raise InvalidRow(TOO_DEEP) from None
        except UnreadColumn:  # it has its own advice
            raise
        except AmbiguousColumns as problem:
            if len(self._unclear_rows) < MAX_UNCLEAR_ROWS:
                self._unclear_rows.append(row)
            problem.advice = partial(advise, self._unclear_rows, _convert_with)
            raise
        return conversation

    def _convert(self, row: Row, folder: str) -> Conversation:
        fields = fields_of(row)
        if self.unseen_columns:
            self.unseen_columns = {name for name in self.unseen_columns if not has_column(row, fields, name)}
        row_id = _label(named_or_usual(fields, self._settings.id, columns.IDS))
        category = (_label(first_of(fields, *columns.CATEGORIES)) or "").strip() or folder or None
        if self._may_be_plain and (messages := plain_messages(fields, self._named_pair)):
            return Conversation(row_id, messages, category=category)
        refuse_media_columns(fields)
        call = logs.find_call(row, fields, self._settings)
        reader = RowConverter(row, fields, call, self._settings, self._named_columns, self._prompts_only)
        try:
            return reader.conversation(row_id, category)
        except AmbiguousColumns as problem:
            if problem.reason == UNKNOWN and not (self._settings.user or self._settings.messages):
                _refuse_log_without_prompt(call, fields)
            raise


def _convert_with(settings: Columns, row: Row) -> Conversation:
    return FormatDetector(settings).conversation(row)


def _refuse_log_without_prompt(call: logs.Call, fields: Fields) -> None:
    """Raise InvalidRow with the cause, if the row has no prompt because of what its logger recorded."""
    if call.is_span:
        raise InvalidRow(NOT_LOGGED, "the span has no messages, so let the tracer capture them") from None
    if call.request:
        raise InvalidRow(NOT_LOGGED, "the request has neither a text nor, with its answer, token ids") from None
    if call.response or ("custom_id" in fields and fields.keys() & {"response", "result", "error"}):
        raise InvalidRow(NO_REQUEST, "put the file with the requests in the same dataset") from None
    if spans.is_telemetry(fields) or spans.is_other_request(call.settings):
        raise InvalidRow(NOT_A_CALL) from None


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
