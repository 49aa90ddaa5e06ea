"""What each kind of asset does when it is materialized."""

from collections.abc import Iterator

import dagster as dg

from hs_assets.conversations.catalog import digest_of
from hs_assets.conversations.ingest import ingest
from hs_assets.conversations.source import Source
from hs_assets.defs import keys, metadata, queries
from hs_assets.defs.invalidate import invalidate_lost
from hs_assets.defs.k8s import executor
from hs_assets.defs.launch import Launch
from hs_assets.defs.logs import MATERIALIZE_ALL
from hs_assets.defs.planner import ChunkCache, Planner
from hs_assets.defs.resources import store_of, worker_of
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe
from hs_assets.registry.history import standing_version
from hs_assets.registry.production import production_summary, refresh_request
from hs_assets.registry.versions import Version
from hs_assets.release.monitor import take_reading
from hs_assets.release.webhook import send_events
from hs_assets.stages.base import CheckResult, ChunkedStage, VersionedStage
from hs_assets.stages.table import CHUNKED, STAGE_NAMES, chunked_stages
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Damaged
from hs_assets.tools.gc_roots import record_gc_root
from hs_assets.tools.preflight import check_recipe
from hs_assets.utils.errors import CheckFailed, UserError

Context = dg.AssetExecutionContext
Events = Iterator[dg.AssetMaterialization | dg.MaterializeResult | dg.AssetCheckResult]
Sharers = list[tuple[Recipe, Source]]  # the recipes that share an asset, each with its own label for the dataset


def read_source(context: Context, sharers: Sharers) -> Events:
    """Ingest a dataset, and add a partition for each new chunk."""
    pipeline, source = _first_usable(context, sharers)
    snapshot = ingest(source, pipeline.store, worker_of(context).progress)
    context.instance.add_dynamic_partitions(keys.chunk_partitions(source), [chunk.key for chunk in snapshot.chunks])
    data_version = dg.DataVersion(metadata.snapshot_fingerprint(snapshot))
    yield dg.MaterializeResult(metadata=metadata.of_snapshot(snapshot), data_version=data_version)


def streams(stage: ChunkedStage) -> bool:
    """Return whether the stage reports each chunk as it commits, and not all of them when its step ends.

    Dagster skips the steps after such a step in the same run, so only the last of the chunked stages may.
    """
    return stage is CHUNKED[-1]


def run_chunked(context: Context, stage: ChunkedStage, sharers: Sharers) -> Events:
    """Run a stage on the chunks of the run's partitions."""
    pipeline, source = _first_usable(context, sharers)
    worker = worker_of(context)
    partitions = context.partition_keys
    digests = [digest_of(source, pipeline.store, partition) for partition in partitions]
    missing = set(stage.missing(pipeline, digests))
    data_version = metadata.data_version(stage.folder(pipeline))
    manifests = {}
    try:
        for manifest, partition, digest in zip(stage.run(worker, pipeline, digests), partitions, digests, strict=True):
            manifests[partition] = manifest
            shown = metadata.of_artifact(
                stage.output(pipeline, digest), manifest, computed_earlier=digest not in missing
            )
            shown = metadata.for_dagster(shown | stage.metadata(worker, pipeline, digest))
            if streams(stage):
                tags = {queries.DATA_VERSION: data_version}
                yield dg.AssetMaterialization(context.asset_key, partition=partition, metadata=shown, tags=tags)
            else:
                context.add_asset_metadata(shown, partition_key=partition)
    except CheckFailed as failure:
        if stage.check:
            yield metadata.check_result(CheckResult(False, str(failure)))
        raise
    if not streams(stage):
        yield dg.MaterializeResult(data_version=dg.DataVersion(data_version))
    if stage.check:
        yield metadata.check_result(stage.check_result(manifests))


def make_version(context: Context, recipe: Recipe) -> Events:
    """Report the version for today's inputs, made if need be, and add its partition.

    In a backfill, this also runs the selected stages on the partitions that are new since the launch: see launch.py.
    """
    pipeline = claimed_pipeline(context, recipe)
    launch = Launch(context, pipeline)
    launch.wait_for_turn()
    invalidate_lost(pipeline, context.instance, ChunkCache())
    check_recipe(pipeline, STAGE_NAMES)
    launch.complete_chunks()

    pipeline = pipeline.reopened()  # the chunks may have taken days
    planner = Planner(pipeline, context.instance, ChunkCache())
    marks = planner.version_marks()  # before the chunks are listed, so that a later ingest is noticed
    is_automated = queries.REQUESTED_FOR in context.run.tags
    if not planner.has_all_chunks():
        problem = f"No version can be made yet, because {chunked_stages(recipe)[-1].name} are missing."
        if not is_automated:
            raise Damaged(problem)  # for which the local run plans again, and the UI says what to press
        context.log.info(f"{problem} The sensor asks again when they are complete.")
        return
    version = _version_that_waits(context, pipeline) if is_automated else None
    version = version or pipeline.version()
    context.instance.add_dynamic_partitions(keys.version_partitions(recipe), [version.name])
    context.log.info(f"The version is {version.name}.")

    shown = {"version": version.name, "chunks": len(version.inputs.chunks), "parent": version.parent, **marks}
    shown = metadata.for_dagster(shown)
    data_version = fingerprint(version.name, version.inputs.fingerprint)
    if launch.goes_past_version:
        # The later stages must find the version reported, or the UI would show them as stale. The step's own report
        # comes last, because a backfill takes an asset that its run has reported for a success, whatever follows.
        tags = {queries.DATA_VERSION: data_version}
        context.instance.report_runless_asset_event(
            dg.AssetMaterialization(context.asset_key, metadata=shown, tags=tags)
        )
        launch.complete_version(version)
    yield dg.MaterializeResult(metadata=shown, data_version=dg.DataVersion(data_version))


