"""Writes a local file so that readers find it whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def atomic_file(file: Path, temporary_name: str) -> Iterator[IO[bytes]]:
    """Yield a stream to a file that appears only once all of it is on disk. Until then it has the temporary name."""
    staged = file.with_name(temporary_name)
    try:
        with staged.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        staged.replace(file)
    finally:
        staged.unlink(missing_ok=True)
