"""Damage is found, only it is computed again, and Dagster does not show what is gone as materialized."""

import json
import shutil

import dagster as dg
import pytest
from dagster._core.storage.event_log.schema import DynamicPartitionsTable
from sqlalchemy import event

from hs_assets.defs import keys, queries
from hs_assets.defs.local.instance import local_instance
from hs_assets.registry.versions import get_or_create_version
from hs_assets.stages.worker import Worker
from hs_assets.store.artifacts import Writer
from hs_assets.tools.verify import verify
from hs_assets.utils.progress import Progress
from hs_assets_tests.support import tiny
from hs_assets_tests.support.stores import contents, flip, live_states, writers
from hs_assets_tests.support.tiny import sums


@pytest.fixture
def finished(project):
    project.data(sums(0, 20))
    project.recipe(evaluation={"serve": False})
    project.run()
    return project


def files(project, stage, number, pattern):
    pipeline = project.pipeline()
    artifact = pipeline.artifact(stage, pipeline.chunks(*pipeline.sources)[number].digest)
    return artifact.path, next((project.store / artifact.path).rglob(pattern))


def materialized(project, stage):
    pipeline = project.pipeline()
    source = pipeline.sources if stage in ("conversations", "tokens", "states") else []
    name = keys.chunk_partitions(*source) if source else keys.version_partitions(pipeline.recipe)
    with local_instance() as instance:
        asset, known = keys.asset_key(stage, pipeline.recipe, *source), set(instance.get_dynamic_partitions(name))
        return sorted(
            queries.materialized_partitions(instance, asset, dg.DynamicPartitionsDefinition(name=name), known)
        )


def recomputed(before, project):
    return {path for path, writer in writers(project).items() if before.get(path) != writer}


def test_a_killed_writers_files_do_not_count_as_checked(finished):
    problems, size = verify(finished.pipeline(), Progress())
    path, part = files(finished, "states", 0, "part-*")
    assert not problems
    assert size > part.stat().st_size
    shutil.copytree(part.parent, finished.store / path / ("0" * 16))
    assert verify(finished.pipeline(), Progress()) == ({}, size)


def test_each_kind_of_damage_is_named_and_only_it_is_computed_again(finished, cli):
    before, whole = writers(finished), contents(finished.store)
    assert cli("verify", "demo.yaml")[0] == 0
    assert contents(finished.store) == whole

    harms = [
        (files(finished, "states", 0, "part-*"), flip),
        (files(finished, "states", 2, "manifest.json"), lambda file: file.unlink()),
        (files(finished, "tokens", 1, "manifest.json"), flip),
        (files(finished, "conversations", 1, "*.parquet"), lambda file: file.write_bytes(b"")),
    ]
    for (_, file), harm in harms:
        harm(file)
    (version,), (defaults,) = finished.store.glob("versions/*/*"), finished.store.glob("defaults/tokens-*")
    flip(version)
    defaults.unlink()
    status, output, error = cli("verify", "demo.yaml", "--json")
    assert status == 1 and "Damage in 6 places" in error
    chunks = {path for (path, _), _ in harms}
    records = {file.relative_to(finished.store).as_posix() for file in (version, defaults)}
    assert {found["path"] for found in json.loads(output)["damage"]} == chunks | records
    assert (materialized(finished, "states"), materialized(finished, "tokens")) == (["000001"], ["000000", "000002"])
    assert finished.status()["stages"]["states"]["done"] == 1

    finished.run()
    assert recomputed(before, finished) == chunks
    assert materialized(finished, "states") == ["000000", "000001", "000002"]
    assert cli("verify", "demo.yaml")[0] == 0


def test_a_run_that_meets_a_damaged_shard_and_a_lost_draft_fixes_both(finished, cli):
    before, folder = writers(finished), finished.status()["drafts"][0]["path"]
    shutil.move(folder, finished.folder / "deployed")
    path, file = files(finished, "states", 1, "part-*")
    for at in (0.3, 0.6):  # one of them is in a training sample
        flip(file, at)
    assert cli("run", "demo.yaml")[0] == 0
    (draft,) = finished.status()["drafts"]
    assert {redone for redone in recomputed(before, finished) if not redone.startswith("reports/")} == {
        path,
        finished.pipeline().versions()[0].inputs.draft(finished.pipeline().store).path,
    }
    assert draft["released"] and contents(finished.store / draft["path"]) == contents(finished.folder / "deployed")


