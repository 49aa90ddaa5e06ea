"""The one planner: what is missing for a recipe, and ready to be computed.

A partition is done when its latest materialization carries the fingerprint that the recipe asks for
today, and the store still holds it. Anything else is missing. Work that the store turns out to
hold already is only reported, so a lost Dagster database costs no computing.
"""

from dataclasses import dataclass, field
from itertools import groupby

import dagster as dg

from hs_assets.conversations.ingest import Chunk, current_snapshot
from hs_assets.conversations.source import Source
from hs_assets.defs import keys
from hs_assets.defs.metadata import FINGERPRINT, snapshot_fingerprint
from hs_assets.pipeline import CHUNKED, Pipeline, chunked_stages
from hs_assets.store.artifacts import Artifact
from hs_assets.training.versions import version_for


@dataclass(frozen=True)
class Work:
    """One run: an asset, and partitions of it that are next to each other."""

    asset: dg.AssetKey
    partitions: list[str] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def tags(self) -> dict[str, str]:
        if len(self.partitions) < 2:
            return {"dagster/partition": self.partitions[0]} if self.partitions else {}
        first, *_, last = self.partitions
        return {"dagster/asset_partition_range_start": first, "dagster/asset_partition_range_end": last}


class Planner:
    def __init__(self, pipeline: Pipeline, instance: dg.DagsterInstance) -> None:
        self._pipeline, self._recipe, self._instance = pipeline, pipeline.recipe, instance

    def plan(self, stage: str) -> list[Work]:
        """The stage's missing work whose inputs are done."""
        if stage == "source":
            return [work for source in self._pipeline.sources for work in self._source(source)]
        if stage in CHUNKED:
            return [work for source in self._pipeline.sources for work in self._chunks(stage, source)]
        return self._version(stage)

    def _source(self, source: Source) -> list[Work]:
        asset, snapshot = keys.asset_key("source", self._recipe, source), current_snapshot(source, self._pipeline.store)
        registered = set(self._instance.get_dynamic_partitions(keys.chunk_partitions(source)))
        done = (
            snapshot is not None
            and self._fingerprints(asset).get(None) == snapshot_fingerprint(snapshot)
            and all(chunk.key in registered for chunk in snapshot.chunks)
        )
        return [] if done else [Work(asset)]

    def _chunks(self, stage: str, source: Source) -> list[Work]:
        stages = chunked_stages(self._recipe)
        missing = self._missing(stage, source) if stage in stages else {}
        if missing and (position := stages.index(stage)):
            blocked = self._missing(stages[position - 1], source)
            missing = {key: chunk for key, chunk in missing.items() if key not in blocked}
        # A range in Dagster follows the order in which keys were added.
        order = self._instance.get_dynamic_partitions(keys.chunk_partitions(source))
        stretches = [list(stretch) for wanted, stretch in groupby(order, missing.__contains__) if wanted]
        asset = keys.asset_key(stage, self._recipe, source)
        return [Work(asset, stretch, [missing[key] for key in stretch]) for stretch in stretches]

    def _version(self, stage: str) -> list[Work]:
        pipeline, store = self._pipeline, self._pipeline.store
        if any(not pipeline.chunks(source) or self._missing("states", source) for source in pipeline.sources):
            return []
        version = version_for(store, self._recipe.name, pipeline.inputs())
        self._instance.add_dynamic_partitions(keys.version_partitions(self._recipe), [version.name])
        for step in ("draft", "evaluation")[: 1 if stage == "draft" else 2]:
            asset, artifact = keys.asset_key(step, self._recipe), pipeline.result(step, version.inputs)
            if not _is_done(artifact, self._fingerprints(asset).get(version.name)):
                return [Work(asset, [version.name])] if step == stage else []
        return []

    def _missing(self, stage: str, source: Source) -> dict[str, Chunk]:
        reported = self._fingerprints(keys.asset_key(stage, self._recipe, source))
        return {
            chunk.key: chunk
            for chunk in self._pipeline.chunks(source)
            if not _is_done(self._pipeline.artifact(stage, chunk.digest), reported.get(chunk.key))
        }

    def _fingerprints(self, asset: dg.AssetKey) -> dict[str | None, object]:
        """Of each partition's latest materialization."""
        latest: dict[str | None, object] = {}
        cursor, more = None, True
        while more:
            records, cursor, more = self._instance.fetch_materializations(asset, limit=1000, cursor=cursor)
            for record in records:  # newest first
                if materialization := record.asset_materialization:
                    entry = materialization.metadata.get(FINGERPRINT)
                    latest.setdefault(materialization.partition, entry.value if entry else None)
        return latest


def _is_done(artifact: Artifact, reported: object) -> bool:
    return reported == artifact.path and artifact.committed() is not None
