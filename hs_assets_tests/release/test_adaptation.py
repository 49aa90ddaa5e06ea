"""How a released draft follows new weights of its target."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_assets.defs.local.instance import local_instance
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.rows import LEFT_OUT
from hs_assets.registry import adaptation
from hs_assets.registry.versions import DraftSpec, PinnedChunk
from hs_assets.release import gate
from hs_assets.training.dataset import DraftDataset
from hs_assets_tests.support import tiny
from hs_assets_tests.support.adapters import save_adapter
from hs_assets_tests.support.daemon import AT_ONCE, Daemon
from hs_assets_tests.support.nights import finish, night, planned, write_recipe
from hs_assets_tests.support.project import project_in
from hs_assets_tests.support.tiny import sums

SECTIONS = {"dataset": {"chunk_rows": 8, "max_lost": 1}, "evaluation": {"samples": 8}, "release": {"samples": 16}}


@pytest.fixture(scope="module")
def before_fine_tune(tmp_path_factory, summing_target):
    with pytest.MonkeyPatch.context() as patch:
        project = project_in(tmp_path_factory.mktemp("before"), summing_target, patch)
        project.data(sums(0, 64))
        write_recipe(project, **SECTIONS)
        night(project)
        save_adapter(project.folder / "adapter", summing_target)
        tiny.make_tokenizer().save_pretrained(project.folder / "adapter")  # as trainers do
    return project.folder


@pytest.fixture
def tuned(project, before_fine_tune):
    """A project whose v0001, of 8 chunks, is released, and whose target has since become an adapter."""
    shutil.copytree(before_fine_tune, project.folder, dirs_exist_ok=True)
    project.target = project.folder / "adapter"
    write_recipe(project, **SECTIONS)
    project.pipeline().pin_specs()
    return project


def test_the_released_draft_has_a_serving_line_for_the_fine_tune_until_it_is_adapted(tuned):
    [draft] = tuned.status()["drafts"]
    assert str(tuned.target) in draft["command"] and draft["path"] in draft["command"]


def test_a_fine_tune_adapts_the_released_draft_on_part_of_the_data(tuned, monkeypatch):
    monkeypatch.setattr(adaptation, "SHORTFALL", 1)
    version = planned(tuned)
    assert (version.parent, len(version.inputs.chunks), tuned.count("states")) == ("v0001", 1, 8 + 1)
    decision = finish(tuned, version)
    assert (decision.released, decision.against) == ("v0002", "v0001")
    assert decision.comparisons[0].prompts > 8  # the gate's prompts come from all the chunks
    store = tuned.pipeline().store
    dataset = DraftDataset(store, version.inputs)
    assert version.inputs.draft(store).manifest().facts["tokens"] == 4 * dataset.lengths[dataset.training].sum()
    status = tuned.status()
    assert (status["rows"]["dropped"], status["stages"]["draft"]["total"]) == ({LEFT_OUT: 56}, 2)
    assert planned(tuned) == version

    tuned.data(sums(0, 72))
    refresh = planned(tuned).inputs
    assert (refresh.adaptation, refresh.refresh.new_rows, refresh.left_out) == (None, 8, version.inputs.left_out)
    assert tuned.count("states") == 8 + 2
    assert not Pipeline(tuned.pipeline().recipe, from_scratch=True).left_out()


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["run", "sensor"])
def test_rounds_follow_while_the_draft_needs_data_and_each_regenerates_only_its_own(project, monkeypatch, driver):
    monkeypatch.setattr(adaptation, "SHORTFALL", -9)
    monkeypatch.setattr(adaptation, "MIN_GAIN", -1)
    project.data(sums(0, 16))
    project.recipe(release={"samples": 4})
    night(project)
    save_adapter(project.folder / "adapter", project.target)
    answers = {"regenerate": True, "max_tokens": 6}
    project.recipe(target={"model": "adapter"}, answers=answers, release={"samples": 4}, automation=AT_ONCE)
    if driver == "run":
        project.run(until="answers")
        assert project.count("answers") == 1
        project.run()
    else:
        with local_instance() as instance:
            daemon = Daemon(project, instance)
            daemon.settle(until="draft")
            assert (project.count("answers"), project.count("states")) == (1, 2 + 1)
            assert daemon.settle()[-1] == "release v0003"
    versions = project.pipeline().versions()[1:]
    assert [(one.parent, len(one.inputs.chunks)) for one in versions] == [("v0001", 1), ("v0002", 2)]
    assert project.status()["released"] == "v0003"


@pytest.mark.slow
def test_no_data_is_added_after_a_round_that_gains_little_or_is_rolled_back(tuned, monkeypatch):
    monkeypatch.setattr(adaptation, "SHORTFALL", -9)
    night(tuned)
    for min_gain, left_out in ((9, 7), (-1, 6)):
        monkeypatch.setattr(adaptation, "MIN_GAIN", min_gain)
        assert len(tuned.pipeline().left_out()) == left_out
    gate.set_release(tuned.pipeline(), None)
    assert tuned.pipeline().current_version().name == "v0002"


def test_new_chunks_are_never_left_out(tuned):
    tuned.data(sums(0, 80))
    assert {"000008", "000009"} < {chunk.key for chunk in planned(tuned).inputs.chunks}


@pytest.mark.parametrize("change", ["settings", "switched off", "shape", "back again"])
def test_what_cannot_or_need_not_be_adapted_takes_all_the_data(tuned, summing_target, change):
    sections = {"settings": {"draft": {"seed": 1}}, "switched off": {"refresh": {"enabled": False}}}.get(change, {})
    if change == "shape":
        config = tiny.LlamaConfig(**tiny.SIZES | {"vocab_size": 576})
        tuned.target = tiny.save_target(tuned.folder / "padded", config)
    if change == "back again":
        night(tuned)
        tuned.target = summing_target
    write_recipe(tuned, **SECTIONS, **sections)
    tuned.pipeline().pin_specs()
    inputs = tuned.pipeline().version().inputs
    assert (inputs.refresh, len(inputs.chunks), tuned.pipeline().left_out()) == (None, 8, set())
    assert bool(inputs.draft(tuned.pipeline().store).committed()) == (change == "back again")


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 50)), min_size=1), st.floats(0.01, 1), st.floats(0, 1))
def test_each_dataset_keeps_its_share_and_a_larger_share_keeps_the_smaller(sizes, share, more):
    chunks = [
        PinnedChunk(key=str(number), digest=str(number), rows=rows, absent=[], dataset=dataset)
        for number, (dataset, rows) in enumerate(sizes)
    ]
    spec = DraftSpec.model_construct(chunks=chunks)
    every = {chunk.digest for chunk in chunks}
    left_out = adaptation.chunks_to_leave_out(spec, every, share)
    assert adaptation.chunks_to_leave_out(spec, every, share + more) <= left_out
    for dataset in {chunk.dataset for chunk in chunks}:
        kept = [chunk.rows for chunk in chunks if chunk.dataset == dataset and chunk.digest not in left_out]
        wanted = share * sum(chunk.rows for chunk in chunks if chunk.dataset == dataset)
        assert sum(kept) - max(kept) < wanted + 1e-9
        assert sum(kept) >= wanted - 1e-9


@pytest.mark.slow
def test_verify_checks_the_chunks_that_an_adaptation_left_out(project, cli, monkeypatch):
    monkeypatch.setattr(adaptation, "SHORTFALL", 1)
    project.data(sums(0, 24))
    project.recipe()
    project.run()
    save_adapter(project.folder / "adapter", project.target)
    project.target = project.folder / "adapter"
    project.recipe()
    project.run()
    pipeline = project.pipeline()
    assert "in states/" in cli("gc", "--delete")[1]
    assert cli("verify", "demo.yaml")[0] == 0

    chunk = pipeline.artifact("conversations", min(pipeline.left_out()))
    [file] = (project.store / chunk.folder()).glob("*.parquet")
    file.write_bytes(bytes(file.stat().st_size))
    status, output, _ = cli("verify", "demo.yaml")
    assert status == 1 and chunk.path in output
    project.run()
    assert chunk.committed() and cli("verify", "demo.yaml")[0] == 0


def test_rounds_that_are_refused_without_a_comparison_end_when_one_gains_little(tuned, monkeypatch):
    monkeypatch.setattr(adaptation, "SHORTFALL", -9)
    monkeypatch.setattr(adaptation, "MIN_GAIN", 9)
    write_recipe(tuned, **SECTIONS | {"release": {"min_length": 12}})
    assert [night(tuned).version for _ in range(3)] == ["v0002", "v0003", "v0003"]
    assert len(tuned.pipeline().left_out()) == 6


def test_a_return_to_earlier_weights_continues_from_the_draft_that_was_released_for_them(tuned, summing_target):
    adapter, tuned.target = tuned.target, summing_target
    write_recipe(tuned, **SECTIONS)
    tuned.data(sums(0, 72))
    refreshed = night(tuned)
    for tuned.target in (adapter, summing_target):
        write_recipe(tuned, **SECTIONS)
        tuned.pipeline().pin_specs()
        decision = night(tuned)
    assert (decision.released, decision.against, decision.draft) == ("v0004", "v0003", refreshed.draft)
    assert not tuned.pipeline().left_out() and planned(tuned).name == "v0004"
