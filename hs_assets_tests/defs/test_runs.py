"""What a run computes, and what it leaves alone."""

import re
import shutil
import subprocess
import sys

import dagster as dg
import pytest
from filelock import FileLock

from hs_assets.api import Samples
from hs_assets.defs import keys, queries
from hs_assets.defs.local.instance import dagster_home, local_instance
from hs_assets.defs.local.run import run
from hs_assets.engines.vllm.installation import vllm_installed
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.store.store import Store
from hs_assets.tools.preflight import check_machine
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support import tiny
from hs_assets_tests.support.project import Project
from hs_assets_tests.support.tiny import sums

FOLDERS = ("conversations", "tokens", "states", "drafts", "evaluations")


def everything(project):
    return {file: time for folder in FOLDERS for file, time in project.committed(folder).items()}


def counts(project):
    return [project.count(folder) for folder in FOLDERS]


@pytest.fixture
def finished(project):
    project.data(sums(0, 20))
    project.recipe()
    project.run()
    return project


@pytest.mark.slow
def test_after_sigkill_in_mid_capture_the_same_command_finishes_and_rewrites_nothing(project):
    project.data([row | {"answer": row["answer"] * 25} for row in sums(0, 160)])
    project.recipe(draft={"epochs": 1, "steps": 1, "batch_tokens": 1024})
    project.kill_when(lambda: project.count("states") >= 4, "run", "demo.yaml")
    before = everything(project)
    assert project.status()["stages"]["states"]["done"] < 20
    assert project.cli("run", "demo.yaml").returncode == 0
    assert before.items() <= everything(project).items()
    assert counts(project) == [20, 20, 20, 1, 1]
    # A kill just after a manifest is published leaves its temporary name, a link to the same bytes, for `gc`.
    stored = {file.stat().st_ino for file in (project.store / "states").rglob("*") if file.is_file()}
    assert stored == {file.stat().st_ino for file in project.committed("states")}


def test_a_second_run_does_nothing_and_loads_no_model(finished):
    before = everything(finished)
    script = (
        "import atexit, sys; from hs_assets.cli.main import main;"
        "atexit.register(lambda: print({'torch', 'transformers'} & set(sys.modules))); main()"
    )
    command = [sys.executable, "-c", script, "run", "demo.yaml"]
    lines = subprocess.run(command, cwd=finished.folder, capture_output=True, text=True, check=True).stdout.splitlines()
    assert (lines[0], lines[-1]) == ("Nothing to do: everything is up to date.", "set()")
    assert everything(finished) == before


def test_added_rows_cost_only_their_own_chunks(finished):
    before = everything(finished)
    finished.data(sums(0, 25))
    finished.run()
    assert before.items() <= everything(finished).items()
    assert counts(finished) == [4, 4, 4, 2, 2]
    assert [(draft["version"], draft["released"]) for draft in finished.status()["drafts"]] == [
        ("v0001", False),
        ("v0002", True),
    ]


@pytest.mark.slow
def test_a_changed_recipe_recomputes_exactly_the_stages_that_it_affects(finished):
    tokens = finished.committed("tokens")
    finished.recipe(states={"layers": [0, 2, 5]})
    assert finished.status()["stages"]["states"]["done"] == 0
    finished.run()
    assert finished.committed("tokens") == tokens
    assert counts(finished) == [3, 3, 6, 2, 2]
    finished.recipe(draft={"epochs": 1, "seed": 1})
    finished.run()
    assert counts(finished) == [3, 3, 6, 3, 3]
    finished.recipe(tokens={"max_length": 40})
    finished.run(until="states")
    assert counts(finished) == [3, 6, 9, 3, 3]
    finished.recipe(dataset={"chunk_rows": 5}, states={"layers": [1, 3, 4], "engine": "torch"})  # the first, respelt
    finished.run()
    assert counts(finished) == [3, 6, 9, 3, 3]


