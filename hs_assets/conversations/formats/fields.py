"""Look into rows whose writers disagree on letter case, on nulls, and on what is stored as text."""

import ast
import json
from contextlib import suppress
from typing import Any

Fields = dict[str, Any]

MAX_LITERAL = 1 << 20  # a syntax tree takes far more memory than its text


def name_of(key: Any) -> str:
    return str(key).strip().lower().replace(" ", "_").replace("-", "_")


def fields_of(row: dict[Any, Any]) -> Fields:
    """The values that are there, by plain names. Tables pad with nulls, NaN and empty cells."""
    return {name_of(key): value for key, value in row.items() if value == value and value not in (None, "", [], {})}


def first(fields: Fields, *names: str) -> Any:
    for name in names:
        if name in fields:
            return fields[name]
    return None


def decoded(value: Any) -> Any:
    """A list or object that was stored as text: JSON, or the Python literal that pandas puts in a CSV cell."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{", '"[', '"{', "null")):
        return value
    with suppress(ValueError):
        return decoded(json.loads(text, strict=False))
    with suppress(ValueError, SyntaxError, TypeError, MemoryError):
        # Only what Python itself printed: it would read NumPy's ['a' 'b'] as one string.
        if len(text) < MAX_LITERAL and repr(literal := ast.literal_eval(text)) == text:
            return literal
    return value


def transposed(table: Any) -> list[Fields] | None:
    """The rows of an object that holds a list, or an object by row label, for each column."""
    if not isinstance(table, dict) or not table:
        return None
    columns = list(table.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return [{name: column[label] for name, column in table.items()} for label in columns[0]]
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(table, values, strict=True)) for values in zip(*columns, strict=True)]
    return None


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value
