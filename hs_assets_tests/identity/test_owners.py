"""Whose rows and whose release something is, on one store that several projects and folders share."""

import shutil

import pytest

from hs_assets.identity.recipe import NameTaken
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.store.store import Store
from hs_assets.tools.gc_roots import record_gc_root, take_name
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.project import Project, project_in
from hs_assets_tests.support.stores import captured, collect, contents, live_states
from hs_assets_tests.support.tiny import sums


@pytest.fixture
def enter(tmp_path, target, monkeypatch):
    """Work from now on in the project of that folder, which has its own home and the shared store."""

    def enter(folder):
        monkeypatch.setenv("HS_ASSETS_STORE", str(tmp_path / "store"))
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.setenv("HS_ASSETS_HOME", str(tmp_path / folder / ".hs-assets"))
        return Project(tmp_path / folder, target)

    return enter


def prepared(project, rows, name="demo", **recipe):
    project.data(rows)
    project.recipe(name, dataset={"max_lost": 1, "limit": 40}, **recipe)
    return captured(project, name)


def ids(project, name="demo"):
    return {int(key.removeprefix("sum-")) for key in live_states(project.pipeline(name))}


def test_two_projects_with_one_layout_keep_their_own_rows(enter):
    prepared(enter("alice"), sums(0, 8), "support")
    prepared(enter("bob"), sums(4, 12), "maths")
    collect()
    assert ids(enter("alice"), "support") == set(range(8))
    assert ids(enter("bob"), "maths") == set(range(4, 12))


def test_a_namesake_is_refused_before_any_work_until_it_has_a_name(enter, cli, tmp_path):
    prepared(enter("alice"), sums(0, 8)).version()
    bob = enter("bob")
    bob.data(sums(8, 16))
    before = contents(tmp_path / "store")
    status, _, error = cli("run", bob.recipe())
    assert status == 1 and all(text in error for text in ("alice/demo.yaml", "`name`", "--adopt"))
    assert contents(tmp_path / "store") == before
    assert bob.status()["rows"]["read"] == 0 and "alice/demo.yaml" in bob.status()["name_held_by"]

    (file := bob.recipe()).write_text(f"name: bobs\n{file.read_text()}")
    assert captured(bob).version().name == "v0001"
    assert Store().names("versions") == ["bobs", "demo"]


def test_an_experiment_in_the_same_project_neither_runs_nor_rolls_back_under_the_name(project, cli):
    prepared(project, sums(0, 8))
    file = Project(project.folder / "try", project.target).data(sums(8, 16)).with_name("demo.yaml")
    shutil.copy(project.folder / "demo.yaml", file)
    (project.folder / "demo.yaml").unlink()  # that a file is gone proves nothing
    for command in ("run", "rollback"):
        assert "demo.yaml of this project" in cli(command, file)[2]


def test_a_link_to_the_folder_is_the_same_recipe(project):
    first = prepared(project, sums(0, 8))
    (project.folder / "current").symlink_to(".")
    record_gc_root(linked := project.pipeline("current/demo"))
    assert linked.version() == first.version()


def test_pods_of_one_project_share_a_recipe_that_is_mounted_from_a_config_map(enter, monkeypatch):
    pod = enter("pod")
    monkeypatch.setenv("HS_ASSETS_PROJECT", "drafts/hs")
    pod.data(sums(0, 8))
    text = pod.recipe().read_text()
    (pod.folder / "demo.yaml").unlink()
    (pod.folder / "demo.yaml").symlink_to("..data/demo.yaml")
    versions = []
    for update in ("..2027_01_01", "..2027_01_02"):
        (pod.folder / update).mkdir()
        (pod.folder / update / "demo.yaml").write_text(text)
        (pod.folder / "..data").unlink(missing_ok=True)
        (pod.folder / "..data").symlink_to(update)
        shutil.rmtree(pod.folder / ".hs-assets", ignore_errors=True)  # each pod starts with an empty home
        versions.append(captured(pod).version())
    assert versions[0] == versions[1]
    monkeypatch.setenv("HS_ASSETS_PROJECT", "drafts/other")
    with pytest.raises(NameTaken, match="project drafts/hs"):
        record_gc_root(pod.pipeline())


@pytest.mark.parametrize("change", ["home moved", "project moved", "home lost"])
def test_removed_rows_leave_after_a_home_has_moved_or_was_lost(enter, tmp_path, monkeypatch, change):
    project = enter("work")
    first = prepared(project, sums(0, 16)).version()
    if change == "home moved":
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.setenv("HS_ASSETS_HOME", str((project.folder / ".hs-assets").rename(tmp_path / "elsewhere/home")))
    elif change == "project moved":
        project.folder.rename(tmp_path / "moved")
        project = enter("moved")
    else:
        shutil.rmtree(project.folder / ".hs-assets")
        with pytest.raises(NameTaken):
            record_gc_root(project.pipeline())
        take_name(project.pipeline(), adopt=True)
        captured(project)
    assert ids(project) == set(range(16)) and project.pipeline().version() == first

    prepared(project, sums(0, 8)).version()
    project.recipe("sibling", dataset={"limit": 40})
    assert project.pipeline("sibling").sources[0].place == project.pipeline().sources[0].place
    collect()
    assert len(Store().names("conversations")) == 1
    collect("demo")
    assert Store().names("conversations") == []


def test_a_copy_of_a_project_is_another_project(enter, tmp_path):
    prepared(enter("prod"), sums(0, 8))
    shutil.copytree(tmp_path / "prod", tmp_path / "try")
    with pytest.raises(NameTaken):
        record_gc_root(enter("try").pipeline())
    prepared(enter("try"), sums(8, 16), "experiment")
    collect()
    assert ids(enter("prod")) == set(range(8))


def test_a_copy_that_holds_its_own_store_needs_no_adoption(project, tmp_path, monkeypatch):
    first = prepared(project, sums(0, 8)).version()
    copy = project_in(shutil.copytree(project.folder, tmp_path / "copy"), project.target, monkeypatch)
    assert ids(copy) == set(range(8)) and captured(copy).version() == first


@pytest.mark.parametrize("name", ["../up", "a/b", ".hidden", "", "x" * 101])
def test_a_name_cannot_be_a_path(project, name):
    (file := project.recipe()).write_text(f"name: '{name}'\n{file.read_text()}")
    with pytest.raises(UserError, match="'name' cannot be"):
        Pipeline(load_recipe(file))
