"""Files that go missing or change behind the command's back."""

from hs_assets_tests.support.tiny import sums


def test_a_changed_source_is_not_exported(project, cli):
    project.data(sums(0, 8))
    project.recipe()
    project.capture()
    project.data(sums(1, 8))
    assert "'main' has changed" in cli("export", "demo.yaml", "--format", "modelopt", "--out", "dump")[2]
