"""Stream the rows of a file, whatever they mean."""

import bz2
import gzip
import io
import lzma
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any

import pyarrow as pa
from fsspec.spec import AbstractBufferedFile

from hs_assets.conversations import hub
from hs_assets.conversations.arrow_rows import read_arrow, read_parquet
from hs_assets.conversations.conversation import Rows
from hs_assets.conversations.csv_rows import read_csv
from hs_assets.conversations.json_rows import read_json
from hs_assets.conversations.shapes import Shapes
from hs_assets.errors import UserError, first_line

DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    **dict.fromkeys((".gz", ".gzip"), gzip.open),
    ".bz2": bz2.open,
    **dict.fromkeys((".xz", ".lzma"), lzma.open),
    **dict.fromkeys((".zst", ".zstd"), lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "zstd"))),
    ".lz4": lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "lz4")),
}


def read_rows(stream: IO[bytes], name: str, shapes: Shapes) -> Rows:
    """Closes the stream."""
    try:
        with stream, ExitStack() as stack:
            kind, compression = suffixes(name)
            packed = compression and not _is_parquet(stream)  # x.parquet.gzip names the codec inside the file
            plain = DECOMPRESSORS[compression](stream) if packed else stream
            if READERS[kind] not in (read_json, read_csv) and not plain.seekable():
                unpacked = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(plain, unpacked)
                unpacked.seek(0)
                plain = unpacked
            yield from ((f"{name}, {place}", row) for place, row in READERS[kind](plain, shapes))
    except UserError as error:  # of an archive's member
        raise UserError(f"{name}: {error}") from None
    except Exception as error:  # every codec, parser and file system has errors of its own
        if refusal := hub.refusal(error):
            raise UserError(f"{name} {refusal}") from None
        remote = ", or check the network and your access to it" if isinstance(stream, AbstractBufferedFile) else ""
        cause = first_line(error).rstrip(".")
        raise UserError(f"cannot read {name}: {cause}. Mend or replace the file{remote}.") from None


def suffixes(name: str) -> tuple[str, str]:
    """Of the format, and of the compression around it."""
    *_, inner, last = ["", "", *(f".{part}" for part in name.lower().rpartition("/")[2].split(".")[1:])]
    return (inner, last) if last in DECOMPRESSORS else (last, "")


def is_readable(name: str) -> bool:
    return suffixes(name)[0] in READERS


def is_hidden(path: str) -> bool:
    """What editors, Spark, macOS and a volume's file system leave in a folder."""
    *folders, name = path.removeprefix("./").split("/")
    return name.startswith((".", "~$")) or any(folder.startswith((".", "_", "lost+found")) for folder in folders)


def _is_parquet(stream: IO[bytes]) -> bool:
    magic = stream.read(4)
    stream.seek(0)
    return magic == b"PAR1"


def _is_member(name: str) -> bool:
    """An archive inside an archive is not opened."""
    return is_readable(name) and not is_hidden(name) and READERS[suffixes(name)[0]] not in (_zip, _tar)


def _zip(stream: IO[bytes], shapes: Shapes) -> Rows:
    with zipfile.ZipFile(stream) as archive:
        for name in sorted(filter(_is_member, archive.namelist())):
            yield from read_rows(archive.open(name), name, shapes)


def _tar(stream: IO[bytes], shapes: Shapes) -> Rows:
    with tarfile.open(fileobj=stream) as archive:
        for member in archive:
            if member.isfile() and _is_member(member.name) and (file := archive.extractfile(member)):
                yield from read_rows(file, member.name, shapes)


READERS: dict[str, Callable[[IO[bytes], Shapes], Rows]] = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson", ".jsonlines"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_csv),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".arrow", ".feather"), read_arrow),
    ".zip": _zip,
    **dict.fromkeys((".tar", ".tgz"), _tar),
}
