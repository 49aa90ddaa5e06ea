"""Read what Python's `repr` prints of dataclasses and SDK objects. The text is parsed, and never evaluated."""

import ast
import re
from contextlib import suppress
from typing import Any

from hs_assets.conversations.formats.fields import MAX_LITERAL

# An unclosed string matches too. Otherwise it would be scanned again from each of its escaped quotes.
STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
ELIDED = "..."
# Outside its strings, a repr may have two things that are not Python: <Enum.member: 1>, and a gap in a long value.
NOT_PYTHON = re.compile(rf"{STRING}|<[^<>]{{1,200}}>| \.\.\. ")


def from_repr(text: str) -> Any:
    """Return the value that the text prints, with each object as a dict of its fields, or None if it is no repr.

    A value of which the middle is left out becomes `[ELIDED]`.
    """
    if len(text) < MAX_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return _value(ast.parse(NOT_PYTHON.sub(_as_python, text), mode="eval").body)
    return None


def _as_python(found: re.Match[str]) -> str:
    if found[0].startswith("<"):
        return repr(found[0].partition(": ")[2].strip("'>"))  # an enum's value
    return " + " if found[0].startswith(" ") else found[0]


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant():
            return node.value
        case ast.List() | ast.Tuple():
            return [_value(item) for item in node.elts]
        case ast.Dict():
            return {_value(key): _value(value) for key, value in zip(node.keys, node.values, strict=True)}
        case ast.Call(keywords=[], args=[*_, last]):  # such as array('q', [1, 2])
            return _value(last)
        case ast.Call():
            fields = {keyword.arg: _value(keyword.value) for keyword in node.keywords}
            name = ast.unparse(node.func)
            return {"type": name} | fields if name.endswith("Message") and "role" not in fields else fields
        case ast.UnaryOp():
            return ast.literal_eval(node) if isinstance(node.operand, ast.Constant) else None
        case ast.BinOp():
            return [ELIDED]
    return None
