"""Queries change nothing, and show no stage as done that the next run will compute."""

import json

from hs_assets import api
from hs_assets.registry import decontamination
from hs_assets_tests.support.files import read_only
from hs_assets_tests.support.stores import captured
from hs_assets_tests.support.tiny import sums


def test_a_query_pins_nothing_for_a_new_or_edited_recipe(project, cli, monkeypatch):
    project.data(sums(0, 8))
    project.data(sums(0, 1), "prompts.jsonl")
    project.recipe(evaluation={"prompts": "prompts.jsonl"})
    with read_only(project.folder):
        for command in (["status", "demo.yaml"], ["show", "demo.yaml", "tokens"], ["gc"]):
            assert cli(*command)[0] == 0
    captured(project)
    project.recipe("edited", tokens={"max_length": 64})
    project.data(sums(0, 3), "prompts.jsonl")
    project.pipeline().read_prompts()
    monkeypatch.setenv("HS_ASSETS_RECIPES", str(project.folder))
    with read_only(project.folder):
        assert sum(len(api.Samples("demo.yaml", split)) for split in ("training", "validation")) == 5
        monkeypatch.delattr(decontamination, "read_conversations")  # `status` reads no rows
        for command in (["status", "demo.yaml"], ["status", "edited.yaml"], ["gc"]):
            assert cli(*command)[0] == 0


def test_status_counts_the_version_that_changed_settings_call_for(old, cli):
    file = old.enter("school/recipes/maths.yaml")

    def left():
        stages = json.loads(cli("status", file, "--json")[1])["stages"]
        return {name for name, stage in stages.items() if stage["done"] < stage["total"]}

    assert left() == set()
    file.write_text(file.read_text().replace("epochs: 1", "epochs: 2"))
    assert left() == {"draft", "evaluation", "release"}
