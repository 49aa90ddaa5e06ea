"""Find a field of a logged record, such as its model or its time, wherever a gateway has nested it."""

from collections.abc import Iterator
from typing import Any

from hs_assets.conversations.formats.fields import Fields, decoded, fields_of, unflattened
from hs_assets.conversations.formats.otel import from_otlp
from hs_assets.conversations.formats.traces import Step

MAX_LEVELS = 4
# What users and models write lies under these keys. It must not pass for a field of the record.
WRITTEN = frozenset(
    {"messages", "message", "conversations", "prompt", "completion", "content", "contents", "text", "choices"}
    | {"candidates", "arguments", "tools", "functions", "question", "answer", "instruction", "instructions", "system"}
)


def nested_fields(record: Any) -> Iterator[Fields]:
    """Yield the fields of the record, and then those of the objects inside it, the least deeply nested first.

    Those of the trace that it came from are last.
    """
    level = [record]
    for _ in range(MAX_LEVELS):
        deeper: list[Any] = []
        for value in map(from_otlp, map(decoded, level)):
            if isinstance(value, list) and value:  # the first event of a stream speaks for all of them
                value = value[0]
            if isinstance(value, dict):
                fields = fields_of(value)
                yield fields
                deeper += (inner for name, inner in unflattened(fields).items() if name not in WRITTEN)
        level = deeper
    for outer in record.around if isinstance(record, Step) else ():
        yield from nested_fields(outer)
