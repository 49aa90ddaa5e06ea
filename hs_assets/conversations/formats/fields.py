"""Look up values in rows, whatever their letter case, their nulls, and whether they store JSON as text."""

import ast
import json
from contextlib import suppress
from typing import Any

from hs_assets.conversations.columnar import plain_name

Fields = dict[str, Any]

MAX_LITERAL = 1 << 20  # a syntax tree takes far more memory than its text


def fields_of(row: dict[Any, Any]) -> Fields:
    """Return a row's values by their plain names, without the nulls, NaNs and empty cells with which tables pad."""
    return {plain_name(key): value for key, value in row.items() if value == value and value not in (None, "", [], {})}


def first_of(fields: Fields, *names: str) -> Any:
    """Return the value of the first of these names that the row has, or None."""
    for name in names:
        if name in fields:
            return fields[name]
    return None


def decoded(value: Any) -> Any:
    """Return the list or object that a text holds, or else the value as it is.

    The text may be JSON, or the Python literal that pandas puts in a CSV cell.
    """
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not text.startswith(("[", "{", '"[', '"{', "null")):
        return value
    with suppress(ValueError):
        return decoded(json.loads(text, strict=False))
    if len(text) < MAX_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            literal = ast.literal_eval(text)
            if repr(literal) == text:  # only what Python itself printed: NumPy's ['a' 'b'] would become one string
                return literal
    return value


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Return a copy without the keys whose value is null, at any depth, except for the keys in `keep`."""
    if isinstance(value, dict):
        return {key: without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value
