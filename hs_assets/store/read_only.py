"""The view of a store that queries use, so that they change nothing and work where they may not write."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError


class ReadOnlyStore(Store):
    """Keeps new records, such as the pins that a run would make, in memory. It refuses every other change."""

    read_only = True

    def __init__(self, url: str | Path | None = None) -> None:
        super().__init__(url)
        self._records: dict[str, bytes] = {}

    def _get(self, path: str) -> bytes | None:
        return self._records.get(path) or super()._get(path)

    def _put(self, path: str, data: bytes) -> None:
        self._records[path] = data

    def _put_new(self, path: str, data: bytes) -> bool:
        self._put(path, data)
        return True

    @contextmanager
    def _writing(self, path: str) -> Iterator[None]:
        raise UserError(f"This command only reads, and {self.url(path)} needs a change. `hs-assets run` makes it.")
        yield  # never reached, but it makes this a context manager
