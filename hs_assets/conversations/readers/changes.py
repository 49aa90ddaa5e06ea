"""Find out whether a file was overwritten while it was read, which would give rows that are in neither version."""

import io
from dataclasses import dataclass, field
from typing import IO, Any

import xxhash

from hs_assets.store.fingerprints import new_checksum

BLOCK = 1 << 20


@dataclass
class _Range:
    """Bytes that were read one after another."""

    start: int
    end: int
    checksum: xxhash.xxh3_128 = field(default_factory=new_checksum)


class RecordedStream(io.RawIOBase):
    """A stream that keeps a checksum of all that is read through it. Closing it leaves the wrapped stream open."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._ranges: list[_Range] = []
        self._last_byte = b"\n"
        self.ended_mid_line = False  # whether the file ended without a line break

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._stream.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def readinto(self, buffer: Any) -> int:
        start = self._stream.tell()
        data = self._stream.read(len(buffer))
        if not data:
            self.ended_mid_line = self._last_byte not in b"\r\n"
            return 0
        if not self._ranges or self._ranges[-1].end != start:
            self._ranges.append(_Range(start, start))
        self._ranges[-1].end += len(data)
        self._ranges[-1].checksum.update(data)
        self._last_byte = data[-1:]
        buffer[: len(data)] = data
        return len(data)

    def matches(self, stream: IO[bytes]) -> bool:
        """Return whether `stream` holds, in the same places, every byte that was read. It may hold more."""
        for recorded in self._ranges:
            stream.seek(recorded.start)
            checksum = new_checksum()
            for start in range(recorded.start, recorded.end, BLOCK):
                checksum.update(stream.read(min(BLOCK, recorded.end - start)))
            if checksum.digest() != recorded.checksum.digest():
                return False
        return True
