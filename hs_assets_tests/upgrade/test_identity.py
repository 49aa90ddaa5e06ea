"""Names get owners in a store that had none, and its real drafts show what a rollback may do and who hears of it."""

import shutil

import pytest
from transformers import LlamaConfig

from hs_assets.defs import keys
from hs_assets.defs.local.instance import local_instance
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.registry.versions import Version
from hs_assets.stages.table import stage_named
from hs_assets.store.filesystem import FileSystem
from hs_assets.store.store import Store
from hs_assets.tools.gc_roots import record_gc_root, take_name
from hs_assets_tests.support import tiny
from hs_assets_tests.support.daemon import repository, sensor_context
from hs_assets_tests.support.format_1 import EXPERIMENT, MATHS, PRODUCTION, name_the_experiment


def pipeline_of(file):
    return Pipeline(load_recipe(file))


def released(old, recipe):
    return old.expected["recipes"][recipe]["release"]


def enter_serving_pod(old, monkeypatch):
    """It has the store and a copy of the recipe: no target, no data and an empty home."""
    (old.root / "pod").mkdir()
    monkeypatch.setenv("HS_ASSETS_HOME", str(old.root / "pod/home"))
    return shutil.copy(old.root / PRODUCTION, old.root / "pod")


def test_the_older_namesake_keeps_the_name_whichever_runs_first(old, cli, monkeypatch):
    assert "the recipe that made v0001" in cli("run", old.enter(EXPERIMENT))[2]
    record_gc_root(pipeline_of(old.enter(PRODUCTION)))
    assert "prod/chat.yaml of this project" in cli("run", old.enter(EXPERIMENT))[2]
    assert old.output_of("release", old.enter(EXPERIMENT)).strip() == released(old, EXPERIMENT)
    shutil.rmtree(old.root / "support/try")
    assert old.output_of("release", old.enter(PRODUCTION)).strip() == released(old, PRODUCTION)
    assert old.output_of("release", enter_serving_pod(old, monkeypatch)).strip() == released(old, PRODUCTION)


def test_the_younger_namesake_may_adopt_the_name_with_its_own_versions(old):
    take_name(pipeline_of(old.enter(EXPERIMENT)), adopt=True)
    for recipe in (EXPERIMENT, PRODUCTION):
        assert old.output_of("release", old.enter(recipe)).strip() == released(old, recipe)


def test_a_stranger_with_the_same_layout_does_not_get_an_old_name(old, cli):
    shutil.copytree(old.root / "school/recipes", old.root / "stranger/recipes")
    assert "--adopt" in cli("run", old.enter("stranger/recipes/maths.yaml"))[2]


def test_a_recipe_that_once_moved_keeps_its_versions_from_both_places(old):
    store = Store(old.store)
    version = store.read("versions/chat/v0001.json", Version)
    version.inputs.recipe_file = "../earlier/chat.yaml"
    store.replace("versions/chat/v0001.json", version)
    record_gc_root(pipeline := pipeline_of(old.enter(PRODUCTION)))
    assert [version.name for version in pipeline.versions()] == ["v0001", "v0002", "v0004"]


class Killed(BaseException):
    pass


def test_a_migration_that_is_stopped_after_every_write_ends_the_same(old, monkeypatch):
    """It is started again each time, and allowed one more change than it needed to get this far."""
    name_the_experiment(old.root)
    allowed = 0

    def counted(change):
        def wrapper(*arguments):
            nonlocal allowed
            if (allowed := allowed - 1) == -1:
                raise Killed
            return change(*arguments)

        return wrapper

    for name in ("_put", "_put_new", "delete"):
        monkeypatch.setattr(FileSystem, name, counted(getattr(FileSystem, name)))
    for recipe in (EXPERIMENT, PRODUCTION, MATHS):
        file, expected, stops = old.enter(recipe), old.expected["recipes"][recipe], 0
        while True:
            allowed = 1 + stops // 3
            try:
                record_gc_root(pipeline_of(file))
                break
            except Killed:
                stops += 1
                assert old.output_of("release", old.enter(PRODUCTION)).strip() == released(old, PRODUCTION)
                old.enter(recipe)
        allowed, pipeline = -1, pipeline_of(file)
        assert stops > 3 and pipeline.identity.is_owner
        assert pipeline.inputs().request_hash == expected["request"]
        assert [version.name for version in pipeline.versions()] == list(expected["versions"])
        assert old.output_of("release", file).strip() == expected["release"]
    assert len(list((old.store / "recipes").iterdir())) == 3


def heard(file):
    """The partition and the metadata of each materialization of `release`, newest first."""
    with local_instance() as instance:
        records = instance.fetch_materializations(keys.asset_key("release", load_recipe(file)), 100).records
    events = [record.asset_materialization for record in records]
    return [(event.partition, event.metadata["released"].value, event.metadata["path"].value) for event in events]


def test_dagster_hears_of_a_rollback_made_here_or_on_another_machine(old, monkeypatch):
    record_gc_root(pipeline_of(file := old.enter(PRODUCTION)))
    before = heard(file)
    folder = old.output_of("rollback", file).strip()
    assert heard(file) == [("v0001", "v0001", folder), *before]

    folder = old.output_of("release", enter_serving_pod(old, monkeypatch), "--set", "v4").strip()
    definitions = repository(old.enter(PRODUCTION).parent)
    with local_instance() as instance:
        for _ in range(2):
            context = sensor_context(instance, definitions)
            definitions.get_sensor_def("releases").evaluate_tick(context)
    assert heard(file)[0] == ("v0004", "v0004", folder) and len(heard(file)) == len(before) + 2


def test_the_release_asset_shows_the_released_drafts_path_beside_its_name(old):
    pipeline = pipeline_of(old.enter(PRODUCTION))
    shown = stage_named("release").metadata(pipeline, pipeline.versions()[-1])
    assert (shown["released"], shown["path"]) == ("v0002", released(old, PRODUCTION))
    assert shown["candidate_path"] != shown["path"]


@pytest.mark.parametrize("hidden_size", [16, 32])
def test_only_a_draft_that_fits_the_target_is_released(old, cli, hidden_size):
    file, model = old.enter(PRODUCTION), old.root / "model"
    config = LlamaConfig.from_pretrained(model, hidden_size=hidden_size)
    generation_config = (model / "generation_config.json").read_bytes()
    tiny.make_model(config, seed=1).save_pretrained(model)
    (model / "generation_config.json").write_bytes(generation_config)  # the old pin knows only the tokenizer's files
    assert "may be for earlier weights" in old.output_of("status", file)
    assert pipeline_of(file).target
    assert "is for earlier weights" in old.output_of("status", file)
    for command in (["rollback", file], ["release", file, "--set", "v4"]):
        status, _, error = cli(*command)
        assert status == (hidden_size != 16)
        assert ("hidden size 16" if status else "earlier weights") in error
    status, folder, _ = cli("release", file)
    assert (status, bool(folder)) == ((0, True) if hidden_size == 16 else (1, False))
    assert pipeline_of(file).releases().pointer.released == ("v0004" if hidden_size == 16 else "v0002")
