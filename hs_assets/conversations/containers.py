"""Stream the rows of a file, whatever they mean."""

import codecs
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from hs_assets.conversations.conversation import Unusable
from hs_assets.errors import UserError, first_line

MAX_ROW_BYTES = 16 << 20

# Each row comes with its place in the file. One that cannot be parsed comes as its `Unusable`.
Rows = Iterator[tuple[str, Any]]


def read_rows(stream: IO[bytes], name: str) -> Rows:
    try:
        yield from READERS[suffix(name)](stream)
    except (ijson.JSONError, pa.ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {name}: {first_line(error)}. Mend or replace the file.") from None


def suffix(name: str) -> str:
    return "." + name.rpartition(".")[2].lower()


def _json(stream: IO[bytes]) -> Rows:
    """An array, or one value a line, or values spread over lines. People give any of them either suffix."""
    opening = stream.read(4096)
    if b"\0" in opening:
        raise ValueError("it is not UTF-8 text, so save it as UTF-8")
    stream.seek(len(codecs.BOM_UTF8) if opening.startswith(codecs.BOM_UTF8) else 0)
    text = opening.removeprefix(codecs.BOM_UTF8).lstrip()
    if text.startswith(b"["):
        return _json_values(stream, "item")
    return _json_values(stream, "") if text.split(b"\n")[0].strip() == b"{" else _json_lines(stream)


def _json_lines(stream: IO[bytes]) -> Rows:
    number = 0
    while line := stream.readline(MAX_ROW_BYTES + 1):
        number += 1
        if len(line) > MAX_ROW_BYTES:
            while line and not line.endswith(b"\n"):
                line = stream.readline(MAX_ROW_BYTES)
            yield f"line {number}", Unusable("over 16 MiB")
        elif line.strip():
            yield f"line {number}", _parse(line)


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"), strict=False)
    except UnicodeDecodeError:
        return Unusable("not UTF-8", "save the file as UTF-8")
    except ValueError as error:
        return Unusable("not JSON", getattr(error, "msg", ""))
    except RecursionError:
        return Unusable("nested too deeply")


def _json_values(stream: IO[bytes], prefix: str) -> Rows:
    bounded, number = _Bounded(stream), 0
    try:
        for number, row in enumerate(ijson.items(bounded, prefix, multiple_values=True, use_float=True), 1):
            bounded.used = 0
            yield f"row {number}", row
    except (ijson.JSONError, ValueError) as error:
        problem = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise ValueError(f"after row {number}, it is not valid UTF-8 JSON: {problem.splitlines()[0]}") from None


class _Bounded:
    """Stops the parser before one value can fill the memory."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.used = stream, 0

    def read(self, size: int) -> bytes:
        self.used += size
        if self.used > MAX_ROW_BYTES:
            raise OSError("one of its rows is over 16 MiB")
        return self.stream.read(size)


def _parquet(stream: IO[bytes]) -> Rows:
    batches = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False).iter_batches(256, use_threads=False)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield f"row {number}", row


READERS: dict[str, Callable[[IO[bytes]], Rows]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".parquet": _parquet,
}
