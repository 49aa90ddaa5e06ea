"""Files that go missing or change behind the command's back."""

from hs_assets_tests.project import Project
from hs_assets_tests.tiny import sums


def test_a_changed_source_is_not_exported(project, cli):
    project.data(sums(0, 8))
    project.recipe()
    project.capture()
    project.data(sums(1, 8))
    assert "'main' has changed" in cli("export", "demo.yaml", "--format", "modelopt", "--out", "dump")[2]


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
