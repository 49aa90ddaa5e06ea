"""Brings this home's Dagster database, if it has one, into line with what a command has changed in the store."""

from contextlib import suppress

from hs_assets.defs.automation.release_events import report_release
from hs_assets.defs.invalidate import invalidate_lost
from hs_assets.defs.local.instance import has_local_database, local_instance, set_aside_damaged, usable_database
from hs_assets.defs.planner import ChunkCache
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.utils.errors import UserError


def sync_release(pipeline: Pipeline) -> None:
    """Tell Dagster which draft is released. A failure is ignored, since the sensor or the next run will tell it."""
    if has_local_database():
        with suppress(UserError), usable_database(), local_instance() as instance:
            report_release(pipeline, instance)


def verify_database(pipeline: Pipeline) -> dict[str, str]:
    """Set damaged databases aside, and invalidate the partitions that the store has lost. Returns problems by path."""
    if not has_local_database() or pipeline.identity.holder():
        return {}
    problems = dict.fromkeys(set_aside_damaged(), "It was damaged, and is set aside. The next run rebuilds it.")
    with usable_database(), local_instance() as instance:
        return problems | invalidate_lost(pipeline, instance, ChunkCache())
