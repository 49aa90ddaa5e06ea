"""Parquet files of an artifact, written and read a few rows at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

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


def read_table(artifact: Artifact, name: str, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a committed Parquet file in small batches."""
    with artifact.open(name) as stream:
        yield from pq.ParquetFile(stream).iter_batches(ROWS_PER_GROUP, columns=columns, use_threads=False)
