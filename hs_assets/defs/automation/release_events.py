"""Tells Dagster of the releases that no run made: a rollback or `release --set`, from whichever machine."""

import dagster as dg

from hs_assets.defs import keys, metadata, queries
from hs_assets.pipeline.drafts import Drafts
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.stages.versioned import NO_RELEASE, ReleaseStage, released_metadata
from hs_assets.store.fingerprints import fingerprint


def report_release(pipeline: Pipeline, instance: dg.DagsterInstance) -> str | None:
    """Materialize `release` if the released version is not the one that Dagster shows, and return that version."""
    asset = keys.asset_key(ReleaseStage.name, pipeline.recipe)
    # Dagster is asked first: a gate that runs meanwhile writes its decision before it reports.
    shown = queries.latest_metadata(instance, asset)
    if shown is None or pipeline.identity.holder():
        return None
    decision = pipeline.releases().pointer
    released = decision.released or NO_RELEASE
    if not decision.version or shown.get("released") == released:
        return None
    if decision.gate:  # the gate's own step reports it
        return None
    partition = decision.released or decision.version
    instance.add_dynamic_partitions(keys.version_partitions(pipeline.recipe), [partition])
    # With the data version that the partition has, the planner still takes the gate's work on it for done.
    data_version = queries.data_versions(instance, asset).get(partition) or fingerprint(decision.time.isoformat())
    instance.report_runless_asset_event(
        dg.AssetMaterialization(
            asset,
            description=decision.why,
            partition=partition,
            metadata=metadata.for_dagster(released_metadata(Drafts(pipeline))),
            tags={queries.DATA_VERSION: data_version},
        )
    )
    return released
