"""Says which chunks any recipe has computed, since moving their rows to other chunks would waste that work."""

from contextlib import suppress
from functools import cached_property

from pydantic import BaseModel

from hs_assets.conversations.catalog import Chunk
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Record, Store
from hs_assets.utils.errors import UserError


class _Inputs(BaseModel):
    chunks: list[Chunk]


class _Version(Record):
    """The part of a version's record that names its chunks. The whole is in registry/versions.py."""

    inputs: _Inputs


class ComputedChunks:
    """The digests of the chunks that have states or, as with `states.keep: false`, are in a version.

    Whose they are does not matter, because recipes with other targets and settings may share a dataset's snapshot.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    def __contains__(self, digest: str) -> bool:
        states = (Artifact(self._store, paths.chunk("states", spec, digest)) for spec in self._state_specs)
        return any(map(Artifact.committed, states)) or digest in self._in_versions

    @cached_property
    def _state_specs(self) -> list[str]:
        return self._store.names(paths.chunk.folder("states"))

    @cached_property
    def _in_versions(self) -> set[str]:
        files = filter(paths.version.matches, self._store.files(paths.version.folder()))
        return {chunk.digest for chunks in self._store.each(self._chunks_of, list(files)) for chunk in chunks}

    def _chunks_of(self, path: str) -> list[Chunk]:
        with suppress(UserError):  # damage in another recipe is no reason to stop
            if version := self._store.read(path, _Version):
                return version.inputs.chunks
        return []
