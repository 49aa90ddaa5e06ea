"""What the chart's hooks find. The cluster suite runs them under Helm."""

import errno

from hs_assets.defs.k8s.install_check import recipe_problems, storage_problems


def test_each_broken_recipe_is_named_and_a_sound_one_needs_neither_its_data_nor_a_store(project):
    project.recipe("sound", cluster={"affinity": {"nodeAffinity": {}}})
    project.recipe("cron", automation={"cron": "at night"})
    project.recipe("placed", cluster={"affinity": {"nodeAffinity": {"requiredDuringScheduling": {}}}})
    cron, placed = recipe_problems(project.folder)
    assert "cron.yaml: 'automation.cron'" in cron
    assert "placed.yaml: fix 'cluster.affinity'" in placed and "requiredDuringScheduling" in placed
    assert not project.store.exists()


def test_a_volume_that_ignores_fsgroup_is_named_with_its_owner_and_the_fixes(project, tmp_path, monkeypatch):
    volume = tmp_path / "models"
    volume.mkdir()
    volume.chmod(0o755)
    assert list(storage_problems([str(volume)], [])) == [] and not list(volume.iterdir())

    def refuse(**_):  # the tests may run as root, whom no mode stops
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    assert list(storage_problems([], [str(volume)])) == []
    (problem,) = storage_problems([str(volume)], [])
    assert f"{volume}: Permission denied" in problem and "mode 755" in problem and "supplementalGroups" in problem


def test_a_store_that_cannot_commit_is_found(project, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr("os.link", refuse)
    (problem,) = storage_problems([], [])
    assert "has no hard links" in problem
