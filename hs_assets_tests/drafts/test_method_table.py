"""The table of draft methods is all that the rest of the package needs to know about a method."""

import json
import shutil
from pathlib import Path

import pytest
from pydantic import ValidationError

from hs_assets.drafts.checkpoint_io import draft_class
from hs_assets.recipe.draft import DraftSettings
from hs_assets.recipe.methods import METHODS
from hs_assets_tests.support import toy_method
from hs_assets_tests.support.tiny import ROOT, sums

TABLE_START = "METHODS: dict[str, MethodInfo] = {\n"
TOY_LINE = '    "toy": MethodInfo("hs_assets.drafts.toy:Toy", default_steps=2, full_vocabulary=True),\n'


@pytest.mark.parametrize("name", METHODS)
def test_each_entry_names_its_class_and_keys_that_exist(name):
    assert draft_class(name).method == name
    assert set(METHODS[name].keys) <= set(DraftSettings.model_fields)
    assert DraftSettings(type=name).steps == METHODS[name].default_steps


def test_a_key_of_another_method_is_refused():
    with pytest.raises(ValidationError, match="write 'depth' only with the type dflash, dspark, dflash2 or dspine"):
        DraftSettings(type="eagle3", depth=2)


@pytest.mark.slow
def test_one_module_and_one_line_add_a_method_that_a_recipe_trains_and_releases(project, tmp_path_factory, monkeypatch):
    package = tmp_path_factory.mktemp("source") / "hs_assets"
    shutil.copytree(ROOT / "hs_assets", package)
    shutil.copy(toy_method.__file__, package / "drafts/toy.py")
    table = package / "recipe/methods.py"
    table.write_text(table.read_text().replace(TABLE_START, TABLE_START + TOY_LINE))
    monkeypatch.setenv("PYTHONPATH", str(package.parent))

    project.data(sums(0, 16))
    project.recipe(draft={"type": "toy", "epochs": 2}, states={"engine": "torch"}, evaluation={"serve": False})
    result = project.cli("run", "demo.yaml")
    assert result.returncode == 0, result.stderr

    [draft] = json.loads(project.cli("status", "demo.yaml", "--json").stdout)["drafts"]
    assert json.loads(Path(draft["path"], "config.json").read_text())["architectures"] == ["ToyDraft"]
    assert len(draft["predicted"]["per_position"]) == 2
    assert draft["released"]
