"""Decode a file's text in pieces of bounded size."""

import io
from collections.abc import Iterator
from itertools import chain
from typing import IO

from hs_assets.conversations.conversation import MAX_ROW_SIZE

BLOCK = 1 << 18


class TextStream:
    """UTF-8 text with any line ending. A bad byte becomes a lone surrogate, which drops only its own row.

    `head` holds the first lines, from which a reader works out the layout. `rest` is the stream after them.
    """

    def __init__(self, stream: IO[bytes], is_log: bool = False) -> None:
        self.rest = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
        self.head = self.rest.read(BLOCK) + self._read_line() + self._read_line()
        if ("\0" in self.head[:4] and not is_log) or self.head.startswith(("\udcff\udcfe", "\udcfe\udcff")):
            raise ValueError("it is not UTF-8 text, so save it as UTF-8")
        if self.head.startswith("version https://git-lfs"):
            raise ValueError("it is only a Git LFS pointer, so run `git lfs pull`")

    def lines(self) -> Iterator[str | None]:
        """Yield every line, those of `head` included. A line that is too long is skipped, and None stands for it."""
        pieces = chain(io.StringIO(self.head), iter(self._read_line, ""))
        for line in pieces:
            if len(line) <= MAX_ROW_SIZE:
                yield line
                continue
            while not line.endswith("\n"):
                line = next(pieces, "\n")
            yield None

    def _read_line(self) -> str:
        return self.rest.readline(MAX_ROW_SIZE + 1)
