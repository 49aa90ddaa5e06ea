"""Files and JSON records under one fsspec URL. Nothing here needs a rename from an object store."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel

from hs_assets.errors import UserError, first_line


class Record(BaseModel):
    """A JSON document in the store. Raise a subclass's `format` when its meaning changes."""

    format: int = 1


R = TypeVar("R", bound=Record)


def home() -> Path:
    return Path(os.environ.get("HS_ASSETS_HOME") or ".hs-assets").expanduser().absolute()


class Store:
    def __init__(self, url: str | Path | None = None) -> None:
        url = str(url or os.environ.get("HS_ASSETS_STORE") or home() / "store")
        try:
            self.fs, self._root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise UserError(f"Cannot open the store that HS_ASSETS_STORE names: {first_line(error)}") from None
        self._local = isinstance(self.fs, LocalFileSystem)

    def url(self, path: str) -> str:
        """Where other programs find `path`."""
        return self._full(path) if self._local else self.fs.unstrip_protocol(self._full(path))

    def names(self, folder: str) -> list[str]:
        self.fs.invalidate_cache(self._full(folder))
        try:
            return sorted(entry.rstrip("/").rsplit("/", 1)[-1] for entry in self.fs.ls(self._full(folder), False))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def open(self, path: str) -> IO[bytes]:
        return self.fs.open(self._full(path), "rb")

    @contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        """Write a file that is durable once the block ends. Readers may see it half written."""
        full = self._full(path)
        try:
            if self._local:
                os.makedirs(os.path.dirname(full), exist_ok=True)
            with self.fs.open(full, "wb") as stream:
                yield stream
                if self._local:
                    stream.flush()
                    os.fsync(stream.fileno())
                    _sync_folder_of(full)
        except OSError as error:
            raise UserError(
                f"Cannot write {self.url(path)}: {error.strerror or first_line(error)}. Make room or mend the "
                "permissions, or point HS_ASSETS_STORE elsewhere, and run again. Committed work is kept."
            ) from error

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            self.fs.rm(self._full(path), recursive=True)

    def read(self, path: str, kind: type[R]) -> R | None:
        try:
            document = json.loads(self.fs.cat_file(self._full(path)))
            if document["format"] > kind.model_fields["format"].default:
                raise UserError(f"{self.url(path)} was written by a newer hs-assets. Upgrade to read it.")
            return kind.model_validate(document)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.url(path)} is damaged. Delete it and run again to rebuild it.") from None

    def replace(self, path: str, record: Record) -> None:
        """Write a record, whole or not at all."""
        self._put(path, record, overwrite=True)

    def publish(self, path: str, record: R) -> R:
        """Write a record unless there is one already, and return the one that stands."""
        if standing := self.read(path, type(record)):
            return standing
        try:
            self._put(path, record, overwrite=False)
        except FileExistsError:
            return self.publish(path, record)
        return record

    def _put(self, path: str, record: Record, overwrite: bool) -> None:
        data = record.model_dump_json(indent=1).encode()
        if not self._local:  # an object appears whole, and "create" is a conditional write
            self.fs.pipe_file(self._full(path), data, mode="overwrite" if overwrite else "create")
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
        return f"{self._root}/{path}"


def _sync_folder_of(file: str) -> None:
    descriptor = os.open(os.path.dirname(file), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
