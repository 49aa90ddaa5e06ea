"""Files and JSON records under one fsspec URL. Nothing here needs a rename from an object store."""

import io
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel

from hs_assets.errors import UserError, first_line, has_secret

REQUESTS = 32  # to an object store at once
BLOCK_BYTES = 16 << 20
PROBE = "conditional-write"


class Damaged(UserError):
    """Something in the store is gone, or is not as it was written. A store that cannot be reached is not damaged."""


class Record(BaseModel):
    """A JSON document in the store. Raise a subclass's `format` when its meaning changes."""

    format: int = 1


R = TypeVar("R", bound=Record)
T = TypeVar("T")


def home() -> Path:
    return Path(os.environ.get("HS_ASSETS_HOME") or ".hs-assets").expanduser().absolute()


class Store:
    def __init__(self, url: str | Path | None = None) -> None:
        url = str(url or os.environ.get("HS_ASSETS_STORE") or home() / "store")
        if has_secret(url):  # the store's URL is shown in messages, in `status` and in Dagster's UI
            raise UserError(
                "HS_ASSETS_STORE holds a password or a query. Write it as s3://bucket/folder, and give "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL in the environment."
            )
        try:
            self.fs, self._root = fsspec.url_to_fs(url, **_options(url))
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
        with ThreadPoolExecutor(REQUESTS) as pool:
            return list(pool.map(function, items))

    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError), self._reading(folder):
            entries = (entry.rstrip("/") for entry in self.fs.ls(self._full(folder), False))
            return sorted(entry.rsplit("/", 1)[-1] for entry in entries if entry != self._full(folder).rstrip("/"))
        return []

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
                stream = io.BytesIO(
                    self.fs.cat_file(self._full(path), start=offset, end=offset + sum(map(len, buffers)))
                )
            with stream:
                return all(stream.readinto(buffer) == len(buffer) for buffer in buffers)

    @contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        """Write a file that is durable once the block ends. Readers may see it half written."""
        full = self._full(path)
        with self._writing(path):
            if self._local:
                os.makedirs(os.path.dirname(full), exist_ok=True)
            with self.fs.open(full, "wb") as stream:
                yield stream
                if self._local:
                    stream.flush()
                    os.fsync(stream.fileno())
                    _sync_folder_of(full)

    def delete(self, path: str) -> None:
        with self._writing(path), suppress(FileNotFoundError, NotADirectoryError):
            self.fs.rm(self._full(path), recursive=True)

    def read(self, path: str, kind: type[R]) -> R | None:
        try:
            with self._reading(path):
                data = self.fs.cat_file(self._full(path), start=0)  # given no range, s3fs first asks for the size
            document = json.loads(data)
            if document["format"] > kind.model_fields["format"].default:
                raise UserError(f"{self.url(path)} was written by a newer hs-assets. Upgrade to read it.")
            return kind.model_validate(document)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{self.url(path)} is damaged. Delete it and run again to rebuild it.") from None

    def replace(self, path: str, record: Record) -> None:
        """Write a record, whole or not at all."""
        with self._writing(path):
            self._put(path, record, overwrite=True)

    def publish(self, path: str, record: R) -> R:
        """Write a record unless there is one already, and return the one that stands."""
        while not (standing := self.read(path, type(record))):
            with self._writing(path), suppress(FileExistsError):
                self._put(path, record, overwrite=False)
                return record
        return standing

    def _put(self, path: str, record: Record, overwrite: bool) -> None:
        data = record.model_dump_json(indent=1).encode()
        if not self._local:  # an object appears whole
            if overwrite:
                self.fs.pipe_file(self._full(path), data)
            else:
                _require_conditional_writes(self.fs, self._full(PROBE))
                _create_object(self.fs, self._full(path), data)
            return
        staged = f"{path}.{uuid.uuid4().hex}.tmp"
        try:
            with self.create(staged) as stream:
                stream.write(data)
            (os.replace if overwrite else os.link)(self._full(staged), self._full(path))
            _sync_folder_of(self._full(path))
        finally:
            with suppress(OSError):
                os.unlink(self._full(staged))

    def _full(self, path: str) -> str:
        return f"{self._root.rstrip('/')}/{path}"

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            raise
        except Exception as error:  # every file system has errors of its own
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


def _options(url: str) -> dict[str, Any]:
    """A cached listing would hide what other processes have written since."""
    if "://" not in url:
        return {}
    options: dict[str, Any] = {"use_listings_cache": False}
    if url.startswith("s3://"):
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": 2 * REQUESTS, **own}
    return options


def _create_object(fs: Any, path: str, data: bytes) -> None:
    """Raises FileExistsError if another writer was first, which s3fs itself does only for Amazon's wording."""
    try:
        fs.pipe_file(path, data, mode="create")
    except OSError as error:
        status = (getattr(error.__cause__, "response", None) or {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
        if status == HTTPStatus.CONFLICT:  # the other's write is still under way
            time.sleep(0.2)
        elif status != HTTPStatus.PRECONDITION_FAILED:
            raise
        raise FileExistsError(path) from None


@cache
def _require_conditional_writes(fs: Any, probe: str) -> None:
    """On a server that ignores the condition two writers would both win, and each remove the other's files."""
    with suppress(FileExistsError):
        for _ in range(2):
            _create_object(fs, probe, b"Written to check that the store refuses to write it again.\n")
        raise UserError(
            "The store that HS_ASSETS_STORE names ignores conditional writes (If-None-Match), so commits to it "
            "would not be safe. Upgrade its server, or use a volume."
        )


def _sync_folder_of(file: str) -> None:
    descriptor = os.open(os.path.dirname(file), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
