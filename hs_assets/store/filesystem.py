"""Files under one fsspec URL, on a disk or in an object store. An object store needs no rename for them."""

import errno
import io
import os
import posixpath
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from hs_assets.store import paths, s3, transfers
from hs_assets.store.fingerprints import checksum_of
from hs_assets.utils.errors import UserError, first_line, has_secret

T = TypeVar("T")


class StoreError(UserError):
    """The store cannot be opened, read or written. That says nothing against what it holds: see `Damaged`."""


class FileSystem:
    """Reads and writes files by their store paths, which are relative to the URL."""

    def __init__(self, url: str) -> None:
        if has_secret(url):  # the store's URL is shown in messages, in `status` and in Dagster's UI
            raise StoreError(
                "HS_ASSETS_STORE holds a password or a query. Write it as s3://bucket/folder, and give "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL in the environment."
            )
        try:
            self.fs, self._root = fsspec.url_to_fs(url, **s3.options(url))
        except (ImportError, ValueError) as error:
            raise StoreError(f"Cannot open the store that HS_ASSETS_STORE names: {first_line(error)}") from None
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self._is_s3 = url.startswith(s3.SCHEMES)

    def url(self, path: str) -> str:
        """Return the absolute path or the URL at which other programs find a store path."""
        return self._full(path) if self.is_local else self.fs.unstrip_protocol(self._full(path))

    def each(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Return the function's result for each item. On an object store, many calls wait for the network at once."""
        if self.is_local:
            return list(map(function, items))
        with ThreadPoolExecutor(s3.REQUESTS) as pool:
            return list(pool.map(function, items))

    def names(self, folder: str) -> list[str]:
        """Return the sorted names of the files and folders in a folder, which need not exist."""
        full = self._full(folder).rstrip("/")
        with suppress(FileNotFoundError, NotADirectoryError), self._reading(folder):
            entries = (entry.rstrip("/") for entry in self.fs.ls(full, False))
            return sorted({entry.rsplit("/", 1)[-1] for entry in entries if entry != full})
        return []

    def files(self, folder: str) -> dict[str, int]:
        """Return the size of every file under a folder, by its store path. Links to folders are not followed."""
        full = self._full(folder)
        start = len(self._full(""))
        with self._reading(folder):
            if self.is_local:
                return {name[start:]: size for name, size in _walk(full)}
            found = self.fs.find(full, detail=True).items()
            return {
                name[start:]: info["size"]
                for name, info in found
                if name.startswith(f"{full}/") and not name.endswith("/")
            }

    def age(self, path: str) -> float | None:
        """Return the seconds since a file was written, or None if it is not there."""
        with suppress(FileNotFoundError), self._reading(path):
            return time.time() - self.fs.modified(self._full(path)).timestamp()
        return None

    def checksum(self, path: str) -> str | None:
        """Read all of a file and return its checksum, or None if it is not there."""
        with suppress(FileNotFoundError), self._reading(path), self.fs.open(self._full(path), "rb") as stream:
            return checksum_of(stream)
        return None

    def open(self, path: str) -> IO[bytes]:
        """Open a file to read as often as needed. An object is downloaded once, to disk if it is large."""
        with self._reading(path):
            if self.is_local:
                return self.fs.open(self._full(path), "rb")
            return transfers.download(self.fs, self._full(path))

    def read_into(self, path: str, offset: int, buffers: list[memoryview]) -> bool:
        """Fill the buffers from one range of a file, and return whether the file was long enough.

        It makes no copy from a disk, and one request to an object store.
        """
        with self._reading(path):
            if self.is_local:
                stream = self.fs.open(self._full(path), "rb")
                stream.seek(offset)
            else:
                stream = io.BytesIO(s3.read(self.fs, self._full(path), offset, offset + sum(map(len, buffers))))
            with stream:
                return all(stream.readinto(buffer) == len(buffer) for buffer in buffers)

    @contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        """Write a file that is durable once the block ends. Readers may see it half written."""
        full = self._full(path)
        with self._writing(path):
            self._make_folder_for(path)
            with transfers.upload(self.fs, full) if self._is_s3 else self.fs.open(full, "wb") as stream:
                yield stream
                if self.is_local:
                    stream.flush()
                    os.fsync(stream.fileno())
                    _sync_folder_of(full)

    def touch(self, path: str) -> None:
        """Write an empty file, which even a full disk has room for."""
        with self._writing(path):
            self._make_folder_for(path)
            self.fs.touch(self._full(path))

    def copy(self, path: str, to: str) -> None:
        """Copy a file that never changes. On a disk, the two share their bytes."""
        with self._writing(to):
            self._make_folder_for(to)
            if self.is_local:
                os.link(self._full(path), self._full(to))
                _sync_folder_of(self._full(to))
            else:
                self.fs.cp_file(self._full(path), self._full(to))

    def delete(self, path: str) -> None:
        """Delete a file, or a folder with all that it holds."""
        with self._writing(path), suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                self.fs.rm(self._full(path), recursive=True)
            else:  # an object store's `rm` takes a name for a pattern, and hides a refusal
                self.each(self.fs.rm_file, self.fs.find(self._full(path).rstrip("/")))

    def delete_files(self, files: Iterable[str]) -> None:
        """Delete exactly these files, and the folders below the top level that they leave empty."""
        self.each(self._delete_file, files)

    def _delete_file(self, path: str) -> None:
        with self._writing(path), suppress(FileNotFoundError):
            self.fs.rm_file(self._full(path))
        if not self.is_local:
            return
        folder = posixpath.dirname(path)
        with suppress(OSError):  # at the first that is not empty
            while "/" in folder:
                os.rmdir(self._full(folder))
                folder = posixpath.dirname(folder)

    def _get(self, path: str) -> bytes | None:
        """Return the bytes of a small file, or None if it is not there."""
        with suppress(FileNotFoundError, NotADirectoryError), self._reading(path):
            return s3.read(self.fs, self._full(path), 0)
        return None

    def _put(self, path: str, data: bytes) -> None:
        """Write a small file, whole or not at all."""
        with self._writing(path):
            if self.is_local:
                self._stage(path, data, os.replace)
            else:  # an object appears whole
                self.fs.pipe_file(self._full(path), data)

    def _put_new(self, path: str, data: bytes) -> bool:
        """Write a small file, whole or not at all, unless it exists. Returns whether it was written."""
        with self._writing(path), suppress(FileExistsError):
            if self.is_local:
                self._stage(path, data, _link)
            else:
                s3.require_conditional_writes(self.fs, self._full(paths.conditional_write_probe()))
                s3.create(self.fs, self._full(path), data)
            return True
        return False

    def _stage(self, path: str, data: bytes, put_in_place: Callable[[str, str], None]) -> None:
        """Write a local file under a temporary name, and then give it its real one."""
        staged = paths.staged(path, uuid.uuid4().hex)
        try:
            with self.create(staged) as stream:
                stream.write(data)
            if os.path.getsize(self._full(staged)) != len(data):  # a new record has no copy yet to be restored from
                raise OSError(errno.EIO, "The disk kept only a part of it")
            put_in_place(self._full(staged), self._full(path))
            _sync_folder_of(self._full(path))
        finally:
            with suppress(OSError):
                os.unlink(self._full(staged))

    def _make_folder_for(self, path: str) -> None:
        if self.is_local:
            os.makedirs(os.path.dirname(self._full(path)), exist_ok=True)

    def _full(self, path: str) -> str:
        return f"{self._root.rstrip('/')}/{path}"

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        """Turn every error but that of a missing file into a StoreError."""
        try:
            yield
        except Exception as error:  # every file system has errors of its own
            if isinstance(error, FileNotFoundError | NotADirectoryError) and not s3.lacks_bucket(error):
                raise
            raise self._failure("read", path, error, "Fix the permissions") from error

    @contextmanager
    def _writing(self, path: str) -> Iterator[None]:
        """Turn the file system's errors into a StoreError. Others come from the caller's block, and pass through."""
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) or (not self.is_local and s3.is_client_error(error)):
                raise self._failure("write", path, error, "Make room or fix the permissions") from error
            raise

    def _failure(self, verb: str, path: str, error: Exception, local_fix: str) -> StoreError:
        cause = (getattr(error, "strerror", None) or first_line(error)).rstrip(".")
        fix = local_fix if self.is_local else "Check the bucket, the credentials and the endpoint (AWS_ENDPOINT_URL)"
        return StoreError(
            f"Cannot {verb} {self.url(path)}: {cause}. {fix}, or point HS_ASSETS_STORE elsewhere, and run again. "
            "Committed work is kept."
        )


def _walk(folder: str) -> Iterator[tuple[str, int]]:
    """Yield each file under a folder with its size. fsspec's walk takes an unreadable folder for an empty one."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path)
            elif entry.is_file():
                with suppress(FileNotFoundError):
                    yield entry.path, entry.stat().st_size


def _link(file: str, to: str) -> None:
    """Give a file a second name. Unlike a rename, this fails if the name is taken."""
    try:
        os.link(file, to)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        raise StoreError(
            f"Cannot commit {to}: its file system has no hard links. Point HS_ASSETS_STORE at another disk or, "
            "if this is a mounted bucket, at its s3:// URL."
        ) from None


def _sync_folder_of(file: str) -> None:
    descriptor = os.open(os.path.dirname(file), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
