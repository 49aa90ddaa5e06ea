"""The limit on how much a file may unpack to, so that a small file cannot take all memory, disk or time."""

import io
from typing import IO, Any

FREE_BYTES = 64 << 20
MAX_RATIO = 10_000


class ExpansionLimit:
    """The most bytes that one file may unpack to. There is no limit if a web server does not tell the file's size."""

    def __init__(self, file_size: int | None) -> None:
        self._file_size = file_size

    def check(self, unpacked_size: float) -> None:
        """Raise ValueError if a file of this size may not unpack to so many bytes."""
        if self._file_size is not None and unpacked_size > FREE_BYTES + MAX_RATIO * self._file_size:
            raise ValueError(
                f"its {self._file_size:,} bytes unpack to over {MAX_RATIO:,} times as many, which only repeats do. "
                "If they are meant, save it as plain JSONL"
            )

    def wrap(self, unpacked: IO[bytes]) -> IO[bytes]:
        """Return a stream of the same bytes, which raises ValueError when it is read past the limit."""
        return io.BufferedReader(_LimitedStream(unpacked, self))


class _LimitedStream(io.RawIOBase):
    def __init__(self, stream: IO[bytes], limit: ExpansionLimit) -> None:
        self._stream = stream
        self._limit = limit
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._stream.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = self._stream.seek(offset, whence)
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._limit.check(self._position)
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
