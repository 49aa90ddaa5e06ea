"""Tells Dagster of the releases that no run made: a rollback or `release --set`, from whichever machine."""

import dagster as dg

from hs_assets.defs import keys, metadata, queries
from hs_assets.pipeline.drafts import Drafts
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.store.fingerprints import fingerprint


def report_release(pipeline: Pipeline, instance: dg.DagsterInstance) -> str | None:
    """Materialize `release` if the released version is not the one that Dagster last heard of. Returns that version."""
    asset = keys.asset_key("release", pipeline.recipe)
    # Dagster is asked first: a gate that runs meanwhile writes its decision before it reports.
    event = instance.get_latest_materialization_event(asset)
    if not event or not event.asset_materialization or pipeline.identity.holder():
        return None
    heard = event.asset_materialization.metadata.get("released")
    pointer = pipeline.releases().pointer
    released = pointer.released or metadata.NO_RELEASE
    if not pointer.version or pointer.gate or (heard and heard.value == released):  # the gate's own step reports it
        return None
    partition = pointer.released or pointer.version
    instance.add_dynamic_partitions(keys.version_partitions(pipeline.recipe), [partition])
    # With the data version that the partition has, the planner still takes the gate's work on it for done.
    data_version = queries.data_versions(instance, asset).get(partition) or fingerprint(pointer.time.isoformat())
    instance.report_runless_asset_event(
        dg.AssetMaterialization(
            asset,
            description=pointer.why,
            partition=partition,
            metadata=metadata.of_released(Drafts(pipeline)),
            tags={queries.DATA_VERSION: data_version},
        )
    )
    return released
