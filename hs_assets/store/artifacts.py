"""Results that are whole or absent: chunks, checkpoints, drafts and evaluations.

A writer puts its files in a subfolder of its own, then publishes `manifest.json` unless one exists. So a killed
writer leaves nothing that counts, and of two writers exactly one wins. Whoever finds an artifact damaged discards it,
so that the planner sees it as missing.
"""

import io
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import TracebackType
from typing import IO, Any

from pydantic import BaseModel

from hs_assets.store import leases, paths
from hs_assets.store.fingerprints import checksum_of, new_checksum
from hs_assets.store.paths import MANIFEST
from hs_assets.store.store import Damaged, Record, Store
from hs_assets.store.transfers import PART_BYTES
from hs_assets.utils.errors import UserError


class FileEntry(BaseModel):
    """The size and the checksum of a committed file."""

    bytes: int
    xxh3_128: str


class Manifest(Record):
    """The record that commits an artifact."""

    format: int = 2  # the newest that this release reads. A writer gives the format that its files have
    writer: str  # the name of the subfolder that holds the files
    files: dict[str, FileEntry]
    seconds: float
    facts: dict[str, Any]  # the stage's metadata, such as its counts of rows and tokens

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files.values())


@dataclass(frozen=True)
class Artifact:
    """The address of a result in a store. The result need not exist."""

    store: Store
    path: str

    def committed(self) -> Manifest | None:
        """Return the manifest, or None if the artifact is not committed."""
        return self.store.read(f"{self.path}/{MANIFEST}", Manifest)

    def manifest(self) -> Manifest:
        """Return the manifest. Raises Damaged if the artifact is not committed."""
        if manifest := self.committed():
            return manifest
        raise Damaged(f"{self.store.url(self.path)} has not been computed. The next run computes it.")

    def folder(self) -> str:
        """Return the store path of the folder that holds the committed files."""
        return f"{self.path}/{self.manifest().writer}"

    def open(self, name: str) -> IO[bytes]:
        """Open a committed file, after checking all of it against its checksum."""
        manifest = self.manifest()
        try:
            stream = self.store.open(self._file_path(manifest, name))
        except FileNotFoundError:
            raise self.handle_damage(name) from None
        if checksum_of(stream) != manifest.files[name].xxh3_128:
            stream.close()
            raise self.handle_damage(name)
        stream.seek(0)
        return stream

    def read(self, name: str) -> bytes:
        """Return the checked contents of a committed file."""
        with self.open(name) as stream:
            return stream.read()

    def is_whole(self) -> bool:
        """Return whether it is committed, with every file at its size. Changes nothing."""
        manifest = self.committed()
        return manifest is not None and not self.damaged_files(manifest)

    def damaged_files(self, manifest: Manifest, thorough: bool = False) -> list[str]:
        """Return the manifest's files that are gone or have another size or, if `thorough`, another checksum.

        A file that seems wrong is read once more before it is named: a listing can be stale, and a transfer can fail.
        """
        sizes = self.store.files(f"{self.path}/{manifest.writer}")
        suspects = []
        for name, file in manifest.files.items():
            has_its_size = sizes.get(self._file_path(manifest, name)) == file.bytes
            if not has_its_size or (thorough and not self._matches_checksum(manifest, name)):
                suspects.append(name)
        return [name for name in suspects if not self._matches_checksum(manifest, name)]

    def damage_errors(self) -> list[Damaged]:
        """Return an error for each committed file that is gone or has another size. Changes nothing."""
        return [self._damage_error(name) for name in self.damaged_files(self.manifest())]

    def confirm_or_discard(self) -> bool:
        """Return whether it is committed, with every file at its size. Discard it if it has lost a file."""
        manifest = self.committed()
        if manifest and self.damaged_files(manifest):
            self.discard(manifest)
            return False
        return manifest is not None

    def handle_damage(self, name: str) -> Damaged:
        """Discard the artifact if a file that failed a read is really damaged, and return the error to raise.

        The file is read once more, so that a bad transfer costs no sound result.
        """
        manifest = self.committed()
        if manifest and name in manifest.files:
            with suppress(UserError):  # a store may be read-only
                if not self._matches_checksum(manifest, name):
                    self.discard(manifest)
        return self._damage_error(name)

    def discard(self, manifest: Manifest | None) -> None:
        """Make the artifact missing, unless another commit has replaced `manifest`. None means an unreadable one."""
        all_files = self.leftovers(None)  # listed before the leases are read, so that no writer begins unseen
        live_processes = {lease.process for lease in leases.live(self.store)}
        current = self.committed()
        if (current and current.writer) != (manifest and manifest.writer):
            return
        self.store.delete_files([f"{self.path}/{MANIFEST}"])
        if self.path.startswith(f"{paths.draft.folder()}/"):
            return  # servers may be loading a draft's files, so they stay until another is committed
        if manifest:
            self.store.delete_files([self._file_path(manifest, name) for name in manifest.files])
        else:
            self.store.delete_files([file for file in all_files if writer_process(file) not in live_processes])

    def leftovers(self, manifest: Manifest | None) -> list[str]:
        """Return the store paths of the files of every writer but the manifest's."""
        found = []
        for file in self.store.files(self.path):
            name = file.removeprefix(f"{self.path}/")
            is_committed = manifest is not None and name.startswith(f"{manifest.writer}/")
            if re.fullmatch(paths.WRITER_FILE, name) and not is_committed:
                found.append(file)
        return found

    def abandoned(self, manifest: Manifest | None) -> list[str]:
        """Return the leftovers, except those of other live processes, which may still write and remove them."""
        files = self.leftovers(manifest)  # listed before the leases are read, so that no writer begins unseen
        if not files:
            return []
        others = {lease.process for lease in leases.live(self.store)} - {leases.process()}
        return [file for file in files if writer_process(file) not in others]

    def remove(self) -> None:
        """Delete the artifact, committed or not, except what another live process is still writing."""
        manifest = self.committed()
        committed = [self._file_path(manifest, name) for name in manifest.files] if manifest else []
        self.store.delete_files([f"{self.path}/{MANIFEST}"])
        self.store.delete_files([*committed, *self.abandoned(manifest)])

    def _file_path(self, manifest: Manifest, name: str) -> str:
        return f"{self.path}/{manifest.writer}/{name}"

    def _matches_checksum(self, manifest: Manifest, name: str) -> bool:
        return self.store.checksum(self._file_path(manifest, name)) == manifest.files[name].xxh3_128

    def _damage_error(self, name: str) -> Damaged:
        fix = "The next run computes it again."
        if self.store.read_only:  # a query cannot discard it
            fix = "`hs-assets verify` discards it, and `hs-assets run` then computes it again."
        return Damaged(f"{name} in {self.store.url(self.path)} is missing or does not match its checksum. {fix}")


