"""Look up values in rows, whatever their letter case, their nulls, and whether they store JSON as text."""

import ast
import json
from contextlib import suppress
from typing import Any

from hs_assets.conversations.columnar import plain_name

Row = dict[Any, Any]  # as it was read
Fields = dict[str, Any]  # an object's values by their plain names, without the empty ones

MAX_LITERAL = 1 << 20  # a syntax tree takes far more memory than its text
MAX_KEY_STEPS = 16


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


def unflattened(row: dict[Any, Any]) -> dict[Any, Any]:
    """Return an object with its dotted keys made into nested objects, or into lists where the steps are numbers."""
    if not any(isinstance(key, str) and "." in key for key in row):
        return row
    plain: dict[Any, Any] = {}
    groups: dict[str, dict[Any, Any]] = {}
    for key, value in row.items():
        head, _, rest = str(key).partition(".")
        if rest and rest.count(".") < MAX_KEY_STEPS:
            groups.setdefault(head, {})[rest] = value
        else:
            plain[key] = value
    for head, group in groups.items():
        nested = unflattened(group)
        if all(step.isdecimal() and len(step) < 9 for step in nested):
            plain[head] = [nested[step] for step in sorted(nested, key=int)]
        elif isinstance(plain.get(head) or {}, dict):
            plain[head] = (plain.get(head) or {}) | nested
    return plain


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Return a copy without the keys whose value is null, at any depth, except for the keys in `keep`."""
    if isinstance(value, dict):
        return {key: without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value
