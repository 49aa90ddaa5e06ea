"""Files that go missing or change behind the command's back."""

import shutil

from hs_assets_tests.project import Project
from hs_assets_tests.tiny import sums


def test_a_moved_draft_a_changed_source_and_a_damaged_database_are_each_named(project, cli):
    project.data(sums(0, 8))
    project.recipe()
    project.run()
    shutil.move(project.status()["drafts"][0]["path"], project.folder / "deployed")
    assert not project.status()["drafts"][0]["released"]
    status, _, error = cli("run", "demo.yaml")
    assert status == 1
    assert "Delete that folder and run again" in error

    project.data(sums(1, 8))
    assert "'main' has changed" in cli("export", "demo.yaml", "--format", "modelopt", "--out", "dump")[2]

    (project.store.parent / "dagster/history/runs.db").write_text("not a database" * 100)
    assert "rebuilt from the store" in cli("run", "demo.yaml")[2]


def test_recipes_of_one_name_keep_their_own_drafts(project):
    other = Project(project.folder / "other", project.target)
    for each, start in ((project, 0), (other, 100)):
        each.data(sums(start, start + 8))
        each.recipe()
        assert each.status()["drafts"] == []
        each.run()
    assert [[(d["version"], d["released"]) for d in each.status()["drafts"]] for each in (project, other)] == [
        [("v0001", True)],
        [("v0002", True)],
    ]
