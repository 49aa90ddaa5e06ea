"""Leases say which processes are at work in a store, so that `gc` keeps out of their way.

A lease is an empty file that its process touches every minute. A worker and `gc` each write their lease before they
look for the other's, so at least one sees the other. A worker then waits, and `gc` leaves alone whatever a worker may
use. On the holder's machine, a file lock tells at once whether it is alive, even while it is suspended.
"""

import fcntl
import logging
import os
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from hs_assets.store import paths
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError

RENEW_SECONDS = 60
LAPSE_SECONDS = 900
PROCESS_ID_LENGTH = 8

_SEED = uuid.uuid4().hex
_mutex = threading.Lock()
# By process and store: how many blocks use the lease, and what releases it.
_users: Counter[str] = Counter()
_held: dict[str, ExitStack] = {}


@dataclass(frozen=True)
class Lease:
    """One lease. Its name is a `unique_name`, followed by ".work" or ".gc"."""

    name: str

    @property
    def process(self) -> str:
        return self.name[:PROCESS_ID_LENGTH]

    @property
    def path(self) -> str:
        return paths.lease(self.name)

    @property
    def lock_file(self) -> str:
        return os.path.join(tempfile.gettempdir(), f"hs-assets-{self.name}")

    def is_live(self, store: Store) -> bool:
        """Return whether the holder is alive: by its lock if it is on this machine, or else by the lease's age."""
        locked = self.is_locked()
        if locked is not None:
            return locked
        age = store.age(self.path)
        return age is not None and age < LAPSE_SECONDS

    def is_locked(self) -> bool | None:
        """Return whether a process holds the lease's lock, or None if the lease is another machine's."""
        try:
            with open(self.lock_file) as stream:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return False
        except BlockingIOError:
            return True
        except OSError:
            return None

    def remove(self, store: Store) -> None:
        """Delete the lease and its lock file."""
        store.delete_files([self.path])
        with suppress(OSError):
            os.unlink(self.lock_file)


def process() -> str:
    """Return the id of this process. It differs between machines, and after a fork."""
    return fingerprint(_SEED, os.getpid())[:PROCESS_ID_LENGTH]


def unique_name() -> str:
    """Return a new name for a lease or a writer, which begins with the id of this process."""
    return process() + uuid.uuid4().hex[:8]


def live(store: Store, kind: str = "") -> list[Lease]:
    """Return the leases whose holders are alive: all, or those of the kind "work" or "gc"."""
    return [lease for lease in _listed(store) if lease.name.endswith(kind) and lease.is_live(store)]


@contextmanager
def lease(store: Store) -> Iterator[None]:
    """Hold a work lease for the block, after waiting for any `gc` that is deleting.

    A process holds one lease, however many of its threads and blocks ask.
    """
    key = process() + store.url("")
    with _mutex:
        if not _users[key]:
            with ExitStack() as stack:
                stack.enter_context(_hold(store, "work"))
                others = _listed(store)
                _remove_killed(store, others)
                _wait_for_gc(store, others)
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
    """Hold the gc lease, so that no work begins until the block ends. Work that had begun goes on: see `live`."""
    key = process() + store.url("")
    with _hold(store, "gc") as held:
        if live(store, "gc") != [held]:
            raise UserError("Another `hs-assets gc` is at work in this store. Run again when it has finished.")
        for other in _listed(store):
            if not other.is_live(store):
                other.remove(store)

        def require_fresh() -> None:
            age = store.age(held.path)
            if age is None or age > LAPSE_SECONDS / 2:
                raise UserError("`hs-assets gc` was held up for so long that a run may have begun. Run it again.")

        store.guards["gc"] = require_fresh
        _users[key] += 1  # so that this process's writers take no work lease
        try:
            yield
        finally:
            _users[key] -= 1
            del store.guards["gc"]


def _listed(store: Store) -> list[Lease]:
    found = map(Lease, store.names(paths.lease.folder()))
    return [lease for lease in found if paths.lease.matches(lease.path)]


def _remove_killed(store: Store, others: list[Lease]) -> None:
    """Remove the leases of this machine's dead processes."""
    for other in others:
        if other.is_locked() is False:
            with suppress(UserError):
                other.remove(store)


def _wait_for_gc(store: Store, others: list[Lease]) -> None:
    if any(other.name.endswith("gc") and other.is_live(store) for other in others):
        logging.getLogger(__name__).warning("Waiting for `hs-assets gc` to finish.")
        while live(store, "gc"):
            time.sleep(0.5)


@contextmanager
def _hold(store: Store, kind: str) -> Iterator[Lease]:
    """Write a new lease, keep it fresh during the block, and remove it."""
    held = Lease(f"{unique_name()}.{kind}")
    released = threading.Event()

    def renew() -> None:
        renewed = time.time()
        while not released.wait(RENEW_SECONDS):
            if kind == "gc" and time.time() - renewed > LAPSE_SECONDS / 2:
                return  # others may have seen it lapse
            with suppress(UserError):
                store.touch(held.path)
                renewed = time.time()

    with ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(open(held.lock_file, "x")), fcntl.LOCK_EX)
        except OSError:  # others will have to go by the lease's age
            with suppress(OSError):
                os.unlink(held.lock_file)
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            store.touch(held.path)
            yield held
        finally:
            released.set()
            renewer.join()
            with suppress(UserError):  # it will lapse
                held.remove(store)
