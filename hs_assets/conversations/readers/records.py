"""Stream the records of a file with the reader for its suffix, through any compression or archive."""

import bz2
import gzip
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa

from hs_assets.conversations.conversation import Rows
from hs_assets.conversations.readers import hub
from hs_assets.conversations.readers.arrow import read_arrow, read_parquet
from hs_assets.conversations.readers.csv import read_csv
from hs_assets.conversations.readers.expansion import ExpansionLimit
from hs_assets.conversations.readers.hints import RowHints
from hs_assets.conversations.readers.json import read_json, read_log
from hs_assets.utils.errors import UserError, first_line

JSON = (".jsonl", ".json", ".ndjson", ".jsonlines")
CSV = (".csv", ".tsv")
PARQUET = (".parquet", ".pq")
ARROW = (".arrow", ".feather")
LOGS = (".log", ".out", ".sse")
NO_SUFFIX = ""  # as a delivery stream names its files. Such a file is read if it starts as JSON does.
ARCHIVES = (".zip", ".tar", ".tgz")
FORMATS = (*JSON, *CSV, *PARQUET, *ARROW, *ARCHIVES)
DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    **dict.fromkeys((".gz", ".gzip"), gzip.open),
    ".bz2": bz2.open,
    **dict.fromkeys((".xz", ".lzma"), lzma.open),
    **dict.fromkeys((".zst", ".zstd"), lambda stream: pa.CompressedInputStream(stream, "zstd")),
    ".lz4": lambda stream: pa.CompressedInputStream(stream, "lz4"),
}
# The number or date that a rotated log has after its suffix, as in chat.jsonl.1 or chat.csv-20250131.
ROTATED = re.compile(rf"({'|'.join(map(re.escape, (*JSON, *CSV, *LOGS, *DECOMPRESSORS)))})[-._]\d[-._:+tz\d]*$")
# Files that describe the data, and hold none.
DOCUMENTS = re.compile(r"(readme|licen[cs]e|notice|citation|changelog)\b.*|_success|.*\.(md|rst|py|crc|md5|sha256)")
HEAD_BYTES = 64
STARTS_AS_JSON = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"')
IS_NOT_TEXT = re.compile(rb"(?s)\xff\xfe|\xfe\xff|version https://git-lfs|[^\0].{0,7}\0")