def test_new_weights_in_the_same_folder_recompute_the_states_but_not_the_tokens(project, tmp_path):
    shutil.copytree(project.target, tmp_path / "model")
    project.data(sums(0, 8))
    project.recipe(target={"model": "../model"})
    project.run(until="states")
    tiny.make_model(seed=1).save_pretrained(tmp_path / "model")
    project.run(until="states")
    assert counts(project)[:3] == [1, 1, 2]


def test_a_removed_row_makes_a_new_draft_without_it_and_no_new_states(finished):
    finished.data(sums(1, 20))
    finished.recipe(refresh={"enabled": False})
    finished.run()
    assert counts(finished) == [3, 3, 3, 2, 2]
    pipeline = finished.pipeline()
    trained = pipeline.inputs().draft(pipeline.store).manifest().facts["samples"]
    assert trained + len(Samples(pipeline.recipe.file, "validation")) == 19


def test_reordering_rows_moving_the_project_and_losing_dagsters_database_recompute_nothing(
    finished, tmp_path, monkeypatch
):
    finished.data(sums(0, 20)[::-1])
    moved = Project(finished.folder.rename(tmp_path / "moved"), finished.target)
    monkeypatch.setenv("HS_ASSETS_HOME", str(moved.folder / ".hs-assets"))
    before = everything(moved)
    assert moved.run() == 1  # the source is read again
    shutil.rmtree(dagster_home())
    assert moved.run() == 7
    assert everything(moved) == before
    assert len(moved.status()["drafts"]) == 1


def test_what_the_store_has_lost_is_not_taken_for_done(finished):
    lost = sorted((finished.store / "states").glob("*/*"))[1]
    shutil.rmtree(lost)
    assert finished.run() == 1
    assert (lost / "manifest.json").exists()
    shutil.rmtree(finished.store)
    finished.run()
    assert counts(finished) == [3, 3, 3, 1, 1]


def test_changing_our_defaults_recomputes_nothing(finished):
    from hs_assets.recipe.states import StateSettings

    class Later(StateSettings):
        codec: str = "bf16"

    upgraded = finished.pipeline().recipe.model_copy(update={"states": Later()})
    assert Pipeline(upgraded).states == finished.pipeline().states


@pytest.mark.slow
def test_two_recipes_share_what_they_have_in_common_and_fan_in_over_only_their_own(project):
    for name, start in (("common", 0), ("left", 100), ("right", 200)):
        project.data(sums(start, start + 12), f"{name}.jsonl")
    for name, label in (("left", "base"), ("right", "shared")):
        private = {"path": f"{name}.jsonl", "chunk_rows": 8}
        project.recipe(name, datasets={label: {"path": "common.jsonl", "chunk_rows": 8}, "private": private})
    project.run("left")
    before = everything(project)
    assert project.run("right") == 7  # its own dataset, and the stages of its version
    assert before.items() <= everything(project).items()
    assert counts(project) == [6, 6, 6, 2, 2]
    left, right = ({chunk.digest for chunk in project.pipeline(name).inputs().chunks} for name in ("left", "right"))
    assert (len(left), len(right), len(left & right)) == (4, 4, 2)
    project.data(sums(200, 220), "right.jsonl")
    project.run("right")
    assert project.run("left") == 0


def test_recipes_in_two_folders_may_write_one_path_for_different_files(project):
    other = Project(project.folder / "other", project.target)
    for each, name, start in ((project, "a", 0), (other, "b", 100)):
        each.data(sums(start, start + 8))
        each.recipe(name)
        each.run(name, until="tokens")
    assert project.pipeline("a").inputs().chunks != other.pipeline("b").inputs().chunks
    assert project.status("a")["rows"]["kept"] == other.status("b")["rows"]["kept"] == 8