@pytest.mark.parametrize(
    ("line", "whole", "commands"),
    [
        ([1, 3], [1, 2], ["run"]),
        ([1, 2], [1, 3], ["release --set v0001"]),
        ([1, 2], [3], ["release --set v0003"]),
        ([1, 2], [], ["run", "release --set v0003"]),
    ],
)
def test_a_lost_released_draft_comes_first_with_the_commands_that_fix_it(project, line, whole, commands):
    project.data(sums(0, 2))
    file, pipeline = project.recipe(), project.tokenize()
    asked, store = pipeline.inputs(), pipeline.store
    for seed in (1, 2, 3):
        inputs = asked.model_copy(update={"settings": asked.settings.model_copy(update={"seed": seed})})
        get_or_create_version(store, "demo", inputs)
        if seed in whole:
            Writer(inputs.draft(store)).commit()
    releases, names = pipeline.releases(), [f"v{number:04d}" for number in line]
    pointer = releases.after(names, version=names[-1])
    releases.decide(lambda: pointer)
    store.delete("conversations")
    (path, problem), _ = verify(project.pipeline(), Progress())[0].items()
    assert path == pointer.draft
    assert [text.replace(f" {file}", "") for text in problem.split("`")[1::2]] == [f"hs-assets {c}" for c in commands]


def test_a_damaged_database_costs_no_work_and_a_lost_store_leaves_nothing_materialized(finished, cli, monkeypatch):
    before = writers(finished)
    (finished.store.parent / "dagster/history/runs.db").write_text("not a database" * 100)
    monkeypatch.setattr(Worker, "_engine", lambda *_: pytest.fail("the target was loaded"))
    assert cli("run", "demo.yaml")[0] == 0
    assert writers(finished) == before
    stages = ("conversations", "tokens", "states", "draft", "evaluation")
    assert [len(materialized(finished, stage)) for stage in stages] == [3, 3, 3, 1, 1]

    shutil.rmtree(finished.store)
    assert cli("verify", "demo.yaml")[0] == 1
    pipeline = finished.pipeline()
    with local_instance() as instance:
        assets = [keys.asset_key(stage, pipeline.recipe, *pipeline.sources) for stage in ("source", *stages[:3])]
        assets += [keys.asset_key(stage, pipeline.recipe) for stage in stages[3:]]
        assert [instance.get_latest_materialization_event(asset) for asset in assets] == [None] * 6
    assert not finished.store.exists()


def test_weights_that_change_while_the_target_loads_are_never_stored_as_the_old_ones(project, tmp_path, monkeypatch):
    shutil.copytree(project.target, tmp_path / "model")
    project.data(sums(0, 16))
    project.recipe(target={"model": "../model"})
    old, load, seeds = project.pipeline().folder("states"), Worker._engine, [1]

    def change_then_load(*arguments):
        if seeds:
            tiny.make_model(seed=seeds.pop()).save_pretrained(tmp_path / "model")
        return load(*arguments)

    monkeypatch.setattr(Worker, "_engine", change_then_load)
    project.run(until="states")
    assert not contents(project.store / old)
    assert len(live_states(project.pipeline())) == 16


def test_a_first_run_that_is_stopped_while_dagster_makes_its_tables_leaves_none_half_made(project):
    def stop(*_, **__):
        raise KeyboardInterrupt

    event.listen(DynamicPartitionsTable, "before_create", stop, once=True)
    with pytest.raises(KeyboardInterrupt):
        local_instance()
    with local_instance() as instance:
        instance.add_dynamic_partitions("chunks", ["000000"])
        assert (instance.get_dynamic_partitions("chunks"), instance.get_runs()) == (["000000"], [])
