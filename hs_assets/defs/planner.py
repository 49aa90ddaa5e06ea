"""The one planner, for the local run, the sensor and a launch from the UI: what is missing, and ready to be computed.

The store is the truth, and Dagster's database is its index. A partition is done when its latest materialization carries
the fingerprint that the recipe asks for today, and the store still holds it. Anything else is missing. Work that the
store turns out to hold already is only reported, so a lost Dagster database costs no computing.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import compress, groupby

import dagster as dg

from hs_assets.conversations.catalog import Chunk, last_snapshot
from hs_assets.conversations.ingest import current_snapshot
from hs_assets.conversations.source import Source
from hs_assets.defs import keys, queries
from hs_assets.defs.metadata import data_version, snapshot_fingerprint
from hs_assets.pipeline.pipeline import Pipeline, unskipped
from hs_assets.pipeline.retry_state import recipe_fingerprint
from hs_assets.registry.versions import Version
from hs_assets.stages.base import ChunkedStage, VersionedStage
from hs_assets.stages.table import chunked_stages, versioned_stages
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Store

MAX_RUNS = 64  # of one asset, queued or running


@dataclass(frozen=True)
class Work:
    """One run: an asset, and partitions of it that are next to each other."""

    asset: dg.AssetKey
    partitions: list[str] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def tags(self) -> dict[str, str]:
        """The tags that tell Dagster the run's partitions."""
        if not self.partitions:
            return {}
        if len(self.partitions) == 1:
            return {queries.PARTITION: self.partitions[0]}
        return {queries.FIRST: self.partitions[0], queries.LAST: self.partitions[-1]}

    def split(self, size: int, alone: Container[str] = ()) -> Iterator["Work"]:
        """Yield runs of at most `size` chunks. Each of the partitions in `alone` gets a run to itself."""
        for is_alone, group in groupby(self.chunks, lambda chunk: chunk.key in alone):
            chunks = list(group)
            step = 1 if is_alone else size
            for start in range(0, len(chunks), step):
                part = chunks[start : start + step]
                yield Work(self.asset, [chunk.key for chunk in part], part)


class ChunkCache:
    """Remembers which chunks a store holds. Each manifest is looked for once, and after that a listing is enough."""

    def __init__(self, thorough: bool = False) -> None:
        """With `thorough`, it also checks the size of every file, and discards a chunk that has lost any."""
        self.thorough = thorough
        self._known: dict[str, set[str]] = defaultdict(set)

    def committed(self, store: Store, folder: str, digests: set[str]) -> set[str]:
        """Return those of the digests that are committed in a stage's folder."""

        def is_committed(digest: str) -> bool:
            if self.thorough:
                return Artifact(store, f"{folder}/{digest}").confirm_or_discard()
            return store.age(f"{folder}/{digest}/{paths.MANIFEST}") is not None

        listed = set(store.names(folder))
        known = self._known[store.url(folder)]
        known &= listed
        unknown = list((digests & listed) - known)
        known.update(compress(unknown, store.each(is_committed, unknown)))
        return known & digests

    def clear(self) -> None:
        self._known.clear()


