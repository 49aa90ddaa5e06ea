"""Results that are whole or absent: chunks, checkpoints, drafts and evaluations.

A writer puts its files in a subfolder of its own, then publishes `manifest.json` unless one exists.
So a killed writer leaves nothing that counts, and of two writers exactly one wins.
Whoever finds one damaged discards it, so that the planner sees it as missing.
"""

import io
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import TracebackType
from typing import IO, Any

from pydantic import BaseModel

from hs_assets.store import leases
from hs_assets.store.filesystem import BLOCK_BYTES
from hs_assets.store.fingerprints import checksum_of, new_checksum
from hs_assets.store.store import Damaged, Record, Store
from hs_assets.utils.errors import UserError

MANIFEST = "manifest.json"
SAVED = "saved"  # the subfolder of work that a later writer may take up
WRITER = "[0-9a-f]{16}"  # its process, then its own number
LEFT = rf"(?:{WRITER}/[^/]+|{SAVED}/[0-9a-f]{{32}}\.json)"  # where writers put files in an artifact's folder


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
            raise self.handle_damage(name) from None
        if checksum_of(stream) != manifest.files[name].xxh3_128:
            stream.close()
            raise self.handle_damage(name)
        stream.seek(0)
        return stream

    def read(self, name: str) -> bytes:
        with self.open(name) as stream:
            return stream.read()

    def damaged_files(self, manifest: Manifest, thorough: bool = False) -> list[str]:
        """The manifest's files that are gone or have another size or, if thorough, another checksum.

        A file that seems wrong is read once more before it is named: a listing can be stale, and a transfer can fail.
        """
        folder = f"{self.path}/{manifest.writer}"
        sizes = self.store.files(folder)
        suspects = [
            name
            for name, file in manifest.files.items()
            if sizes.get(f"{folder}/{name}") != file.bytes or (thorough and not self._matches(manifest, name))
        ]
        return [name for name in suspects if not self._matches(manifest, name)]

    def damage_errors(self) -> list[Damaged]:
        """For each committed file that is gone or has another size. Changes nothing."""
        return list(map(self._error, self.damaged_files(self.manifest())))

    def confirm_or_discard(self) -> bool:
        """Whether it is committed, with every file at its size. One that has lost any is discarded."""
        if (manifest := self.committed()) and self.damaged_files(manifest):
            self.discard(manifest)
            return False
        return bool(manifest)

    def handle_damage(self, name: str) -> Damaged:
        """For a reader that met it. The file is read once more, so that a bad transfer costs no sound result."""
        if (manifest := self.committed()) and name in manifest.files:
            with suppress(UserError):  # a store may be read-only
                if not self._matches(manifest, name):
                    self.discard(manifest)
        return self._error(name)

    def discard(self, manifest: Manifest | None) -> None:
        """Make it missing, unless another commit has taken that manifest's place. None is one that cannot be read."""
        left = self.leftovers(None)  # before the leases are read, so that no writer begins unseen
        live = {lease.process for lease in leases.live(self.store)}
        standing = self.committed()
        if (standing and standing.writer) != (manifest and manifest.writer):
            return
        self.store.delete_files([f"{self.path}/{MANIFEST}"])
        if not self.path.startswith("drafts/"):  # servers may be loading a draft, until another is committed
            own = [f"{self.path}/{manifest.writer}/{name}" for name in manifest.files] if manifest else []
            self.store.delete_files(own if manifest else [path for path in left if writer_process(path) not in live])

    def leftovers(self, standing: Manifest | None) -> list[str]:
        """The files of every writer but that one."""
        names = {path: path.removeprefix(f"{self.path}/") for path in self.store.files(self.path)}
        ours = (path for path, name in names.items() if re.fullmatch(LEFT, name))
        return [path for path in ours if not standing or not names[path].startswith(f"{standing.writer}/")]

    def abandoned(self, standing: Manifest | None) -> list[str]:
        """The leftovers but those of other live processes, which may still be writing and remove their own."""
        if not (left := self.leftovers(standing)):  # before the leases are read, so that no writer begins unseen
            return []
        others = {lease.process for lease in leases.live(self.store)} - {leases.process()}
        return [path for path in left if writer_process(path) not in others]

    def remove(self) -> None:
        """Delete it, committed or not, and spare what another live process is still writing."""
        manifest = self.committed()
        committed = [f"{self.path}/{manifest.writer}/{name}" for name in manifest.files] if manifest else []
        self.store.delete_files([f"{self.path}/{MANIFEST}"])
        self.store.delete_files([*committed, *self.abandoned(manifest)])

    def _matches(self, manifest: Manifest, name: str) -> bool:
        """Whether the file is there, and all of it matches its checksum."""
        return self.store.checksum(f"{self.path}/{manifest.writer}/{name}") == manifest.files[name].xxh3_128

    def _error(self, name: str) -> Damaged:
        fix = "`hs-assets run` computes what it needs again."
        if self.store.read_only:  # a query cannot discard it
            fix = "`hs-assets verify` discards it, and `hs-assets run` then computes it again."
        return Damaged(f"{name} in {self.store.url(self.path)} is missing or does not match its checksum. {fix}")


def writer_process(file: str) -> str:
    """Of the writer in whose folder a file lies."""
    return file.split("/")[-2][:8]


class Writer:
    """One attempt at an artifact. As a context manager it removes its files unless they were committed."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self._name = leases.process() + uuid.uuid4().hex[:8]
        self._files: dict[str, File] = {}
        self._began = time.monotonic()
        self._lease = ExitStack()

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

    def keep(self, manifest: Manifest, name: str) -> None:
        """Take over a file of the commit that this one is to supersede."""
        path = self.artifact.path
        self.artifact.store.copy(f"{path}/{manifest.writer}/{name}", f"{path}/{self._name}/{name}")
        self._files[name] = manifest.files[name]

    def commit(self, **facts: Any) -> Manifest:
        """Publish the files written so far. Returns the winner's manifest, which may be another's."""
        store, path = self.artifact.store, self.artifact.path
        store.check_guards()
        try:
            standing = store.publish(f"{path}/{MANIFEST}", self._manifest(time.monotonic() - self._began, facts))
        except UserError:
            if not (winner := self.artifact.committed()):  # whose commit may have removed this writer's files
                raise
            standing = winner
        with suppress(UserError):
            store.delete_files(self.artifact.abandoned(standing))  # they can never be committed now
        return standing

    def supersede(self, old: Manifest, **facts: Any) -> None:
        """Take the place of a commit, with these facts changed. Only the holder of `leases.exclusive` may."""
        store, path = self.artifact.store, self.artifact.path
        store.check_guards()
        store.replace(f"{path}/{MANIFEST}", self._manifest(old.seconds, old.facts | facts))
        store.delete_files(f"{path}/{old.writer}/{name}" for name in old.files)

    def _manifest(self, seconds: float, facts: dict[str, Any]) -> Manifest:
        mine = Manifest(writer=self._name, files=dict(sorted(self._files.items())), seconds=seconds, facts=facts)
        if faults := self.artifact.damaged_files(mine):
            raise Damaged(
                f"{faults[0]} in {self.artifact.store.url(self.artifact.path)} was cut off or removed before it was "
                "committed. `hs-assets run` computes it again."
            )
        return mine

    def __enter__(self) -> "Writer":
        self._lease.enter_context(leases.lease(self.artifact.store))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._lease:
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
