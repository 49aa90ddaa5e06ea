"""Invalidates the partitions that Dagster shows as materialized and the store no longer holds."""

import warnings
from collections import defaultdict
from itertools import groupby

import dagster as dg

from hs_assets.conversations.catalog import chunk_digests, last_snapshot
from hs_assets.conversations.source import Source
from hs_assets.defs import keys, queries
from hs_assets.defs.metadata import data_version
from hs_assets.defs.planner import ChunkCache, Work
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.registry.releases import Releases
from hs_assets.registry.versions import list_versions
from hs_assets.stages.base import ChunkedStage, VersionedStage
from hs_assets.stages.table import chunked_stages, versioned_stages
from hs_assets.stages.versioned import DraftStage
from hs_assets.store.artifacts import Artifact

LOST = "The store no longer holds it. The next run computes it again."


def invalidate_lost(pipeline: Pipeline, instance: dg.DagsterInstance, chunk_cache: ChunkCache) -> dict[str, str]:
    """Invalidate what is lost, and return a message for each, by store path where that is known.

    What `gc` has deleted is not lost: its partition is removed. This needs neither the target nor the datasets' files.
    """
    lost: dict[str, str] = {}
    for source in pipeline.sources:
        lost |= _invalidate_chunks(pipeline, instance, chunk_cache, source)
    return lost | _invalidate_versions(pipeline, instance)


def _invalidate_chunks(
    pipeline: Pipeline, instance: dg.DagsterInstance, chunk_cache: ChunkCache, source: Source
) -> dict[str, str]:
    # Dagster is asked first: a run that is under way writes to the store before it reports.
    partitions = keys.chunk_partitions(source)
    registered = instance.get_dynamic_partitions(partitions)
    assets = {stage: keys.asset_key(stage.name, pipeline.recipe, source) for stage in chunked_stages(pipeline.recipe)}
    reported = {stage: queries.data_versions(instance, asset) for stage, asset in assets.items()}
    source_asset = keys.asset_key(keys.SOURCE, pipeline.recipe, source)
    was_read, _ = queries.latest(instance, source_asset)

    snapshot = last_snapshot(source, pipeline.store)
    current = {chunk.key: chunk.digest for chunk in snapshot.chunks} if snapshot else {}
    digests = current  # by partition. That of a chunk which `gc` has deleted is empty
    if set(registered).union(*reported.values()) - current.keys():
        digests = chunk_digests(pipeline.store, source.id) | current

    lost = {}
    if was_read and not snapshot:
        instance.wipe_assets([source_asset])
        lost[source_asset.to_user_string()] = "The store has no record of its rows."
    for stage, asset in assets.items():
        result_paths, held = _find_chunks(stage, pipeline, chunk_cache, reported[stage], digests)
        gone = {key for key in reported[stage] if key not in held and digests.get(key) != ""}
        for key in _invalidate(instance, asset, partitions, gone, everything=len(gone) == len(reported[stage])):
            if key in current or not snapshot:
                lost[result_paths.get(key, f"{asset.to_user_string()} {key}")] = LOST
    for key in registered:
        if not digests.get(key):
            instance.delete_dynamic_partition(partitions, key)
    return lost


def _find_chunks(
    stage: ChunkedStage, pipeline: Pipeline, chunk_cache: ChunkCache, reported: dict[str, str], digests: dict[str, str]
) -> tuple[dict[str, str], set[str]]:
    """Return the store path of each reported partition whose folder exists, and the partitions that are committed."""
    folders = {data_version(folder): folder for folder in stage.stored_folders(pipeline)}
    by_folder = defaultdict(list)
    for key in reported.keys() & digests.keys():
        if reported[key] in folders:
            by_folder[folders[reported[key]]].append(key)
    result_paths: dict[str, str] = {}
    held: set[str] = set()
    for folder, partitions in by_folder.items():
        committed = chunk_cache.committed(pipeline.store, folder, {digests[key] for key in partitions})
        result_paths |= {key: f"{folder}/{digests[key]}" for key in partitions}
        held |= {key for key in partitions if digests[key] in committed}
    return result_paths, held


def _invalidate_versions(pipeline: Pipeline, instance: dg.DagsterInstance) -> dict[str, str]:
    # Here too, Dagster is asked first.
    recipe = pipeline.recipe
    partitions = keys.version_partitions(recipe)
    registered = instance.get_dynamic_partitions(partitions)
    if not registered:
        return {}
    assets = {stage: keys.asset_key(stage.name, recipe) for stage in versioned_stages(recipe)}
    reported = {stage: queries.data_versions(instance, asset) for stage, asset in assets.items()}
    version_asset = keys.asset_key(keys.VERSION, recipe)
    version_report = queries.latest_metadata(instance, version_asset)

    releases = Releases(pipeline.store, recipe.name, list_versions(pipeline.store, recipe.name))
    if version_report and version_report.get("version") not in releases.versions:
        instance.wipe_assets([version_asset])
    kept = pipeline.kept()
    collected: set[str] = set()  # the versions whose drafts `gc` was free to delete
    lost = {}
    for stage, asset in assets.items():
        gone = _lost_results(stage, pipeline, releases, reported[stage])
        if isinstance(stage, DraftStage):
            collected = {
                name for name in gone.keys() & releases.versions.keys() if releases.draft_path(name) not in kept
            }
        everything = len(gone) == len(reported[stage])
        for name in _invalidate(instance, asset, partitions, gone.keys() - collected, everything):
            lost[gone[name] or f"{asset.to_user_string()} {name}"] = LOST
    for name in registered:
        if name in collected or name not in releases.versions:
            instance.delete_dynamic_partition(partitions, name)
    return lost


def _lost_results(
    stage: VersionedStage, pipeline: Pipeline, releases: Releases, reported: dict[str, str]
) -> dict[str, str | None]:
    """Return the reported versions whose result is lost, each with its store path if its folder still exists."""
    stored = {data_version(path): path for path in stage.stored_paths(pipeline)}
    result_paths = {name: stored.get(reported[name]) for name in reported}

    def is_lost(name: str) -> bool:
        path = result_paths[name]
        return stage.is_lost(releases, name, Artifact(pipeline.store, path) if path else None)

    answers = pipeline.store.each(is_lost, result_paths)
    return {name: path for (name, path), lost in zip(result_paths.items(), answers, strict=True) if lost}


def _invalidate(
    instance: dg.DagsterInstance, asset: dg.AssetKey, partitions: str, gone: set[str], everything: bool
) -> list[str]:
    """Stop showing these partitions as materialized, and return those that were.

    Dagster's SQL storage can wipe only a whole asset, so a part of one is invalidated by a run that fails it.
    """
    if not gone:
        return []
    order = instance.get_dynamic_partitions(partitions)
    definition = dg.DynamicPartitionsDefinition(name=partitions)
    materialized = queries.materialized_partitions(instance, asset, definition, gone.intersection(order))
    if everything:
        instance.wipe_assets([asset])
        return sorted(materialized)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)

        @dg.asset(key=asset, partitions_def=definition, backfill_policy=dg.BackfillPolicy.single_run())
        def lost() -> None:
            raise dg.Failure(LOST)

    for is_materialized, stretch in groupby(order, lambda key: key in materialized):
        if is_materialized:
            dg.materialize([lost], queries.QUIET, instance, raise_on_error=False, tags=Work(asset, list(stretch)).tags)
    return sorted(materialized)
