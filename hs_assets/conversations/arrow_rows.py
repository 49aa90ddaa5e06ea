"""The rows of Parquet and Arrow files, as the JSON that they were made from."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from hs_assets.conversations.conversation import MAX_ROW_SIZE, TOO_LARGE, Rows, Unusable
from hs_assets.conversations.shapes import Shapes

BATCH_ROWS = 64


def read_parquet(stream: IO[bytes], shapes: Shapes) -> Rows:
    return _numbered(_parquet_batches(pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)))


def read_arrow(stream: IO[bytes], shapes: Shapes) -> Rows:
    """Feather files, and the streams that `save_to_disk` writes."""
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if not is_file:
        return _numbered(pa.ipc.open_stream(stream))
    file = pa.ipc.open_file(stream)
    return _numbered(map(file.get_batch, range(file.num_record_batches)))


def _parquet_batches(file: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        fitting = MAX_ROW_SIZE * group.num_rows // max(group.total_byte_size, 1)
        yield from file.iter_batches(max(1, min(BATCH_ROWS, fitting)), [number], use_threads=False)


def _numbered(batches: Iterable[pa.RecordBatch]) -> Rows:
    slices = (batch.slice(start, BATCH_ROWS) for batch in batches for start in range(0, len(batch), BATCH_ROWS))
    return ((f"row {n}", row) for n, row in enumerate((row for batch in slices for row in _rows(batch)), 1))


def _rows(batch: pa.RecordBatch) -> Iterator[Any]:
    problem = Unusable(TOO_LARGE)
    if _fits(batch):
        try:
            columns = list(map(_values, batch.columns))
        except UnicodeDecodeError:
            problem = Unusable("not UTF-8")
        except (ValueError, OverflowError, RecursionError) as error:
            problem = Unusable("unreadable value", str(error)[:80])
        else:
            yield from (dict(zip(batch.schema.names, values, strict=True)) for values in zip(*columns, strict=True))
            return
    if len(batch) == 1:
        yield problem
    else:  # find the rows at fault
        for number in range(len(batch)):
            yield from _rows(batch.slice(number, 1))


def _fits(batch: pa.RecordBatch) -> bool:
    if batch.nbytes <= MAX_ROW_SIZE:
        return True
    # A slice of a dictionary or a view counts all the text that it shares with other rows.
    shares = len(batch) == 1 and any(
        word in str(kind) for kind in batch.schema.types for word in ("dictionary", "_view")
    )
    with suppress(ValueError, OverflowError):
        return shares and len(str(batch.to_pylist())) <= MAX_ROW_SIZE
    return True  # and converting it again names the fault


def _values(column: pa.Array) -> list[Any]:
    if "[ns" in str(column.type):  # without pandas, pyarrow refuses a time that has nanoseconds
        column = column.cast(_in_microseconds(column.type), safe=False)
    return [_plain(value, column.type) for value in column.to_pylist()]


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.StructType):
        return pa.struct([field.with_type(_in_microseconds(field.type)) for field in kind])
    if isinstance(kind, pa.ListType | pa.LargeListType):
        return pa.large_list(_in_microseconds(kind.value_type))
    return {pa.TimestampType: pa.timestamp("us"), pa.DurationType: pa.duration("us")}.get(type(kind), kind)


def _plain(value: Any, kind: pa.DataType) -> Any:
    """A struct has the fields of every row in the file, so a null in it is padding. One in a map or in JSON is not."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(kind, pa.StructType):
        return {key: _plain(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(kind, pa.MapType):
        return {key: _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type") and not pa.types.is_primitive(kind.value_type):
        return [_plain(item, kind.value_type) for item in value]
    return value
