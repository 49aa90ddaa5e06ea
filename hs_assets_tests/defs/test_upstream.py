"""A user's own asset as the upstream of a dataset."""

import dagster as dg

from hs_assets.api import definitions
from hs_assets.defs import keys
from hs_assets_tests.support.tiny import sums


def test_one_launch_runs_the_users_asset_and_then_reads_what_it_wrote(project):
    @dg.asset(key=["warehouse", "chat_logs"])
    def chat_logs() -> None:
        project.data(sums(0, 8))

    project.recipe()
    (unchanged,) = project.pipeline().sources
    project.recipe(dataset={"upstream": "warehouse/chat_logs"})
    pipeline = project.pipeline()
    source = keys.asset_key(keys.SOURCE, pipeline.recipe, *pipeline.sources)
    both = dg.define_asset_job("both", dg.AssetSelection.assets(source).upstream())
    merged = dg.Definitions.merge(dg.Definitions([chat_logs], jobs=[both]), definitions(project.folder))
    result = merged.resolve_job_def("both").execute_in_process()
    assert [event.asset_key for event in result.get_asset_materialization_events()] == [chat_logs.key, source]
    assert project.status()["rows"]["kept"] == 8
    assert pipeline.sources[0].id == unchanged.id  # so the key recomputes nothing
