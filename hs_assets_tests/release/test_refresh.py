"""Which draft a version is warm-started from, and which rows it trains on."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from hs_assets.defs.local.instance import local_instance
from hs_assets.drafts.vocabulary import vocabulary_of
from hs_assets.registry.groups import GIVEN_PROMPTS
from hs_assets.registry.versions import DraftSpec
from hs_assets.release import gate
from hs_assets.stages.worker import Worker
from hs_assets.training.dataset import DraftDataset
from hs_assets.training.replay import ReplayPlan
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.daemon import AT_ONCE, Daemon
from hs_assets_tests.support.fitted import altered
from hs_assets_tests.support.model_hub import hub
from hs_assets_tests.support.nights import finish, night, planned, write_recipe
from hs_assets_tests.support.tiny import VOCABULARY, make_tokenizer, sums


def test_a_night_costs_what_is_new_and_the_same_request_makes_no_version(released):
    released.data(sums(0, 80))
    version, store = planned(released), released.pipeline().store
    assert (version.name, version.parent, version.inputs.refresh.new_rows) == ("v0002", "v0001", 16)
    assert finish(released, version).passed
    first, second = (version.inputs.draft(store).manifest().facts for version in released.pipeline().versions())
    corpus = DraftDataset(store, version.inputs)
    new = corpus.training[~corpus.replay_plan.seen[corpus.training]]
    assert 8 <= len(new) <= 16
    assert second["tokens"] == pytest.approx(4 * 2 * corpus.lengths[new].sum(), rel=0.2)  # epochs, and replay
    assert second["loss_curve"][0] < (first["loss_curve"][0] + first["loss_curve"][-1]) / 2
    assert planned(released) == version

    scratch = planned(released, from_scratch=True)
    assert (scratch.name, scratch.parent, scratch.inputs.origin(store)) == ("v0003", None, None)
    assert planned(released, from_scratch=True) == planned(released) == scratch


def test_removed_rows_train_nothing_and_rows_that_return_are_not_new(released):
    released.data(sums(8, 64))
    assert night(released).passed
    first, second = released.status()["drafts"]
    assert (second["path"], second["new_rows"], second["released"], released.count("drafts")) == (
        first["path"],
        0,
        True,
        1,
    )
    with pytest.raises(UserError, match="nothing to roll back to"):
        gate.set_release(released.pipeline(), None)
    released.data(sums(0, 67))  # of those that return, some were trained on and some held out
    assert planned(released).inputs.refresh.new_rows == 3


def test_rows_are_not_new_for_being_in_another_chunk(released):
    released.data(sums(0, 10) + sums(70, 72), "few.jsonl")
    write_recipe(released, dataset={"path": "few.jsonl"})
    version = planned(released)
    assert (sum(chunk.rows for chunk in version.inputs.chunks), version.inputs.refresh.new_rows) == (12, 2)


@pytest.mark.parametrize("removed_before", [False, True])
def test_prompts_that_match_a_removed_dataset_start_from_scratch(released, removed_before):
    released.data(sums(64, 80), "other.jsonl")
    write_recipe(released, dataset={"path": "other.jsonl"})
    if removed_before:
        assert planned(released).parent == "v0001"
    write_recipe(released, dataset={"path": "other.jsonl"}, evaluation={"prompts": "data.jsonl"})
    version = planned(released)
    assert (version.parent, version.inputs.refresh) == (None, None)
    assert planned(released) == version


def test_the_gate_leaves_out_the_prompts_that_a_draft_was_trained_on(released):
    pipeline = released.pipeline()
    held_out = len(DraftDataset(pipeline.store, pipeline.inputs()).validation)
    released.data(sums(0, 67), "prompts.jsonl")
    released.data(sums(0, 80))
    write_recipe(released, draft={"epochs": 1}, evaluation={"prompts": "prompts.jsonl", "samples": 2})
    [on_prompts] = (one for one in night(released).comparisons if one.on == GIVEN_PROMPTS)
    assert on_prompts.prompts == held_out + 3


@pytest.mark.slow
def test_the_sensor_does_not_wait_for_more_rows_with_a_draft_that_saw_the_prompts(released):
    released.data(sums(0, 65))
    released.data(sums(0, 8), "learnt.jsonl")
    write_recipe(released, evaluation={"prompts": "learnt.jsonl"}, automation=AT_ONCE | {"min_new_share": 0.5})
    with local_instance() as instance:
        Daemon(released, instance).settle()
    assert [version.parent for version in released.pipeline().versions()] == [None, None]


@pytest.mark.parametrize(
    "change",
    [
        {"draft": {"seed": 1}},
        {"states": {"codec": "bf16"}},
        {"evaluation": {"validation_share": 0.3}},
        {"evaluation": {"prompts": "learnt.jsonl"}},
        {"dataset": {"chunk_rows": 64, "weight": 2}},
        {"refresh": {"enabled": False}},
    ],
    ids=["settings", "states", "split", "prompts that it learnt", "weight", "switched off"],
)
def test_a_change_that_the_parent_cannot_follow_starts_from_scratch(released, change):
    released.data(sums(0, 66))
    released.data(sums(0, 8), "learnt.jsonl")
    write_recipe(released, **change)
    version = planned(released)
    assert (version.name, version.parent, version.inputs.refresh) == ("v0002", None, None)


@pytest.mark.parametrize(("rows", "parent"), [(192, "v0001"), (193, None)])
def test_new_rows_that_dwarf_the_old_start_from_scratch(released, rows, parent):
    released.data(sums(0, rows))
    assert released.tokenize().version().parent == parent


def test_a_version_whose_parent_is_gone_gives_way_to_one_from_scratch(released):
    released.data(sums(0, 66))
    assert planned(released).parent == "v0001"
    shutil.rmtree(released.store / "drafts")
    write_recipe(released, draft={"epochs": 4})
    decision = night(released)
    assert (decision.released, decision.why) == ("v0003", "The released draft is no longer in the store.")
    assert released.pipeline().versions()[-1].parent is None


def test_a_row_that_was_learnt_is_never_held_out_later(project):
    def chats(start, stop):
        turns = (
            [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": f"Welcome, {n}"}]
            for n in range(start, stop)
        )
        return [{"messages": messages} for messages in turns]

    def sides(version):
        corpus = DraftDataset(project.pipeline().store, version.inputs)
        rows = [
            (version.inputs.chunks[c].digest, r)
            for c, r in zip(corpus.replay_plan.chunk_of, corpus.replay_plan.rows, strict=True)
        ]
        return ({rows[number] for number in side} for side in (corpus.training, corpus.validation))

    write_recipe(project, draft={"epochs": 1}, evaluation={"validation_share": 0.3})
    project.data(chats(0, 10) + sums(0, 10))
    finish(project, first := planned(project))
    project.data(chats(0, 30) + sums(0, 10))  # now a crowd, whose rows each go their own way
    learnt, _ = sides(first)
    assert not learnt & list(sides(planned(project)))[1]
    assert learnt & list(sides(planned(project, from_scratch=True)))[1]


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.floats(0, 0.99)), min_size=2))
def test_keeping_apart_leaves_both_sides_a_sample(samples):
    known, held, splits = map(np.array, zip(*samples, strict=True))
    held[0], held[1] = True, False
    lesson = ReplayPlan.__new__(ReplayPlan)
    lesson.seen, lesson._inputs = known, SimpleNamespace(samples=1)
    apart = lesson.exclude_seen(np.arange(len(known)), held, splits)
    assert 0 < apart.sum() < len(apart)
    assert known.all() or not (apart & known).any() or not known.any()


def test_a_further_answer_to_a_prompt_that_was_learnt_is_not_held_out():
    lesson = ReplayPlan.__new__(ReplayPlan)
    lesson.seen, lesson._inputs = np.arange(6) == 0, SimpleNamespace(samples=2)
    splits = np.repeat([0.1, 0.2, 0.9], 2)
    assert np.flatnonzero(lesson.exclude_seen(np.arange(6), splits < 0.5, splits)).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("replay", "tokens"), [(0, [0, 0, 0]), (1, [10, 45, 45]), (3, [10, 100, 190]), (99, [10, 100, 900])]
)
def test_datasets_share_the_replay_evenly_as_far_as_their_rows_go(replay, tokens):
    lesson, sizes = ReplayPlan.__new__(ReplayPlan), np.array([10.0, 100, 900, 100])
    chunks = [SimpleNamespace(dataset=label) for label in ("small", "middle", "large", "new")]
    lesson._inputs = SimpleNamespace(chunks=chunks, refresh=SimpleNamespace(replay=replay), adaptation=None)
    lesson.seen, lesson.chunk_of = np.arange(4) < 3, np.arange(4)
    assert lesson.weight_factors(np.arange(4), sizes) * sizes == pytest.approx([*tokens, 100])


@pytest.mark.parametrize("kind", ["refresh", "start", "refresh that 0.1 planned"])
def test_a_full_vocabulary_admits_the_tokens_of_new_traffic_and_keeps_what_each_row_means(project, kind):
    def head(draft):
        tensors = load_file(f"{draft['path']}/model.safetensors")
        return dict(zip(vocabulary_of(tensors, VOCABULARY).tolist(), tensors["lm_head.weight"], strict=True))

    draft = {"epochs": 1, "vocab_size": 64, "learning_rate": 0.001}
    write_recipe(project, draft)
    project.data(sums(0, 12))
    night(project)
    answer = "Zebras quiz jumpy foxes, why?"
    project.data(sums(0, 12) + [{"question": f"Say {n}", "answer": answer} for n in range(12)])
    if kind == "start":
        write_recipe(project, draft | {"start": "v0001"})
    inputs = planned(project).inputs
    assert bool(inputs.refresh) == (kind != "start")
    if "0.1" in kind:
        inputs = DraftSpec(**inputs.model_dump(exclude={"is_from_0_1"}))
    Worker().draft(project.pipeline(), inputs)

    before, after = map(head, project.status()["drafts"])
    new_tokens = set(make_tokenizer().encode(answer)) - before.keys()
    assert new_tokens and len(after) == 64
    assert after.keys() - before.keys() == (set() if "0.1" in kind else new_tokens)
    assert all(torch.cosine_similarity(before[token], after[token], 0) > 0.95 for token in before.keys() & after.keys())


def test_a_start_is_pinned_by_its_content_wherever_it_comes_from(released):
    first = released.status()["drafts"][0]["path"]
    folder, store = altered(first, released.folder / "theirs", speculators=True), released.pipeline().store

    def start(name):
        write_recipe(released, draft={"start": name, "epochs": 1})
        return planned(released)

    version = start("theirs")
    curves = [Worker().draft(released.pipeline(), v.inputs).facts["loss_curve"] for v in released.pipeline().versions()]
    assert curves[1][0] < (curves[0][0] + curves[0][-1]) / 2
    shutil.copytree(folder, released.folder / "copy")
    assert start("./copy") == start(f"file://{folder}") == version
    with hub() as served:
        served.files["acme/draft"] = {file.name: file.read_bytes() for file in folder.iterdir()}
        assert start("acme/draft") == version
        served.files.clear()
        assert start("acme/draft") == version
        with pytest.raises(UserError, match="the hub's acme/other"):
            start("acme/other")

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"note": "edited"}))
    assert start("theirs").name == "v0003"
    assert store.url(start("v0001").inputs.origin(store).folder()) == first


@pytest.mark.parametrize(
    ("start", "sections", "message"),
    [
        ("v0007", {}, "has no version 'v0007'"),
        ("./gone", {}, "Cannot read a draft from"),
        ("./broken", {}, "./broken lacks the tensor fc.weight"),
        ("v0001", {"states": {"layers": [0, 2, 5]}}, "Set states.layers: [1, 3, 4]"),
        ("memory://me:hunter2@drafts/one", {}, "without a password"),
    ],
)
def test_a_wrong_start_fails_before_any_work(released, cli, start, sections, message):
    altered(released.status()["drafts"][0]["path"], released.folder / "broken", without="fc.weight")
    released.data(sums(0, 70))
    write_recipe(released, draft={"start": start}, **sections)
    status, _, error = cli("run", "demo.yaml")
    assert (status, released.count("conversations")) == (1, 1)
    assert "draft.start" in error and message in error and "hunter2" not in error
