"""Regeneration through transformers, from the recipe to the tokens."""

import json

import torch
from transformers import AutoModelForCausalLM

from hs_assets.defs import keys
from hs_assets.engines.generation import GenerationRequest
from hs_assets.engines.torch.generate import _SeededSampler, _Sequence
from hs_assets.tokens.chunks import read_samples
from hs_assets_tests.support import tiny
from hs_assets_tests.support.endpoint import answered, questions

ANSWERS = {"regenerate": True, "max_tokens": 6, "engine": "torch"}


def test_prompts_alone_become_the_targets_greedy_answers_and_every_row_is_accounted_for(project, cli):
    rows = questions(0, 11)
    rows[2]["messages"][0]["content"] = "word " * 100
    rows[5]["messages"].append({"role": "user", "content": "Why?"})
    project.data(rows)
    project.recipe(answers=ANSWERS | {"temperature": 0}, tokens={"max_length": 64})
    assert "--until answers" in cli("show", "demo.yaml", "answers")[2]
    assert cli("run", "demo.yaml", "--until", "answers")[0] == 0
    assert (project.count("answers"), project.count("tokens")) == (2, 0)
    assert cli("run", "demo.yaml", "--until", "tokens")[0] == 0

    status = project.status()
    assert (status["rows"]["kept"], status["rows"]["dropped"]) == (10, {"prompt over tokens.max_length": 1})
    shown = [json.loads(line) for line in cli("show", "demo.yaml", "answers", "--json")[1].splitlines()]
    answers = [message for row in shown for message in row["messages"][1::2]]
    assert len(answers) == 11
    assert status["rows"]["answers_cut"] == sum(answer["token_ids"][-1] != 2 for answer in answers) > 0
    assert status["stages"]["answers"]["tokens"] == sum(len(answer["token_ids"]) for answer in answers)

    pipeline, model = project.pipeline(), AutoModelForCausalLM.from_pretrained(project.target)
    samples = list(read_samples(pipeline.artifact("tokens", pipeline.chunks(pipeline.sources[0])[0].digest)))
    assert {sample.row: sample.id for sample in samples} == {n: f"q{n}" for n in range(8) if n != 2}
    for sample in samples:
        choices = model(torch.tensor(sample.input_ids).long()[None]).logits[0, :-1].argmax(-1).numpy()
        assert (choices == sample.input_ids[1:])[sample.loss_mask[1:] > 0].all()
    first = json.loads(cli("show", "demo.yaml", "tokens", "--json")[1].splitlines()[0])
    assert first["input_ids"] == samples[0].input_ids.tolist()


def test_what_show_prints_reads_back_as_the_same_samples(project, cli):
    def shown(recipe, stage):
        return [json.loads(line) for line in cli("show", f"{recipe}.yaml", stage, "--json")[1].splitlines()]

    rows = questions(0, 4)
    rows[1]["messages"].append({"role": "user", "content": "Why?"})
    project.data(rows)
    project.recipe(answers=ANSWERS)
    project.tokenize()
    answers, samples = shown("demo", "answers"), shown("demo", "tokens")
    assert all(row["messages"][-1]["cut"] for row in answers)

    project.recipe("again", dataset={"path": "again.jsonl"})
    for printed in (samples, answers):
        project.data(printed, "again.jsonl")
        assert shown("again", "tokens") == samples
    assert shown("again", "conversations") == answers

    # Under another template the ids are not trusted. The text is used, and still gets no end of turn.
    for row in answers:
        row["messages"][-1] |= {"content": "It goes on", "token_ids": [10**6]}
    project.data(answers, "again.jsonl")
    (project.folder / "other.jinja").write_text("Other." + tiny.TEMPLATE)
    project.recipe("again", target={"chat_template": "other.jinja"}, dataset={"path": "again.jsonl"})
    last = {sample["id"]: sample["input_ids"] for sample in shown("again", "tokens")}
    assert [tiny.make_tokenizer().decode(ids).endswith("It goes on") for ids in last.values()] == [True] * 4


def test_an_answer_follows_from_the_seed_and_its_row_alone(project):
    project.data(questions(0, 6))
    project.data(questions(0, 6)[:2:-1], "few.jsonl")
    project.recipe(answers=ANSWERS)
    project.recipe("few", dataset={"path": "few.jsonl"}, answers=ANSWERS | {"concurrency": 2})
    project.recipe("other", answers=ANSWERS | {"seed": 1})
    for name in ("demo", "few", "other"):
        project.tokenize(name)
    whole, few, other = (answered(project, name) for name in ("demo", "few", "other"))
    assert few == {name: whole[name] for name in ("q3", "q4", "q5")}
    assert all(other[name] != whole[name] for name in whole)


def test_sampling_follows_the_temperature_and_the_nucleus():
    draw = _SeededSampler(
        [_Sequence(GenerationRequest([], 1, [], temperature=0.5, top_p=0.9, seed=seed)) for seed in range(4000)]
    )
    chosen = draw(None, torch.tensor([0.05, 0.6, 0.02, 0.33]).sqrt().log().repeat(4000, 1)).argmax(-1)
    shares = chosen.bincount(minlength=4) / 4000
    assert shares[0] == shares[2] == 0
    assert abs(shares[1] - 0.6 / 0.93) < 0.025


def test_sampling_reaches_the_tokens_fingerprint_and_the_engine_does_not(project):
    def identity(target=None, **answers):
        project.recipe(answers=answers, target=target)
        pipeline = project.pipeline()
        return pipeline.tokens.fingerprint, keys.asset_key("states", pipeline.recipe, *pipeline.sources)

    plain = identity(regenerate=True)
    assert plain == identity(regenerate=True, url="http://127.0.0.1:1", concurrency=3, wait_seconds=1)
    assert plain == identity(regenerate=True, engine="vllm")
    assert identity() == identity(regenerate=False, seed=1)
    changed = [identity(regenerate=True, **{key: 1}) for key in ("seed", "temperature", "top_p", "max_tokens")]
    changed += [plain, identity(), identity({"template_options": {"enable_thinking": False}}, regenerate=True)]
    assert [len(set(values)) for values in zip(*changed, strict=True)] == [7, 7]


def test_prompts_without_regeneration_name_the_fix(project, cli):
    project.data(questions(0, 3))
    project.recipe()
    for command in (["run", "demo.yaml"], ["show", "demo.yaml", "tokens"], ["show", "demo.yaml", "answers"]):
        status, _, error = cli(*command)
        assert status == 1 and "answers: {regenerate: true}" in error
