"""Split a record that holds several rows: a batch of spans, a trace with its steps, or a list of recorded calls."""

from typing import Any

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.formats import columns, logs, otel, spans
from hs_assets.conversations.formats.batch import ANY_COLUMNS
from hs_assets.conversations.formats.fields import Fields, fields_of
from hs_assets.conversations.formats.nesting import CONTENT_NAMES, MAX_DEPTH, nodes_of, stream_format

NOT_SPLIT = {*CONTENT_NAMES, "choices", "candidates", "content", "input", "output", "attributes", "events", "links"}


class Step(dict[Any, Any]):
    """A span or a call that was taken out of a record. `around` holds the objects that it lay in, the nearest first."""

    around: tuple[Fields, ...] = ()


def split_record(record: Any) -> list[Any]:
    """Return the rows in a record, which is most often one row itself."""
    if not isinstance(record, dict):
        return [record]
    instances = record.get("instances")  # Self-Instruct lists several examples under one instruction
    if isinstance(instances, list) and instances and all(isinstance(instance, dict) for instance in instances):
        shared = {key: value for key, value in record.items() if key != "instances"}
        return [shared | instance for instance in instances]
    if not _has_lists_of_objects(record, 0):
        return [_with_plain_attributes(record) if "attributes" in record else record]
    try:
        return _rows(record, 0) if not logs.turn_list(fields_of(record), columns.MESSAGES) else [record]
    except RecursionError:
        return [record]


def holds_call(record: Fields) -> bool:
    """Return whether the record holds a request to a model, or a response."""
    fields = fields_of(record)
    try:
        return logs.find_call(record, fields, ANY_COLUMNS).is_logged or bool(logs.turn_list(fields, logs.TURN_LISTS))
    except (InvalidRow, RecursionError):
        return False


def _has_lists_of_objects(record: Fields, depth: int) -> bool:
    for name, value in record.items():
        if name in NOT_SPLIT:
            continue
        if type(value) is list and value and type(value[0]) is dict:
            return True
        if type(value) is dict and depth < MAX_DEPTH and _has_lists_of_objects(value, depth + 1):
            return True
    return False


def _rows(record: Fields, depth: int) -> list[Any]:
    """Return the spans and calls in the record's lists, after the record itself if it is one too."""
    rest, inner = _take_steps(record, depth)
    rest = _with_plain_attributes(rest)
    inner = [row if isinstance(row, Step) else Step(row) for row in inner]
    for step in inner:
        step.around += (rest,)
    return [rest, *inner] if not inner or _is_step(rest, needs_kind=True) else inner


def _take_steps(record: Fields, depth: int) -> tuple[Fields, list[Any]]:
    """Return the record without its lists of spans and calls, at any depth, and the rows in those lists."""
    rest = dict(record)
    rows: list[Any] = []
    for name, value in record.items() if depth < MAX_DEPTH else ():
        if name in NOT_SPLIT or logs.OTHER_CALL.search(str(name)):
            continue
        if isinstance(value, dict):
            rest[name], inner = _take_steps(value, depth + 1)
            rows += inner
        elif isinstance(value, list) and _may_hold_steps(value):
            inner = [row for item in value for row in _rows(item, depth + 1)]
            if any(_is_step(row, needs_kind=False) for row in inner):
                rows += inner
                del rest[name]
    return rest, rows


def _may_hold_steps(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) for item in items) and not stream_format(items[0])


def _is_step(record: Fields, needs_kind: bool) -> bool:
    """Return whether the record is a span, or a call with its answer. A trace that only has an id is neither."""
    fields = fields_of(record)
    if fields.keys() & {"span_id", "spanid"} or spans.kind_of(nodes_of(record, fields)):
        return True
    try:
        call = logs.find_call(record, fields, ANY_COLUMNS)
    except InvalidRow:
        return False
    has_turns = call.request or logs.turn_list(fields, logs.TURN_LISTS)
    return bool(has_turns and (call.response or (not needs_kind and columns.answer_columns(call.fields))))


def _with_plain_attributes(record: Fields) -> Fields:
    """Return a span with OTLP's list of attributes as an object, so that a recipe can name them."""
    if not otel.is_attribute_list(record.get("attributes")):
        return record
    return record | {"attributes": otel.from_otlp(record["attributes"])}
