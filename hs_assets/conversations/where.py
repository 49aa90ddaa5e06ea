"""Keep the rows whose fields have the values that `where` asks for."""

import glob
import re
from fnmatch import fnmatchcase
from typing import Any

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats.columns import column_value
from hs_assets.conversations.formats.fields import decoded
from hs_assets.conversations.record_fields import nested_fields

NOT_WANTED = "left out by `where`"
WHOLE_FLOAT = re.compile(r"-?\d+\.0")  # one gap turns a table's whole numbers into floats


class RowFilter:
    """The conditions of a dataset's `where`, all of which a row must meet."""

    def __init__(self, where: dict[str, Any]) -> None:
        self._conditions = {name: _Condition(wanted) for name, wanted in where.items()}
        self.unseen_fields = set(where)  # those that no row has had so far

    def check(self, record: Any) -> None:
        """Raise InvalidRow if the record fails a condition. The error names the field, but not its value."""
        values = {name: _field_value(record, name) for name in self._conditions}
        self.unseen_fields -= {name for name, value in values.items() if value is not None}
        for name, value in values.items():
            if not self._conditions[name].holds(value):
                raise InvalidRow(NOT_WANTED, f"it has no {name}" if value is None else f"by its {name}")


class _Condition:
    """One value, a list of values, or `{not: ...}` around either."""

    def __init__(self, wanted: Any) -> None:
        self._is_negated = isinstance(wanted, dict)
        values = _as_list(wanted["not"] if self._is_negated else wanted)
        self._accepts_absent = None in values
        texts = [_as_text(value) for value in values if value is not None]
        self._texts = {text for text in texts if "*" not in text}
        self._patterns = ["*".join(map(glob.escape, text.split("*"))) for text in texts if "*" in text]

    def holds(self, value: Any) -> bool:
        """Return whether a field's value meets the condition. A list matches if any of its items does."""
        items = [value, *_as_list(decoded(value))] if isinstance(value, str) else _as_list(value)
        is_match = self._accepts_absent if value is None else any(map(self._matches, items))
        return is_match != self._is_negated

    def _matches(self, value: Any) -> bool:
        text = _as_text(value)
        if WHOLE_FLOAT.fullmatch(text) and text.removesuffix(".0") in self._texts:
            return True
        return text in self._texts or any(fnmatchcase(text, pattern) for pattern in self._patterns)


def _field_value(record: Any, name: str) -> Any:
    """Return the value of the least deeply nested field of this name, or None."""
    values = (column_value(fields, name) for fields in nested_fields(record))
    return next((value for value in values if value is not None), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_text(value: Any) -> str:
    """Return a value as it is compared, so that a condition means the same in JSON, in Parquet and in CSV."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value)
    return text.lower() if text in ("True", "False", "TRUE", "FALSE") else text