def test_every_partition_is_materialized_with_its_own_metadata(finished):
    pipeline = finished.pipeline()
    with local_instance() as instance:

        def metadata(stage, *source):
            records = instance.fetch_materializations(keys.asset_key(stage, pipeline.recipe, *source), 9).records
            found = (record.asset_materialization for record in records)
            return {m.partition: {name: entry.value for name, entry in m.metadata.items()} for m in found}

        assert metadata("source", *pipeline.sources)[None]["rows_read"] == 20
        for stage in ("conversations", "tokens", "states"):
            shown = metadata(stage, *pipeline.sources)
            assert {key: chunk["rows"] for key, chunk in shown.items()} == {"000000": 8, "000001": 8, "000002": 4}
        assert sum(chunk["bytes"] for chunk in shown.values()) == finished.status()["stages"]["states"]["bytes"]
        assert all(chunk["tokens"] and chunk["tokens_per_second"] for chunk in shown.values())
        predicted = finished.status()["drafts"][0]["predicted"]
        assert metadata("evaluation")["v0001"]["predicted_length"] == predicted["length"]
        released = metadata("release")["v0001"]
        assert released["acceptance_length"] == predicted["length"]
        assert released["serve_with_vllm"] == finished.status()["drafts"][0]["command"]
        assert {run.status for run in instance.get_runs()} == {dg.DagsterRunStatus.SUCCESS}


def test_a_result_that_is_only_reported_again_shows_no_timing_as_its_own(finished):
    shutil.rmtree(dagster_home())
    finished.run()
    pipeline = finished.pipeline()
    assets = [keys.asset_key("states", pipeline.recipe, *pipeline.sources), keys.asset_key("draft", pipeline.recipe)]
    with local_instance() as instance:
        for shown in (queries.latest_metadata(instance, asset) for asset in assets):
            assert shown["computed_earlier"] and "earlier_seconds" in shown
            assert not {"seconds", "tokens_per_second"} & shown.keys()


def test_a_run_uses_the_pipelines_store_and_the_given_home_whatever_the_environment_says(project, tmp_path):
    project.data(sums(0, 8))
    pipeline = Pipeline(load_recipe(project.recipe()), Store(tmp_path / "elsewhere"))
    run(pipeline, "release", Progress(), home=tmp_path / "home")
    assert pipeline.releases().released.name == "v0001"
    assert (tmp_path / "home/dagster/history").is_dir()
    assert not project.store.exists() and not (project.store.parent / "dagster").exists()


def test_dagster_shows_a_samples_mask_and_keeps_no_text_of_a_row(project):
    """Its log cannot be purged, so it would outlive a row that is removed."""
    project.data([*sums(0, 20), {"messages": [{"role": "confidential", "content": "a"}]}], "chats2 (1).jsonl")
    project.recipe(dataset={"path": "chats2 (1).jsonl", "max_dropped": 0.5})
    project.run(until="tokens")
    with local_instance() as instance:
        events = "".join(str(instance.all_logs(run.run_id)) for run in instance.get_runs())
    assert re.search(r"<s><turn>\(\d+\)<end>\(1\)<turn>\(\d+\)⟦\(\d+\)<end>⟧", events)
    assert "chats2 (1).jsonl, line 21" in events and "confidential" in str(project.status()["rows"]["examples"])
    assert not re.search("What is|of the sum|confidential", events)


def test_a_recipe_is_run_by_one_process_at_a_time(project):
    project.data(sums(0, 8))
    project.recipe()
    with FileLock(dagster_home() / "demo.lock"), pytest.raises(UserError, match="another process"):
        project.run()


@pytest.mark.skipif(vllm_installed(), reason="vLLM is installed")
def test_a_draft_that_keeps_no_states_needs_its_engine_though_the_tokens_are_done(project):
    project.data(sums(0, 4))
    project.recipe(states={"engine": "vllm", "keep": False})
    check_machine(pipeline := project.tokenize(), ["tokens"])
    with pytest.raises(UserError, match="needs vLLM"):
        check_machine(pipeline, ["tokens", "states", "draft"])
