"""Results that are whole or absent: chunks, checkpoints, drafts and evaluations.

A writer puts its files in a subfolder of its own, then publishes `manifest.json` unless one exists.
So a killed writer leaves nothing that counts, and of two writers exactly one wins.
"""

import io
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import TracebackType
from typing import IO, Any

from pydantic import BaseModel

from hs_assets.errors import UserError
from hs_assets.store.fingerprints import checksum_of, new_checksum
from hs_assets.store.store import BLOCK_BYTES, Damaged, Record, Store

MANIFEST = "manifest.json"


class File(BaseModel):
    bytes: int
    xxh3_128: str


class Manifest(Record):
    writer: str
    files: dict[str, File]
    seconds: float
    facts: dict[str, Any]

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files.values())


@dataclass(frozen=True)
class Artifact:
    store: Store
    path: str

    def committed(self) -> Manifest | None:
        return self.store.read(f"{self.path}/{MANIFEST}", Manifest)

    def manifest(self) -> Manifest:
        if manifest := self.committed():
            return manifest
        raise Damaged(f"{self.store.url(self.path)} has not been computed. `hs-assets run` computes it.")

    def folder(self) -> str:
        """The store path of the folder that holds the committed files."""
        return f"{self.path}/{self.manifest().writer}"

    def open(self, name: str) -> IO[bytes]:
        """Open a committed file, after checking all of it against its checksum."""
        manifest = self.manifest()
        try:
            stream = self.store.open(f"{self.path}/{manifest.writer}/{name}")
        except FileNotFoundError:
            raise self.damage(name) from None
        if checksum_of(stream) != manifest.files[name].xxh3_128:
            stream.close()
            raise self.damage(name)
        stream.seek(0)
        return stream

    def read(self, name: str) -> bytes:
        with self.open(name) as stream:
            return stream.read()

    def losses(self) -> list[Damaged]:
        """For each committed file that is gone or has another size. Reads none of them."""
        manifest, lost = self.manifest(), []
        for name, file in manifest.files.items():
            url = self.store.url(f"{self.path}/{manifest.writer}/{name}")
            if not self.store.fs.exists(url) or self.store.fs.size(url) != file.bytes:
                lost.append(self.damage(name))
        return lost

    def damage(self, name: str) -> Damaged:
        return Damaged(
            f"{name} in {self.store.url(self.path)} is missing or does not match its checksum. "
            "Delete that folder and run again to recompute it."
        )


class Writer:
    """One attempt at an artifact. As a context manager it removes its files unless they were committed."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self._name = uuid.uuid4().hex[:12]
        self._files: dict[str, File] = {}
        self._began = time.monotonic()

    @contextmanager
    def create(self, name: str) -> Iterator["Checksummed"]:
        """Write one file. Several threads may each be writing their own."""
        with self.artifact.store.create(f"{self.artifact.path}/{self._name}/{name}") as stream:
            checked = Checksummed(stream)
            yield checked
        self._files[name] = File(bytes=checked.tell(), xxh3_128=checked.checksum.hexdigest())

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as stream:
            stream.write(data)

    def commit(self, **facts: Any) -> Manifest:
        """Publish the files written so far. Returns the winner's manifest, which may be another's."""
        store, path = self.artifact.store, self.artifact.path
        files, seconds = dict(sorted(self._files.items())), time.monotonic() - self._began
        mine = Manifest(writer=self._name, files=files, seconds=seconds, facts=facts)
        standing = store.publish(f"{path}/{MANIFEST}", mine)
        for name in store.names(path):  # what killed or beaten writers left can never be committed now
            if name != standing.writer and not name.startswith(MANIFEST):
                with suppress(UserError):  # a live one may still be adding files, and will remove them itself
                    store.delete(f"{path}/{name}")
        return standing

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        standing = self.artifact.committed()
        if not standing or standing.writer != self._name:
            self.artifact.store.delete(f"{self.artifact.path}/{self._name}")


class Checksummed(io.RawIOBase):
    """Counts and hashes what passes through it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.checksum = new_checksum()
        self._stream = stream
        self._size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self.checksum.update(view)
        for start in range(0, len(view), BLOCK_BYTES):  # an upload copies all that it is given
            self._stream.write(view[start : start + BLOCK_BYTES])
        self._size += len(view)
        return len(view)
