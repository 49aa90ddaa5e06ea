"""The two resources that every step takes: the store, and a worker."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import dagster as dg

from hs_assets.defs.logs import LoggedProgress, reporting_errors
from hs_assets.stages.worker import Worker
from hs_assets.store.leases import lease
from hs_assets.store.store import Store

STORE = "hs_assets_store"  # not "store", which a project that merges these definitions may have taken
WORKER = "worker"


def build_resources(store_url: str | None = None, worker: Worker | None = None) -> dict[str, dg.ResourceDefinition]:
    """Return the resources. By default the environment names the store, and each run has a worker of its own.

    The local run passes its worker, which keeps the target loaded from one Dagster run to the next.
    """

    @dg.resource(description="Holds every result. HS_ASSETS_STORE, or else HS_ASSETS_HOME, says where it is.")
    def store_resource(_: dg.InitResourceContext) -> Store:
        return Store(store_url)

    @dg.resource(description="Runs the stages, and holds a lease that keeps `gc` away.", required_resource_keys={STORE})
    def worker_resource(context: dg.InitResourceContext) -> Iterator[Worker]:
        with reporting_errors(), lease(store_of(context)), closing(Worker(LoggedProgress(context.log))) as fresh:
            yield fresh

    return {
        STORE: store_resource,
        WORKER: dg.ResourceDefinition.hardcoded_resource(worker) if worker else worker_resource,
    }


def store_of(context: Any) -> Store:
    """Return the store of a step's, a sensor's or a resource's context."""
    return getattr(context.resources, STORE)


def worker_of(context: Any) -> Worker:
    """Return the worker of a step's context."""
    return getattr(context.resources, WORKER)
