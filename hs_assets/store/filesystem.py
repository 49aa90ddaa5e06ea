"""Files under one fsspec URL, on a disk or in an object store. Nothing here needs a rename from the latter."""

import errno
import io
import os
import posixpath
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from hs_assets.store import s3 as objects
from hs_assets.store.fingerprints import checksum_of
from hs_assets.utils.errors import UserError, first_line, has_secret

BLOCK_BYTES = 16 << 20

T = TypeVar("T")


class FileSystem:
    def __init__(self, url: str) -> None:
        if has_secret(url):  # the store's URL is shown in messages, in `status` and in Dagster's UI
            raise UserError(
                "HS_ASSETS_STORE holds a password or a query. Write it as s3://bucket/folder, and give "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL in the environment."
            )
        try:
            self.fs, self._root = fsspec.url_to_fs(url, **objects.options(url))
        except (ImportError, ValueError) as error:
            raise UserError(f"Cannot open the store that HS_ASSETS_STORE names: {first_line(error)}") from None
        self._local = isinstance(self.fs, LocalFileSystem)

    def url(self, path: str) -> str:
        """Where other programs find `path`."""
        return self._full(path) if self._local else self.fs.unstrip_protocol(self._full(path))

    def each(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Map a function that reads the store: in turn on a disk, many at once where each waits for the network."""
        if self._local:
            return list(map(function, items))
        with ThreadPoolExecutor(objects.REQUESTS) as pool:
            return list(pool.map(function, items))

    def names(self, folder: str) -> list[str]:
        full = self._full(folder).rstrip("/")
        with suppress(FileNotFoundError, NotADirectoryError), self._reading(folder):
            entries = (entry.rstrip("/") for entry in self.fs.ls(full, False))
            return sorted({entry.rsplit("/", 1)[-1] for entry in entries if entry != full})
        return []

    def files(self, folder: str) -> dict[str, int]:
        """The size of every file under a folder, by its store path. Links to folders in it are not followed."""
        full, start = self._full(folder), len(self._full(""))
        with self._reading(folder):
            if self._local:
                return {name[start:]: size for name, size in _walk(full)}
            found = self.fs.find(full, detail=True).items()
            return {
                name[start:]: info["size"]
                for name, info in found
                if name.startswith(f"{full}/") and not name.endswith("/")
            }

    def age(self, path: str) -> float | None:
        """Seconds since a file was written, if it is there."""
        with suppress(FileNotFoundError), self._reading(path):
            return time.time() - self.fs.modified(self._full(path)).timestamp()
        return None

    def checksum(self, path: str) -> str | None:
        with suppress(FileNotFoundError), self._reading(path), self.fs.open(self._full(path), "rb") as stream:
            return checksum_of(stream)
        return None

    def open(self, path: str) -> IO[bytes]:
        """The whole file, to read as often as needed. An object is downloaded once, to disk if it is large."""
        with self._reading(path):
            stream = self.fs.open(self._full(path), "rb")
            if self._local:
                return stream
            with stream:
                copy = SpooledTemporaryFile(BLOCK_BYTES)  # noqa: SIM115
                shutil.copyfileobj(stream, copy, BLOCK_BYTES)
            copy.seek(0)
            return copy

    def read_into(self, path: str, offset: int, buffers: list[memoryview]) -> bool:
        """Fill the buffers from one stretch of a file: with no copy from a disk, with one request from elsewhere.

        Returns whether the file was long enough.
        """
        with self._reading(path):
            if self._local:
                stream = self.fs.open(self._full(path), "rb")
                stream.seek(offset)
            else:
                stream = io.BytesIO(objects.read(self.fs, self._full(path), offset, offset + sum(map(len, buffers))))
            with stream:
                return all(stream.readinto(buffer) == len(buffer) for buffer in buffers)

    @contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        """Write a file that is durable once the block ends. Readers may see it half written."""
        full = self._full(path)
        with self._writing(path):
            self._make_folder_for(path)
            with self.fs.open(full, "wb") as stream:
                yield stream
                if self._local:
                    stream.flush()
                    os.fsync(stream.fileno())
                    _sync_folder_of(full)

    def touch(self, path: str) -> None:
        """An empty file, which even a full disk has room for."""
        with self._writing(path):
            self._make_folder_for(path)
            self.fs.touch(self._full(path))

    def copy(self, path: str, to: str) -> None:
        """For files that never change: on a disk, the two share their bytes."""
        with self._writing(to):
            self._make_folder_for(to)
            (os.link if self._local else self.fs.cp_file)(self._full(path), self._full(to))
            if self._local:
                _sync_folder_of(self._full(to))

    def delete(self, path: str) -> None:
        """A file, or a folder with all that it holds."""
        with self._writing(path), suppress(FileNotFoundError, NotADirectoryError):
            if self._local:
                self.fs.rm(self._full(path), recursive=True)
            else:  # whose `rm` takes a name for a pattern, and hides a refusal
                self.each(self.fs.rm_file, self.fs.find(self._full(path).rstrip("/")))

    def delete_files(self, paths: Iterable[str]) -> None:
        """Exactly these, and the folders that they leave empty."""

        def remove(path: str) -> None:
            with self._writing(path), suppress(FileNotFoundError):
                self.fs.rm_file(self._full(path))
            with suppress(OSError):
                while self._local and "/" in (path := posixpath.dirname(path)):
                    os.rmdir(self._full(path))

        self.each(remove, paths)

    def _get(self, path: str) -> bytes | None:
        """A small file, if it is there."""
        with suppress(FileNotFoundError, NotADirectoryError), self._reading(path):
            return objects.read(self.fs, self._full(path), 0)
        return None

    def _put(self, path: str, data: bytes) -> None:
        """Write a small file, whole or not at all."""
        with self._writing(path):
            if self._local:
                self._stage(path, data, os.replace)
            else:  # an object appears whole
                self.fs.pipe_file(self._full(path), data)

    def _put_new(self, path: str, data: bytes) -> bool:
        """The same, unless the file is there. Returns whether it was written."""
        with self._writing(path), suppress(FileExistsError):
            if self._local:
                self._stage(path, data, _link)
            else:
                objects.require_conditional_writes(self.fs, self._full(objects.PROBE))
                objects.create(self.fs, self._full(path), data)
            return True
        return False

    def _stage(self, path: str, data: bytes, put_in_place: Callable[[str, str], None]) -> None:
        staged = f"{path}.{uuid.uuid4().hex}.tmp"
        try:
            with self.create(staged) as stream:
                stream.write(data)
            put_in_place(self._full(staged), self._full(path))
            _sync_folder_of(self._full(path))
        finally:
            with suppress(OSError):
                os.unlink(self._full(staged))

    def _make_folder_for(self, path: str) -> None:
        if self._local:
            os.makedirs(os.path.dirname(self._full(path)), exist_ok=True)

    def _full(self, path: str) -> str:
        return f"{self._root.rstrip('/')}/{path}"

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # every file system has errors of its own
            if isinstance(error, FileNotFoundError | NotADirectoryError) and not objects.lacks_bucket(error):
                raise
            raise self._failure("read", path, error, "Mend the permissions") from error

    @contextmanager
    def _writing(self, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # What the caller's own block raises passes through here too.
            if isinstance(error, OSError) or type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp")):
                raise self._failure("write", path, error, "Make room or mend the permissions") from error
            raise

    def _failure(self, verb: str, path: str, error: Exception, mend: str) -> UserError:
        cause = (getattr(error, "strerror", None) or first_line(error)).rstrip(".")
        mend = mend if self._local else "Check the bucket, the credentials and the endpoint (AWS_ENDPOINT_URL)"
        return UserError(
            f"Cannot {verb} {self.url(path)}: {cause}. {mend}, or point HS_ASSETS_STORE elsewhere, and run again. "
            "Committed work is kept."
        )


def _walk(folder: str) -> Iterator[tuple[str, int]]:
    """fsspec's would take a folder that cannot be read for an empty one."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path)
            elif entry.is_file():
                with suppress(FileNotFoundError):
                    yield entry.path, entry.stat().st_size


def _link(file: str, to: str) -> None:
    try:
        os.link(file, to)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        raise UserError(
            f"Cannot commit {to}: its file system has no hard links. Point HS_ASSETS_STORE at another disk or, "
            "if this is a mounted bucket, at its s3:// URL."
        ) from None


def _sync_folder_of(file: str) -> None:
    descriptor = os.open(os.path.dirname(file), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
