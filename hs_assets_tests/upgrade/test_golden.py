"""Names in Dagster and fingerprints, against those of dc40b4b. A changed one loses history or recomputes data."""

import pytest

from hs_assets.defs.recipes import definitions_for
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets_tests.support.format_1 import RECIPES


def assert_same_folders(pipeline, expected):
    assert {stage: pipeline.folder(stage) for stage in expected["folders"]} == expected["folders"]


@pytest.mark.parametrize("folder", ["support/prod", "school/recipes", "examples/recipes"])
def test_every_name_in_dagster_stays(old, folder):
    repository = definitions_for(old.root / folder).get_repository_def()
    graph = repository.asset_graph
    assets = [graph.get(key) for key in graph.get_all_asset_keys()]
    found = {
        "assets": {asset.key.to_user_string() for asset in assets},
        "partitions": {asset.partitions_def.name for asset in assets if asset.partitions_def},
        "checks": {key.to_user_string() for key in graph.asset_check_keys},
        "jobs": {job.name for job in repository.get_all_jobs()},
        "schedules": {schedule.name for schedule in repository.schedule_defs},
        "sensors": {sensor.name for sensor in repository.sensor_defs},
    }
    for kind, names in old.expected["dagster"][folder].items():
        assert set(names) <= found[kind], kind


def test_the_fingerprints_of_stored_recipes_stay(old):
    for recipe in RECIPES:
        pipeline, expected = Pipeline(load_recipe(old.enter(recipe))), old.expected["recipes"][recipe]
        assert_same_folders(pipeline, expected)
        assert pipeline.inputs().request_hash == expected["request"]
        assert {version.name: version.inputs.fingerprint for version in pipeline.versions()} == expected["versions"]


def test_the_fingerprints_of_the_shipped_recipes_stay(old, monkeypatch):
    monkeypatch.setenv("HS_ASSETS_HOME", str(old.root / "examples/.hs-assets"))
    for name, expected in old.expected["examples"].items():
        pipeline = Pipeline(load_recipe(old.root / "examples/recipes" / name))
        assert_same_folders(pipeline, expected)
        assert pipeline.inputs().config_hash == expected["terms"], name