class Planner:
    """Plans one recipe. It changes nothing in Dagster and looks at each thing once, so make a new one after a run.

    Only `sources_to_read` and `is_version_due` look at a dataset's files or a model, so the sensor can use the rest.
    """

    def __init__(self, pipeline: Pipeline, instance: dg.DagsterInstance, chunk_cache: ChunkCache | None = None) -> None:
        self._pipeline = pipeline
        self._recipe = pipeline.recipe
        self._instance = instance
        self._chunk_cache = chunk_cache or ChunkCache(thorough=True)
        self._stages = chunked_stages(self._recipe)
        self.snapshot = cache(lambda source: last_snapshot(source, pipeline.store))
        self.missing = cache(self._missing)
        self._order = cache(lambda source: instance.get_dynamic_partitions(keys.chunk_partitions(source)))

    # Sources

    def sources_to_read(self) -> list[Work]:
        """Return a run for each source that was never read, has lost chunks, or whose files have changed."""
        return [
            Work(keys.asset_key(keys.SOURCE, self._recipe, source))
            for source in self._pipeline.sources
            if not (self.is_ingested(source) and current_snapshot(source, self._pipeline.store))
        ]

    def is_ingested(self, source: Source) -> bool:
        """Return whether Dagster and the store both hold the last reading of the source, however old that is."""
        snapshot = self.snapshot(source)
        if not snapshot:
            return False
        _, reported = queries.latest(self._instance, keys.asset_key(keys.SOURCE, self._recipe, source))
        digests = {chunk.digest for chunk in snapshot.chunks}
        committed = self._chunk_cache.committed(self._pipeline.store, paths.conversations.folder(), digests)
        return (
            reported == snapshot_fingerprint(snapshot)
            and {chunk.key for chunk in snapshot.chunks} <= set(self._order(source))
            and committed == digests
        )

    # Chunks

    def chunks(self, source: Source) -> list[Chunk]:
        """Return the source's chunks, without those that are skipped, or that an adapted draft does not need."""
        return [chunk for chunk in unskipped(source, self.snapshot(source)) if chunk.digest not in self._left_out]

    def between(self, source: Source, first: str, last: str) -> Sequence[str]:
        """Return the partitions of a run's range. Dagster orders them as they were added, not as they sort."""
        order = self._order(source)
        return order[order.index(first) : order.index(last) + 1] if first in order and last in order else []

    def blocked(self, stage: ChunkedStage, source: Source) -> Container[str]:
        """Return the partitions whose input to the stage is missing."""
        position = self._stages.index(stage)
        return self.missing(self._stages[position - 1], source) if position else ()

    def chunk_work(self, stage: ChunkedStage, source: Source, without: Container[str] = ()) -> list[Work]:
        """Return a run for each stretch of the source's chunks that the stage lacks, and whose input is done."""
        missing = self.missing(stage, source)
        if not missing:
            return []
        asset = keys.asset_key(stage.name, self._recipe, source)
        blocked = self.blocked(stage, source)
        groups = groupby(self._order(source), lambda key: key in missing and key not in blocked and key not in without)
        stretches = [list(stretch) for is_ready, stretch in groups if is_ready]
        return [Work(asset, stretch, [missing[key] for key in stretch]) for stretch in stretches]

    def stage_work(self, stage: ChunkedStage) -> list[Work]:
        """Return the stage's `chunk_work` for all sources."""
        return [work for source in self._pipeline.sources for work in self.chunk_work(stage, source)]

    def has_all_chunks(self) -> bool:
        """Return whether every dataset has chunks and the last chunked stage has them all, as a version needs."""
        last = self._stages[-1]
        return all(self.chunks(source) and not self.missing(last, source) for source in self._pipeline.sources)

    # Versions

    def version_marks(self) -> dict[str, str]:
        """Return fingerprints of the settings and the data. The `version` step reports those that it went by.

        That of the data changes with every ingest, even an empty one: the evaluation prompts may have changed.
        """
        sources = [keys.asset_key(keys.SOURCE, self._recipe, source) for source in self._pipeline.sources]
        ingests = [queries.latest(self._instance, asset) for asset in sources]
        return {
            "settings_id": fingerprint(recipe_fingerprint(self._recipe), self._pipeline.states.fingerprint),
            "data_id": fingerprint(ingests, *sorted(self._left_out)),
        }

    @cached_property
    def reported_version(self) -> Version | None:
        """The version that the `version` asset last reported, if the store and Dagster both still have it."""
        name = self._version_report.get("version")
        if name not in self._instance.get_dynamic_partitions(keys.version_partitions(self._recipe)):
            return None
        return next((version for version in self._pipeline.versions() if version.name == name), None)

    def changes_since_version(self) -> set[str]:
        """Return the names of the `version_marks` that differ from what the `version` asset last reported."""
        return {name for name, mark in self.version_marks().items() if self._version_report.get(name) != mark}

    def is_version_due(self) -> bool:
        """Return whether the `version` step would report another version than it last did. This may read data."""
        return not self.reported_version or self.reported_version != self._pipeline.current_version()

    def version_work(self, version: Version, runs_here: bool = False) -> tuple[VersionedStage, Work] | None:
        """Return the first stage that the version lacks, and its run. `runs_here` is for the local run."""
        for stage in versioned_stages(self._recipe):
            asset = keys.asset_key(stage.name, self._recipe)
            reported = queries.data_versions(self._instance, asset).get(version.name)
            # Each is checked, materialized or not: a step would take one that has lost a file for done.
            results = stage.acceptable(self._pipeline, version, runs_here)
            whole = [data_version(result.path) for result in results if result.confirm_or_discard()]
            if reported not in whole:
                return stage, Work(asset, [version.name])
        return None

    @cached_property
    def _left_out(self) -> set[str]:
        return self._pipeline.left_out()

    @cached_property
    def _version_report(self) -> dict[str, str]:
        return queries.latest_metadata(self._instance, keys.asset_key(keys.VERSION, self._recipe)) or {}

    def _missing(self, stage: ChunkedStage, source: Source) -> dict[str, Chunk]:
        """Return the source's chunks that the stage has not done, by partition."""
        folder = stage.folder(self._pipeline)
        wanted = data_version(folder)
        chunks = self.chunks(source)
        reported = queries.data_versions(self._instance, keys.asset_key(stage.name, self._recipe, source))
        materialized = {chunk.key: chunk.digest for chunk in chunks if reported.get(chunk.key) == wanted}
        to_check = {chunk.digest for chunk in chunks} if self._chunk_cache.thorough else set(materialized.values())
        committed = self._chunk_cache.committed(self._pipeline.store, folder, to_check)
        return {chunk.key: chunk for chunk in chunks if materialized.get(chunk.key) not in committed}
