"""The one planner: what is missing for a recipe, and ready to be computed.

A partition is done when its latest materialization carries the fingerprint that the recipe asks for
today, and the store still holds it. Anything else is missing. Work that the store turns out to
hold already is only reported, so a lost Dagster database costs no computing.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import compress, groupby

import dagster as dg

from hs_assets.conversations.catalog import Chunk, last_snapshot
from hs_assets.conversations.ingest import current_snapshot
from hs_assets.conversations.source import Source
from hs_assets.defs import keys, queries
from hs_assets.defs.metadata import data_version, snapshot_fingerprint
from hs_assets.pipeline.pipeline import CHUNKED_NAMES, VERSIONED_NAMES, Pipeline, data_stage_names, unskipped
from hs_assets.pipeline.results import outcome
from hs_assets.recipe import Recipe
from hs_assets.registry.history import standing_version
from hs_assets.registry.versions import Version
from hs_assets.store.artifacts import MANIFEST, Artifact
from hs_assets.store.store import Store

CHUNKS_PER_RUN = {"conversations": 1024, "tokens": 16}  # of the stages that load no model


def chunks_per_run(recipe: Recipe, stage: str) -> int:
    """For the sensor and for backfills. A local run takes all that there are."""
    return CHUNKS_PER_RUN.get(stage, recipe.cluster.chunks_per_op)


@dataclass(frozen=True)
class Work:
    """One run: an asset, and partitions of it that are next to each other."""

    asset: dg.AssetKey
    partitions: list[str] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def tags(self) -> dict[str, str]:
        if len(self.partitions) < 2:
            return {queries.PARTITION: self.partitions[0]} if self.partitions else {}
        return {queries.FIRST: self.partitions[0], queries.LAST: self.partitions[-1]}

    def split(self, size: int, alone: Container[str]) -> Iterator["Work"]:
        for is_alone, group in groupby(self.chunks, lambda chunk: chunk.key in alone):
            chunks, step = list(group), 1 if is_alone else size
            for start in range(0, len(chunks), step):
                part = chunks[start : start + step]
                yield Work(self.asset, [chunk.key for chunk in part], part)


class ChunkCache:
    """Which chunks a store holds. Each manifest is looked for once: after that, a listing shows that it is there."""

    def __init__(self, thorough: bool = False) -> None:
        """`thorough` also looks at the size of every file, and discards a chunk that has lost any."""
        self.thorough = thorough
        self._known: dict[str, set[str]] = defaultdict(set)

    def among(self, store: Store, folder: str, digests: set[str]) -> set[str]:
        known, listed = self._known[store.url(folder)], set(store.names(folder))
        known &= listed
        unknown = list((digests & listed) - known)
        if self.thorough:
            found = store.each(lambda digest: Artifact(store, f"{folder}/{digest}").confirm_or_discard(), unknown)
        else:
            found = store.each(lambda digest: store.age(f"{folder}/{digest}/{MANIFEST}") is not None, unknown)
        known.update(compress(unknown, found))
        return known & digests

    def forget(self) -> None:
        self._known.clear()


class Planner:
    """Looks at each thing once. After a run, make a new one."""

    def __init__(self, pipeline: Pipeline, instance: dg.DagsterInstance, holdings: ChunkCache | None = None) -> None:
        self._pipeline, self._recipe, self._instance = pipeline, pipeline.recipe, instance
        self._holdings = holdings or ChunkCache(thorough=True)
        self.snapshot = cache(lambda source: last_snapshot(source, pipeline.store))
        self.missing = cache(self._missing)
        self._order = cache(lambda source: instance.get_dynamic_partitions(keys.chunk_partitions(source)))

    def plan(self, stage: str) -> list[Work]:
        """The stage's missing work whose inputs are done."""
        sources = self._pipeline.sources
        if stage == "source":
            return [Work(keys.asset_key(stage, self._recipe, s)) for s in sources if not self._is_current(s)]
        if stage in CHUNKED_NAMES:
            return [work for source in sources for work in self.chunk_work(stage, source)]
        if version := self.version():
            for step in VERSIONED_NAMES[: VERSIONED_NAMES.index(stage) + 1]:
                asset, artifact = keys.asset_key(step, self._recipe), outcome(self._pipeline, step, version)
                if not self.holds(asset, version.name, [artifact.path]):
                    return [Work(asset, [version.name])] if step == stage else []
        return []

    def chunks(self, source: Source) -> list[Chunk]:
        return unskipped(source, self.snapshot(source))

    def ingested(self, source: Source) -> bool:
        """Whether Dagster and the store both hold the last reading of the source, however old that is."""
        if not (snapshot := self.snapshot(source)):
            return False
        _, reported = queries.latest(self._instance, keys.asset_key("source", self._recipe, source))
        digests = {chunk.digest for chunk in snapshot.chunks}
        held = self._holdings.among(self._pipeline.store, self._pipeline.folder("conversations"), digests)
        return (
            reported == snapshot_fingerprint(snapshot)
            and {chunk.key for chunk in snapshot.chunks} <= set(self._order(source))
            and held == digests
        )

    def between(self, source: Source, first: str, last: str) -> Sequence[str]:
        """The chunks of a run's range. Dagster takes keys in the order in which they were added, not as they sort."""
        order = self._order(source)
        return order[order.index(first) : order.index(last) + 1] if first in order and last in order else []

    def blocked(self, stage: str, source: Source) -> Container[str]:
        """The chunks whose input to the stage is missing."""
        stages = data_stage_names(self._recipe)
        return self.missing(stages[position - 1], source) if (position := stages.index(stage)) else ()

    def chunk_work(self, stage: str, source: Source, without: Container[str] = ()) -> list[Work]:
        if stage not in data_stage_names(self._recipe) or not (missing := self.missing(stage, source)):
            return []
        asset, blocked = keys.asset_key(stage, self._recipe, source), self.blocked(stage, source)
        groups = groupby(self._order(source), lambda key: key in missing and key not in blocked and key not in without)
        stretches = [list(stretch) for wanted, stretch in groups if wanted]
        return [Work(asset, stretch, [missing[key] for key in stretch]) for stretch in stretches]

    def has_states(self) -> bool:
        last = data_stage_names(self._recipe)[-1]
        return all(self.chunks(source) and not self.missing(last, source) for source in self._pipeline.sources)

    def version(self, min_new_share: float = 0) -> Version | None:
        """Return the version for today's inputs, made if need be, once their states are complete. This may read data.

        The newest version stands while the new rows are under `min_new_share` of the released version's.
        """
        if not self.has_states():
            return None
        pipeline, version = self._pipeline, None
        if min_new_share:
            version = standing_version(pipeline.store, pipeline.releases(), pipeline.inputs(), min_new_share)
        version = version or pipeline.version()
        self._instance.add_dynamic_partitions(keys.version_partitions(self._recipe), [version.name])
        return version

    def holds(self, asset: dg.AssetKey, version: str, paths: list[str]) -> bool:
        """Whether a version's draft or evaluation is done, as one of these results."""
        reported, store = queries.data_versions(self._instance, asset).get(version), self._pipeline.store
        # Each is looked at, green or not: a step would take one that has lost a file for done.
        whole = [path for path in paths if Artifact(store, path).confirm_or_discard()]
        return any(reported == data_version(path) for path in whole)

    def _is_current(self, source: Source) -> bool:
        return self.ingested(source) and current_snapshot(source, self._pipeline.store) is not None

    def _missing(self, stage: str, source: Source) -> dict[str, Chunk]:
        folder, chunks = self._pipeline.folder(stage), self.chunks(source)
        reported = queries.data_versions(self._instance, keys.asset_key(stage, self._recipe, source))
        wanted = data_version(folder)
        green = {chunk.key: chunk.digest for chunk in chunks if reported.get(chunk.key) == wanted}
        asked = {chunk.digest for chunk in chunks} if self._holdings.thorough else set(green.values())
        held = self._holdings.among(self._pipeline.store, folder, asked)
        return {chunk.key: chunk for chunk in chunks if green.get(chunk.key) not in held}
