"""Recognise requests and results that are logged apart and share an id, as in the files of a Batch API."""

from typing import Any, NamedTuple


class Half(NamedTuple):
    """A row that holds only the request, or only the result, of the call with this id."""

    id: str
    is_request: bool


def half_of(row: Any) -> Half | None:
    """Return which half of a call the row is, or None for any other row."""
    if not isinstance(row, dict) or "custom_id" not in row or ("body" in row) == ("response" in row):
        return None
    return Half(str(row["custom_id"]), "body" in row)


def joined(request: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    """Return the two halves of a call as one row."""
    return result | request
