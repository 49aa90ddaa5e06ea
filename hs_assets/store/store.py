"""The store's JSON records: checksummed, written whole, and kept twice where no run could make them again."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import xxhash
from pydantic import BaseModel

from hs_assets.store.filesystem import FileSystem
from hs_assets.utils.errors import UserError

CHECKSUM = b',\n "xxh3_64": "'  # begins a record's last key, which guards the bytes before it
COPIES = "copies/"
COPIED = ("datasets/", "defaults/", "owners/", "recipes/", "releases/", "targets/", "versions/")
PAUSES = (0, 0, 0.1, 0.2, 0.5, 1, 2, 4, 8, 16)  # seconds before each try to publish, while another's write is under way


class Damaged(UserError):
    """Something in the store is gone, or is not as it was written. A store that cannot be reached is not damaged."""


class Record(BaseModel):
    """A JSON document in the store. Raise a subclass's `format` when its meaning changes."""

    format: int = 1


R = TypeVar("R", bound=Record)


def home() -> Path:
    return Path(os.environ.get("HS_ASSETS_HOME") or ".hs-assets").expanduser().absolute()


class Store(FileSystem):
    read_only = False

    def __init__(self, url: str | Path | None = None) -> None:
        super().__init__(str(url or os.environ.get("HS_ASSETS_STORE") or home() / "store"))
        self.guards: dict[str, Callable[[], None]] = {}  # each raises if results may no longer be what they claim

    def check_guards(self) -> None:
        for guard in list(self.guards.values()):
            guard()

    def names(self, folder: str) -> list[str]:
        """With those of which only the copy is left."""
        return sorted(set().union(*map(super().names, _places(folder))))

    def delete(self, path: str) -> None:
        """With its copy."""
        for place in _places(path)[::-1]:
            super().delete(place)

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

    def repair(self, path: str) -> str | None:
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
            self._put_new(place, next(iter(sound.values())))
        # A writer that is killed between the two leaves no copy, and no damage.
        return "One of its two copies was lost or damaged, and is restored." if damaged or path not in sound else None

    def replace(self, path: str, record: Record) -> None:
        """Write a record, whole or not at all."""
        data = _serialize(record)
        for place in _places(path)[::-1]:  # so that the copy is never the older
            self._put(place, data)

    def publish(self, path: str, record: R) -> R:
        """Write a record unless there is one already, and return the one that stands."""
        for pause in PAUSES:
            time.sleep(pause)
            if standing := self.read(path, type(record)):
                return standing
            try:
                # A write whose reply was lost is sent again, and is then refused because of itself.
                if self._put_new(path, data := _serialize(record)) or self._load(path) == data:
                    for copy in _places(path)[1:]:
                        self._put(copy, data)
                    return record
                self._read(path, type(record))
            except Damaged:
                self.delete(path)
        raise UserError(
            f"{self.url(path)} cannot be written, because something is there, and yet cannot be read. "
            "If it is a broken link, mend or remove it. Then run again."
        )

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
        if (data := self._get(path)) is None:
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


def _places(path: str) -> list[str]:
    return [path, COPIES + path] if f"{path}/".startswith(COPIED) else [path]


def _serialize(record: Record) -> bytes:
    body = record.model_dump_json(indent=1).encode().removesuffix(b"\n}")
    return body + CHECKSUM + _end_of(body)


def _end_of(body: bytes) -> bytes:
    return f'{xxhash.xxh3_64_hexdigest(body)}"\n}}'.encode()
