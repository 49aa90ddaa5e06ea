"""The record of what each of a source's files held, thanks to which only new and changed files are read.

It is a cache: without it, every file is read again. It holds no text of a row, beyond the examples of dropped rows that
the snapshot holds too.
"""

import base64
import posixpath
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.readers.files import CHANGE_MARKERS, DatasetFiles
from hs_assets.conversations.readers.records import suffixes
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Record


class FileEntry(BaseModel):
    """What reading one file gave. `stats.kept` includes its duplicates and its rows outside the window."""

    path: str  # as the examples spell it
    folder: str  # a hash
    markers: str  # a hash of its name, size and times. It is empty if they cannot be relied on.
    inode: str  # a hash of the markers that a rename leaves as they are
    stats: DropStats
    repeats: dict[int, str]  # the places of a few duplicates, by their number among the usable rows
    joined_ids: str  # packed hashes of the ids by which its rows are joined to those of other files


@dataclass
class FileRows:
    """A file's entry, and the reference and the time of each of its usable rows."""

    entry: FileEntry
    references: np.ndarray
    times: np.ndarray


class FileIndex(Record):
    reader: str  # `reader_hash` when it was written
    root: str  # a hash of the folder, which for a hub dataset includes the commit
    digests: dict[str, str]  # the chunks that the positions refer to
    files: list[FileEntry]
    positions: str  # packed, for the usable rows of every file in turn
    times: str  # likewise

    @classmethod
    def of(cls, root: str, digests: dict[str, str], files: list[FileRows], positions: np.ndarray) -> "FileIndex":
        return cls(
            reader=reader_hash(),
            root=fingerprint(root),
            digests=digests,
            files=[file.entry for file in files],
            positions=pack(positions),
            times=pack(np.concatenate([file.times for file in files]).view(np.int64)),
        )

    def file_rows(self) -> list[FileRows]:
        """Return the rows of each file."""
        positions = unpack(self.positions)
        times = unpack(self.times).view(np.float64)
        files = []
        start = 0
        for entry in self.files:
            end = start + entry.stats.kept
            files.append(FileRows(entry, positions[start:end], times[start:end]))
            start = end
        return files


def markers_of(files: DatasetFiles, name: str) -> str:
    """Return a hash that changes when the file is written to, or nothing if its file system tells only its size."""
    info = files.infos[name]
    markers = [str(info[key]) for key in CHANGE_MARKERS if key in info]
    return fingerprint(name, markers) if len(markers) > 1 else ""


def inode_of(files: DatasetFiles, name: str) -> str:
    """Return a hash by which a local file is known after it has been rotated to another name, or else nothing."""
    info = files.infos[name]
    if not info.get("ino"):
        return ""
    return fingerprint(posixpath.dirname(name), suffixes(name), info["ino"], info["size"], str(info.get("mtime")))


@cache
def reader_hash() -> str:
    """Return a hash of the code that turns files into rows. What other code made of a file is not reused."""
    return fingerprint([file.read_text(encoding="utf-8") for file in sorted(Path(__file__).parent.rglob("*.py"))])


def pack(numbers: np.ndarray) -> str:
    """Return 64-bit integers as text: their differences, little-endian, compressed with zlib, in base64."""
    if not len(numbers):
        return ""
    return base64.b64encode(zlib.compress(np.diff(numbers, prepend=0).astype("<i8").tobytes(), 1)).decode()


def unpack(text: str) -> np.ndarray:
    """Return the integers that `pack` was given."""
    return np.frombuffer(zlib.decompress(base64.b64decode(text)) if text else b"", "<i8").cumsum()