def run_versioned(context: Context, stage: VersionedStage, recipe: Recipe) -> Events:
    """Run a stage on the version of the run's partition."""
    pipeline = claimed_pipeline(context, recipe)
    versions = {version.name: version for version in pipeline.versions()}
    if context.partition_key not in versions:
        raise UserError(
            f"The store has no version {context.partition_key}. The asset `version` makes them. {MATERIALIZE_ALL}"
        )
    version = versions[context.partition_key]
    earlier = stage.output(pipeline, version).committed()
    if stage.may_span_nodes:
        executor.train_on_nodes_if_needed(context, pipeline, version.inputs)
    try:
        manifest, check = stage.run(worker_of(context), pipeline, version)
    except CheckFailed as failure:
        if stage.check:
            yield metadata.check_result(CheckResult(False, f"{version.name}: {failure}"))
        raise
    finally:  # a failed evaluation may withdraw a release, and a release stands even if its push fails
        _send_events(context, pipeline)
    result = stage.output(pipeline, version)
    shown = metadata.of_artifact(result, manifest, computed_earlier=manifest == earlier)
    yield dg.MaterializeResult(
        metadata=metadata.for_dagster(shown | stage.metadata(pipeline, version)),
        data_version=dg.DataVersion(metadata.data_version(result.path)),
        check_results=[metadata.check_result(check)] if check else [],
    )


def monitor(context: Context, recipe: Recipe) -> Events:
    """Take a reading of production.

    A reading of no engine is materialized too, with a warning and no figures. Dagster would otherwise fail the backfill
    that makes the first draft, which no server can be serving yet.
    """
    pipeline = Pipeline(recipe, store_of(context))
    pipeline.identity.require_name()
    releases = pipeline.releases()
    if not releases.released:
        yield dg.MaterializeResult(metadata={"engines": 0})
        yield metadata.check_result(CheckResult(False, "No draft is released, so none is monitored.", is_warning=True))
        return
    production, engines = take_reading(pipeline, releases)
    _send_events(context, pipeline)
    summary = production_summary(production, releases.pointer.released, recipe.monitor)
    assert summary
    yield dg.MaterializeResult(metadata={"engines": engines, **(metadata.of_production(summary) if engines else {})})
    passed = bool(summary["steps"]) and not production.drop and not production.problems
    description = " ".join([summary["message"], *production.problems])
    yield metadata.check_result(CheckResult(passed, description, is_warning=not production.drop))


def _send_events(context: Context, pipeline: Pipeline) -> None:
    if warning := send_events(pipeline):
        context.log.warning(warning)


def claimed_pipeline(context: Context | dg.OpExecutionContext, recipe: Recipe) -> Pipeline:
    """Return the recipe's pipeline, once it owns its name and `gc` spares what it computes."""
    pipeline = Pipeline(recipe, store_of(context), from_scratch=queries.FROM_SCRATCH in context.run.tags)
    record_gc_root(pipeline, alone=False)
    return pipeline


def _first_usable(context: Context, sharers: Sharers) -> tuple[Pipeline, Source]:
    """Return the pipeline and the source of the first recipe that owns its name, and whose target is there."""
    (recipe, shared), *others = sharers
    try:
        pipeline = claimed_pipeline(context, recipe)
    except UserError:
        if others:
            return _first_usable(context, others)
        raise
    return pipeline, next(source for source in pipeline.sources if source.id == shared.id)


def _version_that_waits(context: Context, pipeline: Pipeline) -> Version | None:
    """Return the newest version if too few rows are new since then for the sensor to train on them."""
    min_new_share = pipeline.recipe.automation.min_new_share
    if not min_new_share or refresh_request(pipeline.releases()):
        return None
    version = standing_version(pipeline.store, pipeline.releases(), pipeline.inputs(), min_new_share)
    # A contaminated draft is replaced at once. With `draft.start`, its replacement could be contaminated too.
    if version and not version.inputs.start and pipeline.is_contaminated(version):
        return None
    if version and pipeline.is_outdated(version):
        context.log.info("Too few rows are new for a version: see automation.min_new_share.")
    return version
