"""Files and JSON records under one fsspec URL. Nothing here needs a rename from an object store."""

import io
import json
import os
import posixpath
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
import xxhash
from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel

from hs_assets.errors import UserError, first_line, has_secret
from hs_assets.store.fingerprints import checksum_of

REQUESTS = 32  # to an object store at once
BLOCK_BYTES = 16 << 20
PROBE = "conditional-write"
CHECKSUM = b',\n "xxh3_64": "'  # begins a record's last key, which guards the bytes before it
COPIES = "copies/"
COPIED = ("datasets/", "defaults/", "recipes/", "releases/", "targets/", "versions/")  # no run could make these again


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
        self.guards: dict[str, Callable[[], None]] = {}  # each raises if results may no longer be what they claim

    def url(self, path: str) -> str:
        """Where other programs find `path`."""
        return self._full(path) if self._local else self.fs.unstrip_protocol(self._full(path))

    def each(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Map a function that reads the store: in turn on a disk, many at once where each waits for the network."""
        if self._local:
            return list(map(function, items))
        with ThreadPoolExecutor(REQUESTS) as pool:
            return list(pool.map(function, items))

    def check_guards(self) -> None:
        for guard in list(self.guards.values()):
            guard()

    def names(self, folder: str) -> list[str]:
        names: set[str] = set()
        for place in _places(f"{folder}/"):
            with suppress(FileNotFoundError, NotADirectoryError), self._reading(place):
                full = self._full(place).rstrip("/")
                entries = (entry.rstrip("/") for entry in self.fs.ls(full, False))
                names.update(entry.rsplit("/", 1)[-1] for entry in entries if entry != full)
        return sorted(names)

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
        for place in _places(path if "/" in path else f"{path}/")[::-1]:
            with self._writing(place), suppress(FileNotFoundError, NotADirectoryError):
                if self._local:
                    self.fs.rm(self._full(place), recursive=True)
                else:  # whose `rm` takes a name for a pattern, and hides a refusal
                    self.each(self.fs.rm_file, self.fs.find(self._full(place).rstrip("/")))

    def delete_files(self, paths: Iterable[str]) -> None:
        """Exactly these, and the folders that they leave empty."""

        def remove(path: str) -> None:
            with self._writing(path), suppress(FileNotFoundError):
                self.fs.rm_file(self._full(path))
            with suppress(OSError):
                while self._local and "/" in (path := posixpath.dirname(path)):
                    os.rmdir(self._full(path))

        self.each(remove, paths)

    def read(self, path: str, kind: type[R]) -> R | None:
        """A lost or damaged record comes from its copy. A kind that has no copies reads as absent, to be made again."""
        damage = None
        for place in _places(path):
            try:
                if record := self._read(place, kind):
                    return record
            except Damaged as error:
                damage = error if place == path else damage
        if damage and path.startswith(COPIED):
            raise damage
        return None

    def mend(self, path: str) -> str | None:
        """Check a record, and its copy if it has one. Returns what was wrong, and what was done about it."""
        sound, damaged = {}, []
        for place in _places(path):
            try:
                if data := self._load(place):
                    sound[place] = data
            except Damaged:
                damaged.append(place)
        if not path.startswith(COPIED):
            self.delete_files(damaged)
            return "It was damaged, and is deleted. The next run makes it again." if damaged else None
        if not sound:
            return "It is damaged, and so is its copy. Bring it back from a backup, or delete it." if damaged else None
        self.delete_files(damaged)
        for place in set(_places(path)) - set(sound):
            with self._writing(place), suppress(FileExistsError):
                self._put(place, next(iter(sound.values())), overwrite=False)
        # A writer that is killed between the two leaves no copy, and no damage.
        return "One of its two copies was lost or damaged, and is restored." if damaged or path not in sound else None

    def replace(self, path: str, record: Record) -> None:
        """Write a record, whole or not at all."""
        data = _serialize(record)
        for place in _places(path)[::-1]:  # so that the copy is never the older
            with self._writing(place):
                self._put(place, data, overwrite=True)

    def publish(self, path: str, record: R) -> R:
        """Write a record unless there is one already, and return the one that stands."""
        while not (standing := self.read(path, type(record))):
            with self._writing(path), suppress(FileExistsError):
                self._put(path, data := _serialize(record), overwrite=False)
                for copy in _places(path)[1:]:
                    self._put(copy, data, overwrite=True)
                return record
            try:
                self._read(path, type(record))
            except Damaged:
                self.delete(path)
        return standing

    def _read(self, path: str, kind: type[R]) -> R | None:
        if not (data := self._load(path)):
            return None
        try:
            if (document := json.loads(data))["format"] > kind.model_fields["format"].default:
                raise UserError(f"{self.url(path)} was written by a newer hs-assets. Upgrade to read it.")
            return kind.model_validate(document)
        except (ValueError, KeyError, TypeError):
            raise self._damage(path) from None

    def _load(self, path: str) -> bytes | None:
        try:
            with self._reading(path):
                data = self.fs.cat_file(self._full(path), start=0)  # given no range, s3fs first asks for the size
        except (FileNotFoundError, NotADirectoryError):
            return None
        body, guarded, end = data.rpartition(CHECKSUM)
        if guarded and end == _end_of(body):
            return data
        if not guarded:  # another program has written it out
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(data)["format"] > 0:
                    return data
        raise self._damage(path)

    def _damage(self, path: str) -> Damaged:
        return Damaged(f"{self.url(path)} is damaged. Bring it back from a backup, or delete it and run again.")

    def _put(self, path: str, data: bytes, overwrite: bool) -> None:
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

    def _make_folder_for(self, path: str) -> None:
        if self._local:
            os.makedirs(os.path.dirname(self._full(path)), exist_ok=True)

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


def _places(path: str) -> list[str]:
    return [path, COPIES + path] if path.startswith(COPIED) else [path]


def _serialize(record: Record) -> bytes:
    body = record.model_dump_json(indent=1).encode().removesuffix(b"\n}")
    return body + CHECKSUM + _end_of(body)


def _end_of(body: bytes) -> bytes:
    return f'{xxhash.xxh3_64_hexdigest(body)}"\n}}'.encode()


def _walk(folder: str) -> Iterator[tuple[str, int]]:
    """fsspec's would take a folder that cannot be read for an empty one."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path)
            elif entry.is_file():
                with suppress(FileNotFoundError):
                    yield entry.path, entry.stat().st_size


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
