import shutil

import pytest

from hs_assets_tests.project import project_in
from hs_assets_tests.release.nights import night, write_recipe
from hs_assets_tests.tiny import sums


@pytest.fixture(scope="package")
def first_night(tmp_path_factory, target):
    with pytest.MonkeyPatch.context() as patch:
        project = project_in(tmp_path_factory.mktemp("first-night"), target, patch)
        project.data(sums(0, 64))
        write_recipe(project)
        night(project)
    return project.folder


@pytest.fixture
def released(project, first_night):
    """A project whose v0001, of 64 sums, is released."""
    shutil.copytree(first_night, project.folder, dirs_exist_ok=True)
    return project
