"""Which processes are at work in a store, so that `gc` keeps out of their way.

A lease is an empty file that its process touches every minute. Each side writes its own before it looks for the
other's, so at least one sees the other: a worker then waits, and `gc` leaves alone whatever a worker may use.
On the holder's own machine a file lock tells at once whether it lives, even if it is suspended.
"""

import fcntl
import logging
import os
import re
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError

FOLDER = "leases"
NAME = r"[0-9a-f]{16}\.(?:work|gc)"
RENEW_SECONDS = 60
LAPSE_SECONDS = 900

_SEED = uuid.uuid4().hex
_mutex = threading.Lock()
_users: Counter[str] = Counter()
_held: dict[str, ExitStack] = {}


@dataclass(frozen=True)
class Lease:
    name: str

    @property
    def process(self) -> str:
        return self.name[:8]

    @property
    def path(self) -> str:
        return f"{FOLDER}/{self.name}"

    @property
    def lock_file(self) -> str:
        return os.path.join(tempfile.gettempdir(), f"hs-assets-{self.name}")

    def is_live(self, store: Store) -> bool:
        if (locked := self.is_locked()) is not None:
            return locked
        return (age := store.age(self.path)) is not None and age < LAPSE_SECONDS

    def is_locked(self) -> bool | None:
        """None if it is another machine's."""
        try:
            with open(self.lock_file) as stream:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return False
        except BlockingIOError:
            return True
        except OSError:
            return None

    def remove(self, store: Store) -> None:
        store.delete_files([self.path])
        with suppress(OSError):
            os.unlink(self.lock_file)


def process() -> str:
    return fingerprint(_SEED, os.getpid())[:8]


def live(store: Store, kind: str = "") -> list[Lease]:
    return [lease for lease in _listed(store) if lease.name.endswith(kind) and lease.is_live(store)]


@contextmanager
def lease(store: Store) -> Iterator[None]:
    """Waits while `gc` is deleting. A process needs one, however many of its threads and blocks ask."""
    key = process() + store.url("")
    with _mutex:
        if not _users[key]:
            with ExitStack() as stack:
                stack.enter_context(_hold(store, "work"))
                others = _listed(store)
                for killed in (other for other in others if other.is_locked() is False):
                    with suppress(UserError):
                        killed.remove(store)
                if any(other.name.endswith("gc") and other.is_live(store) for other in others):
                    logging.getLogger(__name__).warning("Waiting for `hs-assets gc` to finish.")
                    while live(store, "gc"):
                        time.sleep(0.5)
                _held[key] = stack.pop_all()
        _users[key] += 1
    try:
        yield
    finally:
        with _mutex:
            _users[key] -= 1
            if not _users[key] and key in _held:
                _held.pop(key).close()


@contextmanager
def exclusive(store: Store) -> Iterator[None]:
    """No work begins until the block ends. What had begun goes on, and `live` lists it."""
    key = process() + store.url("")
    with _hold(store, "gc") as mine:
        if live(store, "gc") != [mine]:
            raise UserError("Another `hs-assets gc` is at work in this store. Run again when it has finished.")
        for other in _listed(store):
            if not other.is_live(store):
                other.remove(store)

        def require_fresh() -> None:
            if (age := store.age(mine.path)) is None or age > LAPSE_SECONDS / 2:
                raise UserError("`hs-assets gc` was held up for so long that a run may have begun. Run it again.")

        store.guards["gc"] = require_fresh
        _users[key] += 1  # its own writers need no other
        try:
            yield
        finally:
            _users[key] -= 1
            del store.guards["gc"]


def _listed(store: Store) -> list[Lease]:
    return [Lease(name) for name in store.names(FOLDER) if re.fullmatch(NAME, name)]


@contextmanager
def _hold(store: Store, kind: str) -> Iterator[Lease]:
    mine, over = Lease(f"{process()}{uuid.uuid4().hex[:8]}.{kind}"), threading.Event()

    def renew() -> None:
        renewed = time.time()
        while not over.wait(RENEW_SECONDS):
            if kind == "gc" and time.time() - renewed > LAPSE_SECONDS / 2:
                return  # others may have seen it lapse
            with suppress(UserError):
                store.touch(mine.path)
                renewed = time.time()

    with ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(open(mine.lock_file, "x")), fcntl.LOCK_EX)
        except OSError:  # the lease's age will have to tell
            with suppress(OSError):
                os.unlink(mine.lock_file)
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            store.touch(mine.path)
            yield mine
        finally:
            over.set()
            renewer.join()
            with suppress(UserError):  # it will lapse
                mine.remove(store)
