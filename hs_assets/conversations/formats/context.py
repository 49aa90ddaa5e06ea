"""Find the columns whose text belongs below a row's prompt, such as Alpaca's `input` or a question's article."""

import re
from collections.abc import Container, Iterator
from typing import Any

from hs_assets.conversations.formats import columns
from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, first_of

# These may also hold an answer, a label or the whole example, so their value decides whether they are context.
SOURCES = ("inputs", "article", "document", "documents", "schema", "text")
NEVER_ANSWERS = ("inputs", "schema")  # the others may be what the prompt asks for, in a row with no other answer
FORMAT_NAME = re.compile(r"[\w ./-]{0,40}(?:\d|format)")  # such as `alpaca v1`
FORMAT_KEYS = {"name", "id", "$id", "url", "uri", "$ref", "$schema", "format", "type", "schema_version"}
TYPE_NAMES = {"string", "str", "text", "integer", "int", "number", "float", "boolean", "bool", "array", "list", "date"}
NO_CONTEXT = re.compile(r"\s*(?:nan|NaN|NULL|\\N|(?i:<no ?input>))\s*")  # as tables and Alpaca write an empty cell
COMPARED_CHARACTERS = 60  # of a prompt or an answer, to tell whether another column repeats it
MAX_END_MARKER = 20  # the characters that may follow the answer in a whole example, such as `</s>`


def context_columns(fields: Fields, prompt_column: str, answer_column: str | None) -> list[str]:
    """Return the columns that are context by their name alone, in the order in which they follow the prompt."""
    names = [name for name in columns.CONTEXTS if name in fields]
    return [name for name in names if name not in (prompt_column, answer_column) and not _is_empty(fields[name])]


def source_columns(fields: Fields, prompt_column: str, answer_column: str | None, named: Container[str]) -> list[str]:
    """Return the columns that are context by their value, other than those that the recipe names.

    Raises UnreadColumn for one that is an object or may be the answer, unless the recipe names the prompt.
    """
    found = []
    for name in SOURCES:
        if name not in fields or name in (prompt_column, answer_column) or name in named:
            continue
        if not _is_source(fields, name, prompt_column, answer_column):
            continue
        if not _is_text(fields[name]):
            fix = f"If the model should see '{name}', write it as text in a column `context`."
        elif not answer_column and name not in NEVER_ANSWERS and not prompt_column.startswith("question"):
            fix = (
                f"If the model should see '{name}', rename it to `context`. "
                f"If it is the answer, set `columns: {{user: {prompt_column}, assistant: {name}}}`."
            )
        else:
            found.append(name)
            continue
        if prompt_column not in named:
            turns = f"user: {prompt_column}" + (f", assistant: {answer_column}" if answer_column else "")
            raise columns.UnreadColumn(name, f"{fix} To leave it out, set `columns: {{{turns}}}` beside its path.")
    return found


def texts_beside_turns(name: str, value: Any, list_column: str) -> list[str]:
    """Return the texts of a context column that a row's turns should quote. Names, numbers and metadata give none."""
    value = decoded(value)
    is_application_state = name == "context" and isinstance(value, dict)
    if _is_empty(value) or is_application_state or (name == "schema" and _describes_the_row(value, list_column)):
        return []
    texts = _texts_in(value, with_keys=False)
    return [text for text in texts if _is_more_than_a_name(name, text)]


def _is_source(fields: Fields, name: str, prompt_column: str, answer_column: str | None) -> bool:
    """Return whether the column holds words that are no metadata, and no copy of the prompt, the answer or both."""
    value = fields[name]
    if _is_empty(value) or (name == "text" and (prompt_column != "instruction" or "input" in fields)):
        return False
    if name == "schema" and _describes_the_row(decoded(value), prompt_column):
        return False
    prompt = str(fields.get(prompt_column)).strip()
    answer = str(fields.get(answer_column or "", "")).strip()
    if not _is_text(value):
        said = "\n".join(str(first_of(fields, *names)) for names in ([prompt_column], columns.SYSTEMS, ["input"]))
        texts = [text for text in _texts_in(value, with_keys=name == "schema") if text not in said]
        return any(name == "schema" or (columns.is_phrase(text) and text.strip() != answer) for text in texts)
    text = "\n".join(value if isinstance(value, list) else [value]).strip()
    if prompt[:COMPARED_CHARACTERS] in text or text in prompt or text == answer:
        return False
    if name == "text" and _ends_with_answer(text, answer):  # it holds the whole example
        return False
    return _is_more_than_a_name(name, text)


def _is_more_than_a_name(column: str, text: str) -> bool:
    """Return whether a column's text has several words, or is a schema without spaces, such as `ports(name,depth)`."""
    return columns.is_phrase(text) or (column == "schema" and text.rstrip().endswith((")", "]", "}")))


def _describes_the_row(schema: Any, column: str) -> bool:
    """Return whether a schema only names the row's format, or lists the row's columns, of which `column` is one."""
    if isinstance(schema, str):
        return bool(FORMAT_NAME.fullmatch(schema))
    if isinstance(schema, dict) and not any(isinstance(value, dict | list) for value in schema.values()):
        names = fields_of(schema).keys()
        has_only_types = all(str(value).lower() in TYPE_NAMES for value in schema.values() if value is not None)
        if (names <= FORMAT_KEYS or "version" in names) and not has_only_types:
            return True
    listed = schema.get("fields", schema) if isinstance(schema, dict) else schema
    return isinstance(listed, dict | list) and column in (
        item.get("name") if isinstance(item, dict) else item for item in listed
    )


def _texts_in(value: Any, with_keys: bool) -> Iterator[str]:
    """Yield the texts in a value, at any depth. A null counts as absent, and so does its key."""
    if isinstance(value, dict):
        value = [[key, item] if with_keys else item for key, item in value.items() if item is not None]
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item, with_keys)
    elif isinstance(value, str):
        yield value


def _is_text(value: Any) -> bool:
    return all(isinstance(text, str) for text in (value if isinstance(value, list) else [value]))


def _ends_with_answer(text: str, answer: str) -> bool:
    """Return whether the text ends as the answer does. A short answer does not count, since it may match by chance."""
    ending = text[-COMPARED_CHARACTERS - MAX_END_MARKER :]
    return len(answer) > COMPARED_CHARACTERS and answer[-COMPARED_CHARACTERS:] in ending


def _is_empty(value: Any) -> bool:
    return isinstance(value, str) and bool(NO_CONTEXT.fullmatch(value))