@dataclass(frozen=True)
class FileReader:
    """Reads one file, and its members if it is an archive."""

    hints: RowHints
    limit: ExpansionLimit
    skip_file: Callable[[str], None]  # is told of each file or member that is not read
    is_local: bool

    def rows(self, stream: IO[bytes], name: str) -> Rows:
        """Yield each row with its place, and then close the stream."""
        try:
            with stream, ExitStack() as stack:
                for place, row in self._parse(self._decompressed(stream, name, stack), name):
                    yield f"{name}, {place}", row
        except UserError as error:  # raised for a member of an archive
            raise UserError(f"{name}: {error}") from None
        except Exception as error:  # every codec, parser and file system has errors of its own
            if refusal := hub.refusal(error):
                raise UserError(f"{name} {refusal}") from None
            remote = "" if self.is_local else ", or check the network and your access to it"
            cause = first_line(error).rstrip(".")
            raise UserError(f"cannot read {name}: {cause}. Fix or replace the file{remote}.") from None

    def _decompressed(self, stream: IO[bytes], name: str, stack: ExitStack) -> IO[bytes]:
        """Return the stream without its compression, in a temporary file if its format needs to seek."""
        kind, compression = suffixes(name)
        if compression and not _is_parquet(stream):  # x.parquet.gzip names the codec inside the file
            stream = self.limit.wrap(DECOMPRESSORS[compression](stream))
        if kind in (*JSON, *CSV, *LOGS, NO_SUFFIX) or stream.seekable():
            return stream
        unpacked = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
        shutil.copyfileobj(stream, unpacked)
        unpacked.seek(0)
        return unpacked

    def _parse(self, stream: IO[bytes], name: str) -> Rows:
        kind = suffixes(name)[0]
        if kind in JSON:
            return read_json(stream, self.hints)
        if kind in (*LOGS, NO_SUFFIX):
            return self._log_rows(stream, name)
        if kind in CSV:
            return read_csv(stream, self.hints)
        if kind in PARQUET:
            return read_parquet(stream, self.limit)
        if kind in ARROW:
            return read_arrow(stream, self.limit)
        return self._zip_rows(stream, name) if kind == ".zip" else self._tar_rows(stream, name)

    def _log_rows(self, stream: Any, name: str) -> Rows:
        """Yield the rows of a file whose name does not promise any, or count the file if it is something else."""
        head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
        if STARTS_AS_JSON.match(head) and suffixes(name)[0] == NO_SUFFIX:
            yield from read_json(stream, self.hints)
        elif suffixes(name)[0] in LOGS and not IS_NOT_TEXT.match(head):
            yield from read_log(stream)
        elif head:
            self.skip_file(name)

    def _zip_rows(self, stream: IO[bytes], name: str) -> Rows:
        with zipfile.ZipFile(stream) as archive:
            self.limit.check(sum(member.file_size for member in archive.infolist()))
            for member in sorted(archive.infolist(), key=lambda member: member.filename):
                if not member.is_dir() and self._should_read(member.filename, name):
                    yield from self.rows(archive.open(member), member.filename)

    def _tar_rows(self, stream: IO[bytes], name: str) -> Rows:
        with tarfile.open(fileobj=stream) as archive:
            for member in archive:
                self.limit.check(member.offset_data + member.size)
                if member.isfile() and self._should_read(member.name, name) and (file := archive.extractfile(member)):
                    yield from self.rows(file, member.name)

    def _should_read(self, member: str, archive: str) -> bool:
        """Return whether a member is read, and count it if it is not. An archive inside an archive is not opened."""
        if is_hidden(member):
            return False
        if (is_readable(member) or suffixes(member)[0] in LOGS) and suffixes(member)[0] not in ARCHIVES:
            return True
        if not is_document(member):
            self.skip_file(f"{archive}, {member}")
        return False


def suffixes(name: str) -> tuple[str, str]:
    """Return the suffix of the format, and that of the compression around it, which may be empty."""
    base = ROTATED.sub(r"\1", name.lower().rpartition("/")[2])
    compression = next((suffix for suffix in DECOMPRESSORS if base.endswith(suffix)), "")
    _, dot, kind = ROTATED.sub(r"\1", base.removesuffix(compression)).rpartition(".")
    return dot + kind if dot and not kind.isdigit() else NO_SUFFIX, compression


def is_readable(name: str) -> bool:
    """Return whether the name has the suffix of a format that is read."""
    return suffixes(name)[0] in FORMATS


def is_log(name: str) -> bool:
    """Return whether the file may be a log, by its suffix or by having none. A log need not hold any row."""
    return suffixes(name)[0] in (*LOGS, NO_SUFFIX) and not is_document(name)


def is_csv(name: str) -> bool:
    """Return whether the file is CSV or TSV without compression."""
    kind, compression = suffixes(name)
    return kind in CSV and not compression


def is_document(name: str) -> bool:
    """Return whether the file is a README, a licence, a checksum or the like."""
    return bool(DOCUMENTS.fullmatch(name.lower().rpartition("/")[2]))


def is_hidden(path: str) -> bool:
    """Return whether the path is of the kind that editors, Spark, macOS or a volume's file system leave behind."""
    *folders, name = path.removeprefix("./").split("/")
    return name.startswith((".", "~$")) or any(folder.startswith((".", "_", "lost+found")) for folder in folders)


def _is_parquet(stream: IO[bytes]) -> bool:
    magic = stream.read(4)
    stream.seek(0)
    return magic == b"PAR1"
