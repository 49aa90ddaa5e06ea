"""Take the green off what Dagster shows as materialized, and the store no longer holds."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import dagster as dg

from hs_assets.conversations import chunks as conversations
from hs_assets.conversations.catalog import chunk_digests, last_snapshot
from hs_assets.conversations.source import Source
from hs_assets.defs import keys, queries
from hs_assets.defs.metadata import data_version
from hs_assets.defs.planner import ChunkCache, Work
from hs_assets.pipeline.pipeline import VERSIONED_NAMES, Pipeline, data_stage_names
from hs_assets.registry.releases import Releases
from hs_assets.registry.versions import list_versions
from hs_assets.store.artifacts import Artifact

LOST = "The store no longer holds it. The next run computes it again."


def invalidate_lost(pipeline: Pipeline, instance: dg.DagsterInstance, holdings: ChunkCache) -> dict[str, str]:
    """Returns what was green and lost, by store path where that is known. Needs no target and no source.

    What `gc` has deleted is not lost: its partition is removed.
    """
    lost = [pair for source in pipeline.sources for pair in _chunks(pipeline, instance, holdings, source)]
    return dict([*lost, *_versions(pipeline, instance)])


def _chunks(
    pipeline: Pipeline, instance: dg.DagsterInstance, holdings: ChunkCache, source: Source
) -> Iterator[tuple[str, str]]:
    store, partitions = pipeline.store, keys.chunk_partitions(source)
    # Dagster is asked first: a run that goes on meanwhile writes to the store before it reports.
    order, read = instance.get_dynamic_partitions(partitions), keys.asset_key("source", pipeline.recipe, source)
    assets = {stage: keys.asset_key(stage, pipeline.recipe, source) for stage in data_stage_names(pipeline.recipe)}
    reports = {stage: queries.data_versions(instance, asset) for stage, asset in assets.items()}
    was_read, snapshot = queries.latest(instance, read)[0], last_snapshot(source, store)
    digests = own = {chunk.key: chunk.digest for chunk in snapshot.chunks} if snapshot else {}
    if set(order).union(*reports.values()) - own.keys():
        digests = chunk_digests(store, source.id) | own
    if was_read and not snapshot:
        instance.wipe_assets([read])
        yield read.to_user_string(), "The store has no record of its rows."
    for stage, asset in assets.items():
        names = [stage] if stage == conversations.FOLDER else [f"{stage}/{name}" for name in store.names(stage)]
        folders, reported = {data_version(name): name for name in names}, reports[stage]
        paths, by_folder = {}, defaultdict(set)
        for key in reported.keys() & digests.keys():
            if folder := folders.get(reported[key]):
                paths[key] = f"{folder}/{digests[key]}"
                by_folder[folder].add(digests[key])
        held = {f"{top}/{digest}" for top, some in by_folder.items() for digest in holdings.among(store, top, some)}
        gone = {key for key in reported if paths.get(key) not in held and digests.get(key) != ""}
        for key in _mark(instance, asset, partitions, gone, everything=len(gone) == len(reported)):
            if key in own or not snapshot:
                yield paths.get(key, f"{asset.to_user_string()} {key}"), LOST
    for key in order:
        if not digests.get(key):
            instance.delete_dynamic_partition(partitions, key)


def _versions(pipeline: Pipeline, instance: dg.DagsterInstance) -> Iterator[tuple[str, str]]:
    store, partitions = pipeline.store, keys.version_partitions(pipeline.recipe)
    if not (order := instance.get_dynamic_partitions(partitions)):
        return
    reports = {
        stage: queries.data_versions(instance, keys.asset_key(stage, pipeline.recipe)) for stage in VERSIONED_NAMES
    }
    releases = Releases(store, pipeline.recipe.name, list_versions(store, pipeline.recipe.name))
    stored = [f"{folder}/{name}" for folder in ("drafts", "evaluations") for name in store.names(folder)]
    paths = {data_version(path): path for path in stored}
    kept, spent = pipeline.kept(), set()
    for stage in VERSIONED_NAMES:
        asset = keys.asset_key(stage, pipeline.recipe)
        reported = {name: paths.get(own) for name, own in reports[stage].items()}
        if stage == "release":  # its decision is what counts
            gone = {name for name in reported if not releases.last_decision(name)}
        else:
            held = store.each(lambda path: path and Artifact(store, path).committed(), reported.values())
            gone = {name for name, manifest in zip(reported, held, strict=True) if not manifest}
        if stage == "draft":
            spent = {name for name in gone & releases.versions.keys() if releases.draft_path(name) not in kept}
        for name in _mark(instance, asset, partitions, gone - spent, everything=len(gone) == len(reported)):
            yield reported[name] or f"{asset.to_user_string()} {name}", LOST
    for name in order:
        if name in spent or name not in releases.versions:
            instance.delete_dynamic_partition(partitions, name)


def _mark(
    instance: dg.DagsterInstance, asset: dg.AssetKey, partitions: str, gone: set[str], everything: bool
) -> list[str]:
    """Returns those that were green. Dagster can forget only a whole asset, so a part of one is failed by a run."""
    if not gone:
        return []
    order, definition = instance.get_dynamic_partitions(partitions), dg.DynamicPartitionsDefinition(name=partitions)
    green = queries.materialized_partitions(instance, asset, definition, gone.intersection(order))
    if everything:
        instance.wipe_assets([asset])
        return sorted(green)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)

        @dg.asset(key=asset, partitions_def=definition, backfill_policy=dg.BackfillPolicy.single_run())
        def lost() -> None:
            raise dg.Failure(LOST)

    for wanted, stretch in groupby(order, green.__contains__):
        if wanted:
            dg.materialize([lost], queries.QUIET, instance, raise_on_error=False, tags=Work(asset, list(stretch)).tags)
    return sorted(green)
