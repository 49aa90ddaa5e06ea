"""Read the rows of Parquet and Arrow files, as the JSON values that they were made from."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from hs_assets.conversations.conversation import MAX_ROW_SIZE, TOO_LARGE, InvalidRow, Rows
from hs_assets.conversations.readers.arrow_sizes import row_sizes
from hs_assets.conversations.readers.expansion import ExpansionLimit
from hs_assets.conversations.readers.parquet import BATCH_ROWS, ROW_BYTES, parquet_batches


def read_parquet(stream: IO[bytes], limit: ExpansionLimit) -> Rows:
    """Yield each row of a Parquet file with its place."""
    return _numbered_rows(parquet_batches(stream, limit), limit)


def read_arrow(stream: IO[bytes], limit: ExpansionLimit) -> Rows:
    """Yield each row, with its place, of a Feather file or of an Arrow stream such as `save_to_disk` writes."""
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if not is_file:
        return _numbered_rows(pa.ipc.open_stream(stream), limit)
    file = pa.ipc.open_file(stream)
    return _numbered_rows(map(file.get_batch, range(file.num_record_batches)), limit)


def _numbered_rows(batches: Iterable[pa.RecordBatch], limit: ExpansionLimit) -> Rows:
    number = 0
    total = 0.0
    for batch in batches:
        total += ROW_BYTES * len(batch)
        limit.check(total)  # before measuring, which takes memory for each row
        sizes = row_sizes(batch.to_struct_array())
        total += sizes.sum()
        limit.check(total)
        for start in range(0, len(batch), BATCH_ROWS):
            for row in _rows(batch.slice(start, BATCH_ROWS), sizes[start : start + BATCH_ROWS]):
                number += 1
                yield f"row {number}", row


def _rows(batch: pa.RecordBatch, sizes: np.ndarray) -> Iterator[Any]:
    """Yield each row as a dict, or as an InvalidRow if it is too large or cannot be converted."""
    problem = InvalidRow(TOO_LARGE)
    if sizes.sum() <= MAX_ROW_SIZE:
        try:
            columns = list(map(_values, batch.columns))
        except UnicodeDecodeError:
            problem = InvalidRow("not UTF-8")
        except (ValueError, OverflowError, RecursionError) as error:
            problem = InvalidRow("unreadable value", str(error)[:80])
        else:
            yield from (dict(zip(batch.schema.names, values, strict=True)) for values in zip(*columns, strict=True))
            return
    if len(batch) == 1:
        yield problem
    else:  # convert one row at a time, to find the bad ones
        for number in range(len(batch)):
            yield from _rows(batch.slice(number, 1), sizes[number : number + 1])


def _values(column: pa.Array) -> list[Any]:
    if "[ns" in str(column.type):  # without pandas, pyarrow refuses a time that has nanoseconds
        column = column.cast(_in_microseconds(column.type), safe=False)
    return [_to_json_value(value, column.type) for value in column.to_pylist()]


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.StructType):
        return pa.struct([field.with_type(_in_microseconds(field.type)) for field in kind])
    if isinstance(kind, pa.ListType | pa.LargeListType):
        return pa.large_list(_in_microseconds(kind.value_type))
    return {pa.TimestampType: pa.timestamp("us"), pa.DurationType: pa.duration("us")}.get(type(kind), kind)


def _to_json_value(value: Any, kind: pa.DataType) -> Any:
    """Return the value as plain JSON data, without the nulls of its structs.

    A struct has the fields of every row in the file, so a null in it is padding. A null in a map or in JSON is not.
    """
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(kind, pa.StructType):
        return {key: _to_json_value(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(kind, pa.MapType):
        return {key: _to_json_value(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type") and not pa.types.is_primitive(kind.value_type):
        return [_to_json_value(item, kind.value_type) for item in value]
    return value
