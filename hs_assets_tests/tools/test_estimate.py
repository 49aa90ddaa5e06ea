import random
from collections import namedtuple

import pytest

from hs_assets.cli.plan import print_plan
from hs_assets.conversations.conversation import Conversation
from hs_assets.drafts import dflash
from hs_assets.drafts.layers import blocks
from hs_assets.tokens.chunks import distinct_tokens
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.tools import estimate, profiling_run
from hs_assets.tools.estimate import plan
from hs_assets.tools.token_estimate import estimate_tokens
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.adapters import save_adapter
from hs_assets_tests.support.nights import night, write_recipe
from hs_assets_tests.support.request_log import request_log
from hs_assets_tests.support.tiny import sums


@pytest.fixture(autouse=True)
def short_profiling_run(monkeypatch):
    monkeypatch.setattr(profiling_run, "TRAINING_SECONDS", 0.2)
    monkeypatch.setitem(profiling_run.SIZES, "cpu", (2500, 3))


@pytest.mark.parametrize("codec", ["bf16", "int8", "int4"])
def test_the_plan_gives_the_bytes_that_a_run_then_writes_and_leaves_none(project, codec):
    project.data([row | {"answer": row["answer"] * 8} for row in sums(0, 40)])
    project.recipe(states={"codec": codec}, dataset={"chunk_rows": 20})
    planned = plan(project.pipeline(), Progress())
    assert not [file for file in project.store.rglob("*") if file.suffix in (".parquet", ".safetensors")]
    project.capture()
    stored = project.status()["stages"]["states"]
    assert (planned["rows"], planned["chunks"], planned["tokens"]) == (40, stored["total"], stored["tokens"])
    assert planned["bytes"] == pytest.approx(stored["bytes"], rel=0.05)
    rate = planned["stages"]["draft"]["tokens_per_second"]
    assert planned["read_bytes_per_second"] == pytest.approx(rate * stored["bytes"] / stored["tokens"], rel=0.05)


def test_a_block_draft_is_timed_with_the_anchors_of_the_whole_corpus(project, monkeypatch):
    def sample_blocks(batch, steps, share, *others):
        shares.add(share)
        return blocks.sample_blocks(batch, steps, share, *others)

    shares = set()
    monkeypatch.setattr(dflash, "sample_blocks", sample_blocks)
    project.data(sums(0, 30))
    project.recipe(draft={"type": "dflash", "depth": 1, "epochs": 10**6, "batch_tokens": 256})
    plan(project.pipeline(), Progress())
    assert shares == {0.25}


def test_prompts_alone_are_planned_from_a_few_answers(project):
    project.data([{"question": row["question"]} for row in sums(0, 30)])
    project.recipe(answers={"regenerate": True, "max_tokens": 8})
    planned = plan(project.pipeline(), Progress())
    assert list(planned["stages"]) == ["answers", "tokens", "states", "draft"]
    assert planned["seconds"] == sum(one["seconds"] + one["start_seconds"] for one in planned["stages"].values())
    assert 30 * 20 < planned["tokens"] < 30 * 50


def test_a_plan_is_refused_if_the_target_can_answer_no_sampled_row(project):
    project.data([{"question": "word " * 100}])
    project.recipe(answers={"regenerate": True}, tokens={"max_length": 16})
    with pytest.raises(UserError, match="none of the sampled rows"):
        plan(project.pipeline(), Progress())


def test_datasets_of_unequal_size_and_length_are_each_planned_from_their_own_answers(project, monkeypatch):
    def profile(*arguments):
        """Return the real rates, with round speeds in place of this machine's."""
        rates = profiling_run.profile(*arguments)
        rates.training = 1.0
        for dataset, speed in zip(rates.answers, (10, 0.01), strict=True):
            dataset.rows_per_second = speed
        return rates

    monkeypatch.setattr(estimate, "profile", profile)
    project.data([{"question": f"Why {n}?"} for n in range(100, 160)], "short.jsonl")
    project.data([{"question": "word " * 100}], "long.jsonl")
    datasets = {"short": {"path": "short.jsonl"}, "long": {"path": "long.jsonl", "weight": 5}}
    project.recipe(datasets=datasets, answers={"regenerate": True, "max_tokens": 2})
    planned = plan(project.pipeline(), Progress())
    pipeline = project.capture()
    short, long = (
        pipeline.artifact("tokens", pipeline.chunks(source)[0].digest).manifest().facts["tokens"]
        for source in pipeline.sources
    )
    assert planned["tokens"] == pytest.approx(short + long, rel=0.05)
    assert planned["bytes"] == pytest.approx(project.status()["stages"]["states"]["bytes"], rel=0.1)
    assert planned["stages"]["draft"]["seconds"] == pytest.approx(0.95 * (short + 5 * long), rel=0.05)
    assert planned["stages"]["answers"]["seconds"] == 60 / 10 + 1 / 0.01


