"""The table of engines: what `auto` means, and what it takes to add an engine."""

import json
import shutil
from pathlib import Path

import pytest

from hs_assets.answers.regenerate import read_answers
from hs_assets.engines.base import EngineSetup, Task
from hs_assets.engines.table import choose_engine
from hs_assets.recipe import engines
from hs_assets.recipe.engines import ENGINES, EngineInfo, expected_engine
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError
from hs_assets_tests.support import toy_engine
from hs_assets_tests.support.tiny import ROOT, sums

TABLE_LINE = '    "toy": EngineInfo("hs_assets.engines.toy", "transformers", "the toy"),\n'


def test_one_module_and_one_line_add_an_engine_that_a_recipe_can_run(project, tmp_path_factory, monkeypatch):
    package = tmp_path_factory.mktemp("extended") / "hs_assets"
    shutil.copytree(ROOT / "hs_assets", package)
    shutil.copy(toy_engine.__file__, package / "engines/toy.py")
    table = package / "recipe" / Path(engines.__file__).name
    table.write_text(table.read_text().replace("ENGINES = {\n", f"ENGINES = {{\n{TABLE_LINE}"))
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    project.data(sums(0, 8))
    project.recipe(answers={"regenerate": True, "engine": "toy"}, states={"engine": "toy"}, tokens={"max_length": 512})

    result = project.cli("run", "demo.yaml", "--until", "states")

    assert result.returncode == 0, result.stderr
    [answers] = project.store.glob("answers/*/*")
    rows = list(read_answers(Artifact(Store(str(project.store)), answers.relative_to(project.store).as_posix())))
    assert [row.messages[-1]["token_ids"][:-1] for row in rows] == [toy_engine.ANSWER] * 8
    [manifest] = project.store.glob("states/*/*/manifest.json")
    facts = json.loads(manifest.read_text())["facts"]
    assert (facts["engine"], facts["rows"]) == ("toy", 8)
    assert facts["capture_check"]["layer_error"] < 1e-3


@pytest.fixture
def toy_for_vllm(monkeypatch):
    """Put the toy, which refuses long sequences, in the first place of the table."""
    monkeypatch.setitem(ENGINES, "vllm", EngineInfo(toy_engine.__name__, "torch", "the toy", reads_engine_args=True))


def setup_for(max_length):
    return EngineSetup(None, "float32", max_length, key="answers.engine_args")


@pytest.mark.parametrize("task", Task)
def test_auto_is_the_first_engine_that_supports_the_task(toy_for_vllm, task):
    assert choose_engine("auto", setup_for(64), task) == ("vllm", None)
    assert choose_engine("auto", setup_for(2000), task) == ("torch", "it takes at most 1,000 tokens")
    assert choose_engine("torch", setup_for(64), task) == ("torch", None)


@pytest.mark.parametrize(("task", "section"), [(Task.CAPTURE, "states"), (Task.GENERATION, "answers")])
def test_a_named_engine_is_never_replaced(toy_for_vllm, task, section):
    with pytest.raises(UserError, match=rf"{section}\.engine is vllm, but it takes .* Set {section}\.engine: auto"):
        choose_engine("vllm", setup_for(2000), task)


@pytest.mark.parametrize("task", Task)
def test_auto_never_takes_an_engine_that_would_ignore_a_change_of_the_model(toy_for_vllm, task):
    with pytest.raises(UserError, match=r"answers\.engine_args\.quantization needs the vllm engine, but it takes"):
        choose_engine("auto", setup_for(2000), task, ["quantization"])


def test_an_engine_that_is_not_installed_is_not_imported(monkeypatch):
    absent = EngineInfo("hs_assets.engines.absent", "no_such_package", "Absent", reads_engine_args=True)
    monkeypatch.setitem(ENGINES, "vllm", absent)
    name, reason = choose_engine("auto", setup_for(64), Task.CAPTURE)
    assert (name, reason) == ("torch", "no Absent is installed for this machine's device")
    assert expected_engine("auto") is ENGINES["torch"]
    assert expected_engine("auto", changes_model=True) is expected_engine("vllm") is absent
