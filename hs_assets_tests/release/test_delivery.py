import json
import os
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

from hs_assets import api
from hs_assets.release import delivery, gate
from hs_assets.release.delivery import follow, held_in, open_releases
from hs_assets.utils.errors import UserError

WITHOUT_HEAVY_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "dagster", "vllm"]))
from hs_assets.cli.main import main
main()
"""


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in ("config.json", "model.safetensors")}


def version_in(folder):
    return json.loads((folder / "release.json").read_text())["version"]


@pytest.mark.parametrize("recipe", ["demo", "demo.yaml"])
def test_a_server_with_only_the_store_gets_the_draft_without_torch_and_writes_nothing(released, tmp_path, recipe):
    before = {file: file.stat().st_mtime_ns for file in released.store.rglob("*")}
    environment = {"HS_ASSETS_STORE": str(released.store), "HS_ASSETS_HOME": str(tmp_path / "no-home")}
    command = [sys.executable, "-c", WITHOUT_HEAVY_LIBRARIES, "release", recipe, "--out", tmp_path / "draft"]
    ended = subprocess.run(command, env=os.environ | environment, cwd=released.folder, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, f"{tmp_path / 'draft'}\n"), ended.stderr
    assert contents(tmp_path / "draft") == contents(api.released("demo").path)
    assert before == {file: file.stat().st_mtime_ns for file in released.store.rglob("*")}
    assert not (tmp_path / "no-home").exists()


def test_watching_follows_releases_and_rollbacks_and_outlasts_a_damaged_store(twice_released, tmp_path):
    out = tmp_path / "draft"
    looks = follow(lambda: open_releases("demo", print), out, 0)
    assert next(looks).version == version_in(out) == "v0002"
    second = contents(out)

    gate.set_release(twice_released.pipeline(), None)
    weights = Path(api.released("demo").path, "model.safetensors")
    sound = weights.read_bytes()
    weights.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    assert "does not match its checksum" in str(next(looks))
    assert (version_in(out), contents(out)) == ("v0002", second)

    weights.write_bytes(sound)
    assert next(looks).version == version_in(out) == "v0001"
    assert contents(out)["model.safetensors"] == sound != second["model.safetensors"]
    shutil.rmtree(out)
    assert next(looks).version == version_in(out) == "v0001"


def test_a_damaged_copy_is_replaced_and_only_the_last_two_are_kept(twice_released, tmp_path):
    out = tmp_path / "draft"
    (out / ".v0000-0123456789abcdef").mkdir(parents=True)
    (out / "notes.txt").write_text("mine")
    assert api.released("demo", out) == api.Released("v0002", str(out), "eagle3")
    sound = contents(out)
    (out / "model.safetensors").write_bytes(b"cut off")
    api.released("demo", out)
    assert contents(out) == sound
    gate.set_release(twice_released.pipeline(), None)
    api.released("demo", out)
    assert sorted(copy.name[:6] for copy in out.glob(".v*")) == [".v0001", ".v0002"]
    assert (out / "notes.txt").read_text() == "mine"


def test_watching_keeps_a_draft_that_needs_another_command_from_the_server(twice_released, tmp_path):
    out = tmp_path / "draft"
    api.released("demo", out)
    gate.set_release(twice_released.pipeline(), None)
    releases = open_releases("demo", print)
    releases.released.inputs.settings = releases.released.inputs.settings.model_copy(update={"type": "dflash"})
    error = next(follow(lambda: releases, out, 0))
    assert isinstance(error, UserError) and "its method is dflash" in str(error)
    assert version_in(out) == "v0002"


def test_watching_neither_claims_nor_replaces_another_recipes_draft(released, tmp_path):
    out = tmp_path / "draft"
    looks = follow(lambda: open_releases("demo", print), out, 0)
    ours = next(looks)
    (out / "release.json").write_text(ours.model_copy(update={"recipe": "other"}).model_dump_json())
    for watcher in (looks, follow(lambda: open_releases("demo", print), out, 0)):
        assert "holds a draft of other, and not of demo" in str(next(watcher))
    assert held_in(out).recipe == "other"
    api.released("demo", out)
    assert next(looks) == ours


def test_watching_warns_once_while_an_error_lasts(released, cli, monkeypatch):
    monkeypatch.setattr(delivery, "released_for", lambda _: delivery.EARLIER_WEIGHTS)
    monkeypatch.setattr(delivery, "follow", lambda read, folder, _: islice(follow(read, folder, 0), 3))
    errors = cli("release", "demo.yaml", "--out", "data.jsonl", "--watch")[2]
    assert errors.count("earlier weights") == errors.count("Cannot write to") == 1


def test_mistakes_are_named_and_a_model_in_the_folder_is_left_alone(released, cli, tmp_path):
    model = shutil.copytree(released.target, tmp_path / "model")
    assert "Give --out a new or empty folder" in cli("release", "demo", "--out", model)[2]
    assert contents(model) == contents(released.target) and not list(model.glob(".*"))
    assert "Cannot write to" in cli("release", "demo", "--out", "demo.yaml")[2]
    assert "Did you mean 'demo'?" in cli("release", "dem", "--out", tmp_path / "draft")[2]
    assert "--watch needs --out" in cli("release", "demo", "--watch")[2]


def test_an_adapters_folder_is_left_alone(released, cli, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_model.safetensors").write_bytes(b"mine")
    assert "Give --out a new or empty folder" in cli("release", "demo", "--out", adapter)[2]
    assert os.listdir(adapter) == ["adapter_model.safetensors"]


@pytest.mark.parametrize(("out", "said"), [("s3://bucket/x", "cannot be a URL"), ("~no-such-user/x", "home folder")])
def test_an_output_that_is_no_local_path_is_refused(released, cli, out, said, monkeypatch):
    before = os.listdir()
    export = ["export", "demo.yaml", "--format", "specforge"]
    for command in (["release", "demo"], ["report", "demo.yaml"], ["init", released.target], export):
        assert said in cli(*command, "--out", out)[2]
    with pytest.raises(UserError, match=said):
        api.released("demo", out)
    assert "is not a folder" in cli("evaluate", "demo.yaml", "--draft", out)[2]
    monkeypatch.setenv("HS_ASSETS_HOME", out)
    assert said in cli("run", "demo.yaml")[2]
    assert os.listdir() == before


def test_a_report_replaces_a_page_and_not_the_recipe(released, cli):
    recipe = Path("demo.yaml").read_text()
    assert "is no HTML page" in cli("report", "demo.yaml", "--out", "demo.yaml")[2]
    assert Path("demo.yaml").read_text() == recipe
    Path(".env").write_text("mine")
    assert "is no HTML page" in cli("report", "demo.yaml", "--out", ".env")[2]
    assert [cli("report", "demo.yaml", "--out", name)[0] for name in ["page.html", "page"] * 2] == [0] * 4
    assert "Cannot write" in cli("report", "demo.yaml", "--out", "pages/")[2]
    os.mkdir("pages")
    assert cli("report", "demo.yaml", "--out", "pages/")[0] == 0 and os.listdir("pages") == ["demo-v0001.html"]


def test_an_empty_output_is_not_taken_for_the_working_folder(released, cli):
    export = ["export", "demo.yaml", "--format", "specforge"]
    for command in (["release", "demo"], ["report", "demo.yaml"], ["init", released.target], export):
        assert "cannot be empty" in cli(*command, "--out", "")[2]


def test_a_folder_that_is_refused_changes_no_release(twice_released, cli):
    assert "Give --out a new" in cli("release", "demo.yaml", "--set", "v1", "--out", twice_released.target)[2]
    assert twice_released.status()["released"] == "v0002"


def test_watching_restores_a_deleted_file_and_goes_by_the_method_that_the_folder_holds(released, tmp_path):
    out = tmp_path / "draft"
    looks = follow(lambda: open_releases("demo", print), out, 0)
    ours = next(looks)
    (out / "model.safetensors").unlink()
    assert next(looks) == ours and (out / "model.safetensors").is_file()
    (out / "release.json").write_text(ours.model_copy(update={"method": "dflash"}).model_dump_json())  # another store's
    assert "its method is eagle3, and not dflash" in str(next(looks))


@pytest.mark.parametrize("path", ["x" * 300 + "/demo.yaml", "~no-such-user/demo.yaml"], ids=["too long", "no home"])
def test_a_path_that_cannot_be_looked_at_is_named(released, cli, path):
    assert "Cannot read the recipe" in cli("release", path)[2]
    assert "is no recipe, version or folder" in cli("compare", path, "demo.yaml")[2]