def test_a_plan_says_how_the_next_run_differs_from_a_whole_one(project, monkeypatch, capsys):
    def printed(chunk_rows, **sections):
        write_recipe(project, {"epochs": 1}, {"samples": 2}, dataset={"chunk_rows": chunk_rows}, **sections)
        pipeline = project.pipeline()
        print_plan(plan(pipeline, Progress()), pipeline.recipe)
        return capsys.readouterr().out

    monkeypatch.setattr(estimate, "_why_target_cannot_run", lambda _: "Timing is not needed here.")
    project.data(sums(0, 16))
    assert "next run" not in printed(4, release={"samples": 2})
    night(project)
    output = printed(16)
    expected = ("in 1 chunk,", "a whole run from nothing", "stored chunks of dataset 'main'", "released draft, v0001")
    assert all(text in output for text in expected)
    save_adapter(project.folder / "adapter", project.target)
    project.target = project.folder / "adapter"
    assert "leaves out 3 of the 4 stored chunks" in printed(4)
    assert "draft" not in printed(4, refresh={"enabled": False})


def test_a_log_with_new_answers_is_planned_with_its_history_once(project, monkeypatch):
    monkeypatch.setitem(profiling_run.SIZES, "cpu", (2500, 16))
    project.data(request_log(3, 5, "Question " * 6))  # so that each exchange is long enough to be shared
    project.recipe(answers={"regenerate": True, "max_tokens": 12}, dataset={"chunk_rows": 16})
    planned = plan(project.pipeline(), Progress())
    pipeline = project.tokenize()
    [manifest] = [pipeline.artifact("tokens", chunk.digest).manifest() for chunk in pipeline.inputs().chunks]
    assert manifest.facts["tokens"] > 2 * distinct_tokens(manifest)
    assert planned["tokens"] == pytest.approx(distinct_tokens(manifest), rel=0.2)


def test_a_sample_of_a_skewed_dataset_gives_its_tokens_within_five_percent(project):
    project.recipe(tokens={"max_length": 512})
    pipeline, chance = project.pipeline(), random.Random(1)
    tokenizer = ChatTokenizer.load(pipeline.target, pipeline.tokens)
    answers = (
        chance.choice(["the list ", "zq7! ", "é"]) * int(chance.lognormvariate(2.5, 1.3) + 1) for _ in range(3000)
    )
    rows = [
        Conversation(None, [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": a}]) for a in answers
    ]
    exact = sum(len(sample.input_ids) for row in rows for sample in tokenizer.samples(row))
    assert estimate_tokens(rows, tokenizer, 512, Progress(), sample_rows=600).tokens == pytest.approx(exact, rel=0.05)


def test_a_log_of_requests_counts_each_conversation_once(project):
    project.recipe(tokens={"max_length": 512})
    pipeline = project.pipeline()
    tokenizer = ChatTokenizer.load(pipeline.target, pipeline.tokens)
    whole, requests = [], []
    for start in range(0, 40, 5):
        messages = []
        for row in sums(start, start + 5):
            history = [
                message | {"train": False} if message["role"] == "assistant" else message for message in messages
            ]
            exchange = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
            requests.append(Conversation(None, history + exchange))
            messages += exchange
        whole.append(Conversation(None, messages))
    of_whole, of_requests = (estimate_tokens(rows, tokenizer, 512, Progress()).tokens for rows in (whole, requests))
    assert of_requests == pytest.approx(of_whole)


def test_a_run_that_would_fill_the_disk_stops_before_it_captures(project, monkeypatch):
    project.data(sums(0, 20))
    project.recipe()
    monkeypatch.setattr("shutil.disk_usage", lambda path: namedtuple("Usage", "free")(100_000))
    with pytest.raises(UserError, match=r"take \d+\.\d kB, and .* has 100\.0 kB free"):
        project.run()
    assert project.count("states") == 0


def test_a_plan_that_keeps_no_states_has_no_bytes_and_captures_in_every_epoch(project):
    project.data(sums(0, 12))
    project.recipe(states={"keep": False, "engine": "torch"}, draft={"type": "mtp"}, cluster={"gpus": {"draft": 16}})
    planned = plan(project.pipeline(), Progress())
    assert (planned["bytes"], planned["read_bytes_per_second"], list(planned["stages"])) == (0, 0, ["tokens", "draft"])
    assert planned["stages"]["draft"]["tokens_per_second"] > 0
