"""Parquet files of an artifact, written and read a few rows at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from hs_assets.store.artifacts import Artifact, Writer

ROWS_PER_GROUP = 256


def write_table(writer: Writer, name: str, schema: pa.Schema, rows: Iterable[dict[str, Any]]) -> None:
    """Write the rows as a Parquet file, with one row group in memory at a time."""
    rows = iter(rows)
    with writer.create(name) as stream, pq.ParquetWriter(stream, schema, compression="zstd") as table:
        while group := list(islice(rows, ROWS_PER_GROUP)):
            table.write_table(pa.Table.from_pylist(group, schema))


def open_parquet(stream: IO[bytes]) -> pq.ParquetFile:
    """Return a reader that does not read ahead.

    Arrow would do that in threads of its own. One that lets go of the stream while Python exits aborts the process.
    """
    return pq.ParquetFile(stream, pre_buffer=False)


def read_table(artifact: Artifact, name: str, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a committed Parquet file in small batches."""
    with artifact.open(name) as stream:
        yield from open_parquet(stream).iter_batches(ROWS_PER_GROUP, columns=columns, use_threads=False)
