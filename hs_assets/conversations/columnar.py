"""Column names and tables of columns, as both the readers and the formats meet them."""

from functools import lru_cache
from typing import Any


def plain_name(key: Any) -> str:
    """Return a column's name in lower case, with underscores for spaces and hyphens."""
    return _plain_text(str(key))


@lru_cache(maxsize=1024)
def _plain_text(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def columns_to_rows(table: Any) -> list[dict[str, Any]] | None:
    """Return the rows of an object that holds, for each column, a list or an object by row label. Else return None."""
    if not isinstance(table, dict) or not table:
        return None
    columns = list(table.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return [{name: column[label] for name, column in table.items()} for label in columns[0]]
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(table, values, strict=True)) for values in zip(*columns, strict=True)]
    return None
