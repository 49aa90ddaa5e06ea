"""Recognise requests and results that are logged apart and share an id, as in the files of a Batch API."""

from typing import Any, NamedTuple

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats import columns, logs
from hs_assets.conversations.formats.fields import decoded, fields_of
from hs_assets.conversations.formats.messages import is_turn, role_of
from hs_assets.recipe.data import Columns

CALL_IDS = ("custom_id", "request_id", "requestId", "recordId", "correlation_id", "call_id", "key")
ANY_CALL_ID = frozenset(CALL_IDS)
OUTCOMES = {*columns.ANSWERS, *logs.RESPONSES, "error"}
PROMPTS = {*columns.MESSAGES, *logs.PROMPT_COLUMNS, "modelinput"} - {"data", "user", "message"}
ANY_COLUMNS = Columns()


class Half(NamedTuple):
    """A row that holds only the request, or only the result, of the call with this id."""

    id: str
    is_request: bool


def half_of(row: Any) -> Half | None:
    """Return which half of a call the row is, or None for any other row."""
    if not isinstance(row, dict) or ANY_CALL_ID.isdisjoint(row):
        return None
    call_id = next((row[name] for name in CALL_IDS if isinstance(row.get(name), str | int)), None)
    fields = fields_of(row)
    has_outcome = not OUTCOMES.isdisjoint(fields)
    has_prompt = not PROMPTS.isdisjoint(fields)
    if call_id is None or (has_outcome and has_prompt):
        return None
    try:
        call = logs.find_call(row, fields, ANY_COLUMNS)
    except (InvalidRow, RecursionError):
        return None
    has_outcome = has_outcome or bool(call.response) or not columns.ANSWERS.isdisjoint(call.fields)
    is_request = call.is_request or (("model" in call.fields or bool(call.request)) and _asks(call))
    if is_request == has_outcome or (has_outcome and (call.request or has_prompt)):
        return None
    return Half(str(call_id), is_request)


def joined(request: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    """Return the two halves of a call as one row. What the result has under one of the request's names moves aside."""
    moved = {key: value for key, value in result.items() if request.get(key) not in (None, value)}
    given = {key: value for key, value in request.items() if value is not None}
    statuses = {key: result[key] for key in ("status", "status_code", "error") if key in result}
    return result | given | statuses | ({"outcome": moved} if moved else {})


def _asks(call: logs.Call) -> bool:
    """Return whether the turns end before an answer, as those of a request do."""
    turns = decoded(call.fields.get("messages"))
    return isinstance(turns, list) and bool(turns) and is_turn(turns[-1]) and role_of(turns[-1]) != "assistant"
