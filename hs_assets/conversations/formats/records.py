"""Regroup the records of a file into rows, each of which holds one conversation or one call to a model."""

import re
from dataclasses import dataclass, field
from typing import Any

from hs_assets.conversations.conversation import NOT_A_CALL, InvalidRow, Rows, TextLine
from hs_assets.conversations.formats import bedrock, columns, otel, sglang, vllm
from hs_assets.conversations.formats.batch import CALL_IDS
from hs_assets.conversations.formats.envelopes import GAP, opened
from hs_assets.conversations.formats.fields import Fields, decoded
from hs_assets.conversations.formats.nesting import stream_format
from hs_assets.conversations.formats.traces import holds_call, split_record

MAX_WAITING_SIZE = 32 << 20  # characters of the records that wait for the rest of their call
SIZE_OF_A_CALL = 1000  # what a waiting call costs besides its text
WRAPPERS = ("chunk", "event", "data")
EVENT_KEYS = {"choices", "candidates", "type", "stream", *WRAPPERS, *bedrock.EVENTS}
PROMPT_KEYS = {*columns.MESSAGES, *columns.PROMPTS, "input", "request"} - {"data"}
TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)?")
NO_ID = ""  # stands for the stream whose events follow their request, and name no id


def assemble(records: Rows) -> Rows:
    """Yield the rows that the records of one file add up to, each with its place."""
    waiting = _WaitingCalls()
    for place, record in records:
        if waiting.calls or not isinstance(record, dict) or not EVENT_KEYS.isdisjoint(record):
            yield from waiting.add(place, record)
        else:
            for row in split_record(record):
                if "body" in row:
                    yield from waiting.add_row(place, row)
                else:
                    yield place, row
    yield from waiting.finish_all()


@dataclass
class _PartialCall:
    place: str
    fields: Fields = field(default_factory=dict)
    events: list[Fields] | None = None  # those of a stream
    size: int = SIZE_OF_A_CALL


class _WaitingCalls:
    """The calls of which more records may come, by their ids. Beyond a limit, the oldest are given as they are."""

    def __init__(self) -> None:
        self.calls: dict[str, _PartialCall] = {}
        self._size = 0

    def add(self, place: str, record: Any) -> Rows:
        """Take a record, and yield the rows that are now complete."""
        is_data_line = isinstance(record, TextLine) and record.startswith("data:")
        if isinstance(record, TextLine):
            if record.startswith(("event:", ":", "data: [DONE]", "data:[DONE]")):
                return
            if line := vllm.parse_line(record):
                yield from self._add_vllm_line(place, line[0], line[1] | _time_in(record), len(record))
                return
            record = _data_in(record) if is_data_line else _record_in(record)
        if found := (NO_ID, record) if is_data_line else self._event_in(record):
            call_id, event = found
            call = self._call(call_id, place, len(str(event)))
            call.events = call.events or []
            call.events.append(event)
        else:
            yield from self._finish(NO_ID)
            if isinstance(record, dict) and record.get("stream") is True and _is_bare_request(record):
                call = self._call(NO_ID, place, 0)
                call.fields = record
                call.events = []
            else:
                for row in split_record(record):
                    yield from self.add_row(place, row)
        yield from self._make_room()

    def add_row(self, place: str, row: Any) -> Rows:
        """Yield the row, unless it is one message of a span. Those are gathered until the span's answer comes."""
        found = otel.message_event(row)
        if not found:
            yield place, row
            return
        span_id, event = found
        call = self._call(span_id, place, len(str(event)))
        call.fields = call.fields or {key: value for key, value in row.items() if key != "body"}
        call.fields.setdefault("events", []).append(event)
        if event["name"] == otel.CHOICE_EVENT:
            yield from self._finish(span_id)
        yield from self._make_room()

    def finish_all(self) -> Rows:
        for call_id in list(self.calls):
            yield from self._finish(call_id)

    def _event_in(self, record: Any) -> tuple[str, Fields] | None:
        """Return the id of a call and one event of its stream, or None if the record is not such an event."""
        if not isinstance(record, dict) or not PROMPT_KEYS.isdisjoint(record):
            return None
        call_id = next((str(record[name]) for name in CALL_IDS if record.get(name) is not None), NO_ID)
        is_open = call_id in self.calls
        wrapped = (decoded(record.get(name)) for name in WRAPPERS if call_id)
        event = next((inner for inner in wrapped if isinstance(inner, dict)), record)
        wire = stream_format(event)
        # Some formats' events look like whole responses, which are rows as they stand.
        if wire and (is_open or "chunk" in record or not wire.is_response(event)):
            return call_id, event
        is_filler = event.get("type") == "ping" or event.get("choices") == [] or event.keys() == {"metadata"}
        return (call_id, event) if is_open and is_filler else None

    def _add_vllm_line(self, place: str, call_id: str, fields: Fields, size: int) -> Rows:
        call_id = vllm.prompt_id(call_id, self.calls)
        call = self._call(call_id, place, size)
        call.fields |= fields
        if vllm.is_complete(call.fields):
            yield from self._finish(call_id)
        yield from self._make_room()

    def _call(self, call_id: str, place: str, size: int) -> _PartialCall:
        if call_id not in self.calls:
            self.calls[call_id] = _PartialCall(place)
            self._size += SIZE_OF_A_CALL
        self.calls[call_id].size += size
        self._size += size
        return self.calls[call_id]

    def _make_room(self) -> Rows:
        while self._size > MAX_WAITING_SIZE:
            yield from self._finish(next(iter(self.calls)))

    def _finish(self, call_id: str) -> Rows:
        call = self.calls.pop(call_id, None)
        if not call:
            return
        self._size -= call.size
        if "events" in call.fields:
            yield call.place, call.fields
        elif call.events is None:
            yield call.place, vllm.to_row(call_id, call.fields)
        else:
            row = call.fields if call_id == NO_ID else {"request_id": call_id}
            yield call.place, row | {"response": call.events} if call.events else row


def _record_in(line: str) -> Any:
    """Return the record that a line of text holds after its prefix, or an InvalidRow."""
    if record := sglang.finished_request(line):
        return _time_in(line) | record if isinstance(record, dict) else record
    value = opened(line[line.find("{") :].strip()) if "{" in line and not vllm.BODY.search(line, 0, 400) else None
    if isinstance(value, dict) and (holds_call(value) or stream_format(value) or "chunk" in value):
        return _time_in(line[: line.find("{")]) | value
    return InvalidRow(NOT_A_CALL)


def _data_in(line: str) -> Fields:
    """Return the event on a stream's `data:` line. A damaged one leaves a gap in the answer, and says so."""
    event = decoded(line.removeprefix("data:"))
    return event if isinstance(event, dict) else GAP


def _time_in(line: str) -> Fields:
    """Return the time at the start of a line as a column, or nothing if it has none with a year."""
    found = TIME.search(line, 0, 60)
    return {"timestamp": found[0]} if found else {}


def _is_bare_request(record: Fields) -> bool:
    return record.keys().isdisjoint((*CALL_IDS, "response", "output", "choices"))
