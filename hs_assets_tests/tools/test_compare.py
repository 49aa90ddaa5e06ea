import json

import pytest

from hs_assets.stages.worker import Worker
from hs_assets_tests.support.nights import fitted_target, write_recipe
from hs_assets_tests.support.tiny import sums


@pytest.mark.slow
def test_recipes_versions_and_folders_are_scored_on_the_same_answers(project, cli, tmp_path):
    project.target = fitted_target(tmp_path / "summing", sums(0, 40))
    project.data(sums(0, 32))
    write_recipe(project)
    write_recipe(project, name="idle", draft={"learning_rate": 1e-9, "epochs": 1})
    for name in ("idle", "demo"):
        pipeline = project.capture(name)
        inputs = pipeline.version().inputs
        Worker().draft(pipeline, inputs)
    folder = pipeline.store.url(inputs.draft(pipeline.store).folder())

    status, output, error = cli("compare", "demo.yaml", "idle.yaml@v1", folder, "v1", "--json")
    assert status == 0, error
    trained, idle, copy, same = json.loads(output)["drafts"]
    assert (trained["name"], trained["change"], idle["name"]) == ("demo@v0001", None, "idle@v0001")
    assert idle["interval"][0] <= idle["change"] <= idle["interval"][1] < 0
    assert (copy["interval"], copy["cost"], same["change"]) == ([0, 0], None, 0)
    assert trained["cost"]["trained_tokens"] == 4 * idle["cost"]["trained_tokens"]
    assert set(trained["cost"]["seconds"]) == {"tokens", "states", "draft"}
    assert project.status()["released"] is None

    status, output, _ = cli("compare", folder, "v1", "--recipe", "demo.yaml")
    assert f"{trained['acceptance_length']:.3f} +0.0% (+0.0% to +0.0%)" in " ".join(output.split())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["demo.yaml"], "at least two drafts"),
        (["v1", "v2"], "--recipe"),
        (["demo.yaml", "demo.yaml"], "demo.yaml --until draft"),
        (["absent", "demo.yaml"], "absent is no recipe, version or folder"),
        (["demo.yaml@v7", "demo.yaml"], "has no version 'v7'"),
    ],
)
def test_a_wrong_name_is_refused_with_the_fix(project, cli, names, message):
    project.recipe()
    status, _, error = cli("compare", *names)
    assert (status, message in error) == (1, True), error


def test_two_recipes_of_one_name_are_not_taken_for_each_other(project, cli):
    recipe = project.recipe()
    (project.folder / "experiment").mkdir()
    (project.folder / "experiment/demo.yaml").write_text(recipe.read_text())
    for names in (["demo.yaml", "experiment/demo.yaml"], ["--recipe", "demo.yaml", "v1", "experiment/demo.yaml@v1"]):
        status, _, error = cli("compare", *names)
        assert status == 1 and "are both named 'demo'" in error
