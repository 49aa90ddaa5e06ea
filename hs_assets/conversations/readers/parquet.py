"""Decode a Parquet file in batches of bounded size.

Its metadata gives the size of the pages. A page may name one long entry of its dictionary any number of times, so
the dictionary's indices are read first, to see how large the rows will be.
"""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from hs_assets.conversations.conversation import MAX_ROW_SIZE
from hs_assets.conversations.readers.arrow_sizes import row_sizes
from hs_assets.conversations.readers.expansion import ExpansionLimit

BATCH_ROWS = 64
SIZING_ROWS = 1024
MAX_DECODED_ROW = 8 * MAX_ROW_SIZE  # a row up to this size can be decoded, and then dropped
# What a row and a value cost to read, even if they are empty.
ROW_BYTES = 256
VALUE_BYTES = 8
OPTIONS = {"buffer_size": 1 << 20, "pre_buffer": False}


def parquet_batches(stream: IO[bytes], limit: ExpansionLimit) -> Iterator[pa.RecordBatch]:
    """Yield the file's rows in order. Raises ValueError before decoding what is past a limit."""
    file = pq.ParquetFile(stream, **OPTIONS)
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    sizes = [_least_size(group, file.schema) for group in groups]
    limit.check(sum(sizes))
    text_columns = [number for number, column in enumerate(file.schema) if column.physical_type == "BYTE_ARRAY"]
    # A column of JSON is left as a dictionary only if it is read as plain text.
    indexed = pq.ParquetFile(
        stream, metadata=file.metadata, read_dictionary=text_columns, arrow_extensions_enabled=False, **OPTIONS
    )
    first_row = 1
    for number, (group, size) in enumerate(zip(groups, sizes, strict=True)):
        mean = size / max(group.num_rows, 1)
        largest = mean + sum(_largest_row(indexed, number, column, mean, limit) for column in text_columns)
        if largest > MAX_DECODED_ROW:
            last_row = first_row + group.num_rows - 1
            raise ValueError(f"one of its rows {first_row:,} to {last_row:,} is far over the limit of 16 MiB")
        yield from file.iter_batches(_rows_per_batch(largest, BATCH_ROWS), [number], use_threads=False)
        first_row += group.num_rows


def _least_size(group: Any, schema: Any) -> int:
    """Return the bytes of a row group as far as its metadata shows them."""
    size = ROW_BYTES * group.num_rows
    for number in range(group.num_columns):
        chunk = group.column(number)
        fixed_length = schema.column(number).length or 0
        size += max(chunk.total_uncompressed_size, chunk.num_values * max(VALUE_BYTES, fixed_length))
    return size


def _largest_row(indexed: pq.ParquetFile, group: int, column: int, mean: float, limit: ExpansionLimit) -> float:
    """Return the most bytes that one row takes from a column's dictionary, or 0 if it has none."""
    chunk = indexed.metadata.row_group(group).column(column)
    if any(encoding.startswith("DELTA") for encoding in chunk.encodings):
        # Each value may repeat the one before, and pyarrow cannot measure these without decoding them.
        return min(chunk.total_uncompressed_size, MAX_ROW_SIZE)
    if not chunk.has_dictionary_page:
        return 0
    largest = total = 0.0
    entries = None
    batches = indexed.iter_batches(
        _rows_per_batch(mean, SIZING_ROWS), [group], [chunk.path_in_schema], use_threads=False
    )
    for batch in batches:
        sizes = row_sizes(batch.to_struct_array())
        largest = max(largest, sizes.max(initial=0))
        total += sizes.sum()
        limit.check(total)
        # A writer whose dictionary is full writes the rest plainly, which adds entries to the one that is read.
        before = entries
        entries = _dictionary_size(batch.column(0))
        if before is not None and entries > before:
            break
    return largest


def _dictionary_size(array: pa.Array) -> int:
    """Return the length of the dictionary at the bottom of a column that has one leaf."""
    if pa.types.is_dictionary(array.type):
        return len(array.dictionary)
    if pa.types.is_struct(array.type):
        return _dictionary_size(array.field(0))
    return _dictionary_size(array.values) if pa.types.is_nested(array.type) else 0


def _rows_per_batch(row_size: float, most: int) -> int:
    """Return how many rows of this size make a batch."""
    return max(1, min(most, int(MAX_ROW_SIZE // max(row_size, 1))))