def writer_process(file: str) -> str:
    """Return the id of the process that wrote a file of an artifact. The name of the file's folder begins with it."""
    return file.split("/")[-2][: leases.PROCESS_ID_LENGTH]


class Writer:
    """One attempt at an artifact. As a context manager, it removes its files unless they were committed."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self.format = 1  # of the files. Whoever writes them in a newer format raises it before the commit
        self._name = leases.unique_name()
        self._folder = f"{artifact.path}/{self._name}"
        self._files: dict[str, FileEntry] = {}
        self._began = time.monotonic()
        self._lease = ExitStack()

    @contextmanager
    def create(self, name: str) -> Iterator["ChecksummedStream"]:
        """Open one file for writing. Several threads may each write a file at once."""
        with self.artifact.store.create(f"{self._folder}/{name}") as stream:
            checked = ChecksummedStream(stream)
            yield checked
        self._files[name] = FileEntry(bytes=checked.tell(), xxh3_128=checked.checksum.hexdigest())

    def write(self, name: str, data: bytes) -> None:
        """Write one whole file."""
        with self.create(name) as stream:
            stream.write(data)

    def keep(self, manifest: Manifest, name: str) -> None:
        """Take over a file, unchanged, from the commit that this one will supersede."""
        self.artifact.store.copy(f"{self.artifact.path}/{manifest.writer}/{name}", f"{self._folder}/{name}")
        self._files[name] = manifest.files[name]

    def commit(self, **facts: Any) -> Manifest:
        """Publish the files written so far. Returns the winning manifest, which may be another writer's."""
        store = self.artifact.store
        store.check_guards()
        try:
            manifest = self._checked_manifest(time.monotonic() - self._began, facts)
            winner = store.publish(f"{self.artifact.path}/{MANIFEST}", manifest)
        except UserError:
            other = self.artifact.committed()  # another writer's commit may have removed this one's files
            if not other:
                raise
            winner = other
        with suppress(UserError):
            store.delete_files(self.artifact.abandoned(winner))  # they can never be committed now
        return winner

    def supersede(self, old: Manifest, **facts: Any) -> None:
        """Replace a commit with this one, with these facts changed. Only the holder of `leases.exclusive` may."""
        store = self.artifact.store
        store.check_guards()
        store.replace(f"{self.artifact.path}/{MANIFEST}", self._checked_manifest(old.seconds, old.facts | facts))
        store.delete_files(f"{self.artifact.path}/{old.writer}/{name}" for name in old.files)

    def _checked_manifest(self, seconds: float, facts: dict[str, Any]) -> Manifest:
        files = dict(sorted(self._files.items()))
        manifest = Manifest(format=self.format, writer=self._name, files=files, seconds=seconds, facts=facts)
        if damaged := self.artifact.damaged_files(manifest):
            raise Damaged(
                f"{damaged[0]} in {self.artifact.store.url(self.artifact.path)} was cut off or removed before it was "
                "committed. The next run computes it again."
            )
        return manifest

    def __enter__(self) -> "Writer":
        self._lease.enter_context(leases.lease(self.artifact.store))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._lease:
            manifest = self.artifact.committed()
            if not manifest or manifest.writer != self._name:
                self.artifact.store.delete(self._folder)


class ChecksummedStream(io.RawIOBase):
    """Counts and hashes the bytes that are written through it."""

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
        for start in range(0, len(view), PART_BYTES):  # fsspec's uploads copy all that they are given at once
            self._stream.write(view[start : start + PART_BYTES])
        self._size += len(view)
        return len(view)
