"""The store's JSON records: checksummed, written whole, and kept twice where no run could make them again."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import xxhash
from pydantic import BaseModel

from hs_assets.store.filesystem import FileSystem, StoreError
from hs_assets.store.paths import COPIED, COPIES, Template
from hs_assets.utils.errors import UserError
from hs_assets.utils.output import output_path

CHECKSUM_KEY = b',\n "xxh3_64": "'  # begins a record's last key, which guards the bytes before it
PUBLISH_PAUSES = (0, 0, 0.1, 0.2, 0.5, 1, 2, 4, 8, 16)  # seconds before each try, while another write is under way


class Damaged(UserError):
    """Something in the store is gone, or is not as it was written. A store that cannot be reached is not damaged."""


class Record(BaseModel):
    """A JSON document in the store. Raise a subclass's `format` when its meaning changes."""

    format: int = 1


R = TypeVar("R", bound=Record)


def home() -> Path:
    """Return the project's home: the folder of Dagster's database and, by default, of the store."""
    return output_path(os.environ.get("HS_ASSETS_HOME") or ".hs-assets", "HS_ASSETS_HOME").absolute()


class Store(FileSystem):
    """The files and records under a URL, which is HS_ASSETS_STORE or else the home's `store` by default."""

    read_only = False

    def __init__(self, url: str | Path | None = None) -> None:
        super().__init__(str(url or os.environ.get("HS_ASSETS_STORE") or home() / "store"))
        self.guards: dict[str, Callable[[], None]] = {}  # each raises if results may no longer be what they claim

    def check_guards(self) -> None:
        """Raise if it is no longer safe to commit or to delete."""
        for guard in list(self.guards.values()):
            guard()

    def names(self, folder: str) -> list[str]:
        """Return the sorted names in a folder, including those of records of which only the copy is left."""
        return sorted(set().union(*map(super().names, _places(folder))))

    def delete(self, path: str) -> None:
        """Delete a file or a folder, and its copy.

        The copy goes last. A process that is killed in between must not leave a damaged record with no copy to read.
        """
        for place in _places(path):
            super().delete(place)

    def read(self, path: str, kind: type[R]) -> R | None:
        """Return a record, or None if there is none. A lost or damaged record is read from its copy.

        A damaged record of a kind that has no copies reads as absent, so that a run makes it again.
        """
        damage = None
        for place in _places(path):
            try:
                if record := self._read(place, kind):
                    return record
            except Damaged as error:
                if place == path:
                    damage = error
        if damage and path.startswith(COPIED):
            raise damage
        return None

    def read_all(self, template: Template, kind: type[R]) -> dict[str, R]:
        """Return the records in a template's folder that match it, by their store paths."""
        listed = [f"{template.folder()}/{name}" for name in self.names(template.folder())]
        files = [file for file in listed if template.matches(file)]
        records = self.each(lambda file: self.read(file, kind), files)
        return {file: record for file, record in zip(files, records, strict=True) if record}

    def replace(self, path: str, record: Record) -> None:
        """Write a record, whole or not at all."""
        data = _serialize(record)
        for place in reversed(_places(path)):  # so that the copy is never the older
            self._put(place, data)

    def publish(self, path: str, record: R) -> R:
        """Write a record unless there is one already, and return the one that is then in the store."""
        for pause in PUBLISH_PAUSES:
            time.sleep(pause)
            if existing := self.read(path, type(record)):
                return existing
            data = _serialize(record)
            try:
                # A write whose reply was lost is sent again, and is then refused because of itself.
                if self._put_new(path, data) or self._load(path) == data:
                    for copy in _places(path)[1:]:
                        self._put(copy, data)
                    return record
                self._read(path, type(record))  # raises if what is in the way is damaged
            except Damaged:
                self.delete(path)
        raise StoreError(
            f"{self.url(path)} cannot be written, because something is there that cannot be read. "
            "If it is a broken link, fix or remove it. Then run again."
        )

    def repair(self, path: str) -> str | None:
        """Check and repair a record and its copy. Returns what was wrong and what was done, or None if all is well."""
        sound = {}
        damaged = []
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
            self._put_new(place, next(iter(sound.values())))
        # A missing copy alone is no damage: a writer that is killed between the two writes leaves none.
        return "One of its two copies was lost or damaged, and is restored." if damaged or path not in sound else None

    def _read(self, path: str, kind: type[R]) -> R | None:
        """Return the record at exactly this path. Raises Damaged if it is there and not valid."""
        data = self._load(path)
        if not data:
            return None
        try:
            document = json.loads(data)
            if document["format"] > kind.model_fields["format"].default:
                raise UserError(f"{self.url(path)} was written by a newer hs-assets. Upgrade to read it.")
            return kind.model_validate(document)
        except (ValueError, KeyError, TypeError):
            raise self._damage_error(path) from None

    def _load(self, path: str) -> bytes | None:
        """Return a record's bytes, if it is there. Raises Damaged if they do not end in their checksum."""
        data = self._get(path)
        if data is None:
            return None
        body, key, ending = data.rpartition(CHECKSUM_KEY)
        if not key or ending != _ending_of(body):
            raise self._damage_error(path)
        return data

    def _damage_error(self, path: str) -> Damaged:
        return Damaged(f"{self.url(path)} is damaged. Bring it back from a backup, or delete it and run again.")


def _places(path: str) -> list[str]:
    """Return the path, and that of its copy if it has one."""
    return [path, COPIES + path] if f"{path}/".startswith(COPIED) else [path]


def _serialize(record: Record) -> bytes:
    body = record.model_dump_json(indent=1).encode().removesuffix(b"\n}")
    return body + CHECKSUM_KEY + _ending_of(body)


def _ending_of(body: bytes) -> bytes:
    return f'{xxhash.xxh3_64_hexdigest(body)}"\n}}'.encode()
