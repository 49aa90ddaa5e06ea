import json
import re
import shlex

import pytest

from hs_assets.recipe import load_recipe
from hs_assets_tests.support.tiny import sums


def test_the_recipe_finds_its_files_and_the_first_step_works(project, cli):
    (project.folder / "My Model").symlink_to(project.target)
    project.data(sums(0, 3), "my: #data/é {x}.jsonl")
    status, output, _ = cli("init", "My Model", "my: #data/é {x}.jsonl")
    assert status == 0
    recipe = load_recipe("recipes/my-model.yaml")
    assert (recipe.target.model, recipe.answers.regenerate) == ("../My Model", True)
    assert "sum-2" in cli(*shlex.split(output.split("hs-assets ")[1]))[1]
    schema = re.match(r"# yaml-language-server: \$schema=(.*)", recipe.file.read_text())[1]
    assert json.loads(recipe.file.with_name(schema).read_text()) == json.loads(cli("schema")[1])


def test_every_commented_key_can_be_switched_on(project, cli):
    assert cli("init", "Qwen/Qwen3-8B", "hf://datasets/owner/name", "--out", "a.yaml")[0] == 0
    file = project.folder / "a.yaml"
    file.write_text(re.sub(r"(?m)^( +)# ", r"\1", file.read_text()))
    recipe = load_recipe(file)
    assert (recipe.datasets["main"].path, recipe.datasets["main"].limit) == ("hf://datasets/owner/name", 10000)


@pytest.mark.parametrize(("out", "file"), [("new/", "new/b.yaml"), (".", "b.yaml")])
def test_in_a_folder_the_recipe_is_named_after_the_model(project, cli, out, file):
    assert cli("init", "a/b", "--out", out)[0] == 0
    assert load_recipe(file).target.model == "a/b"


def test_prompts_alone_are_answered_by_the_target(project, cli):
    project.data([{"prompt": "Why?"}])
    assert "the target will write them" in cli("init", "a/b", "*.jsonl")[1]
    assert load_recipe("recipes/b.yaml").answers.regenerate


@pytest.mark.parametrize(
    ("models", "regenerates"),
    [(["Org/Big", "big"], False), (["Org/Big", "Org/Big-2"], True), (["Big", None], True)],
)
def test_answers_are_kept_only_if_the_target_wrote_them_all(project, cli, models, regenerates):
    project.data([row | {"model": model} for row, model in zip(sums(0, 2), models, strict=True)])
    cli("init", "Org/Big", "data.jsonl")
    assert load_recipe("recipes/big.yaml").answers.regenerate == regenerates


def test_without_data_the_target_writes_the_prompts(project, cli):
    assert cli("init", "s3://bucket/models/big")[0] == 0
    recipe = load_recipe("recipes/big.yaml")
    assert (recipe.target.model, recipe.answers.regenerate) == ("s3://bucket/models/big", True)
    assert recipe.datasets["main"].synthesize == 20_000


def test_unknown_columns_are_named_at_once(project, cli):
    project.data([{"ask": "Why?", "retort": "Because."}])
    assert "columns: {user: ask, assistant: retort}" in cli("init", "a/b", "data.jsonl")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a/b", "gone.jsonl"], "There is no gone.jsonl"),
        (["./gone", "data.jsonl"], "There is no folder ./gone"),
        (["data.jsonl", "a/b"], "data.jsonl is a file"),
        (["a/b", ""], "cannot be empty"),
        (["a/b", "s3://me:hunter2@bucket/data"], "holds a password"),
        (["a/b", "data.jsonl", "--out", "data.jsonl"], "exists already"),
        (["a/b", "data.jsonl", "--out", "data.jsonl/a.yaml"], "Cannot write"),
    ],
)
def test_a_mistake_writes_nothing(project, cli, arguments, message):
    before = project.data(sums(0, 1)).read_text()
    status, _, error = cli("init", *arguments)
    assert (status, message in error, "hunter2" in error) == (1, True, False)
    assert {file.name: file.read_text() for file in project.folder.iterdir()} == {"data.jsonl": before}
