import shutil

import pytest

from hs_assets_tests.support.nights import fitted_target, night, write_recipe
from hs_assets_tests.support.project import project_in
from hs_assets_tests.support.tiny import sums


@pytest.fixture(scope="package")
def summing_target(tmp_path_factory):
    return fitted_target(tmp_path_factory.mktemp("summing"), sums(0, 80))


@pytest.fixture(scope="package")
def first_night(tmp_path_factory, summing_target):
    with pytest.MonkeyPatch.context() as patch:
        project = project_in(tmp_path_factory.mktemp("first-night"), summing_target, patch)
        project.data(sums(0, 64))
        write_recipe(project)
        night(project)
    return project.folder


@pytest.fixture
def released(project, first_night, summing_target):
    """A project whose v0001, of 64 sums, is released."""
    shutil.copytree(first_night, project.folder, dirs_exist_ok=True)
    project.target = summing_target
    return project


@pytest.fixture(scope="package")
def second_night(tmp_path_factory, first_night, summing_target):
    folder = shutil.copytree(first_night, tmp_path_factory.mktemp("second-night"), dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        project = project_in(folder, summing_target, patch)
        project.data(sums(0, 80))
        night(project)
    return folder


@pytest.fixture
def twice_released(project, second_night, summing_target):
    """A project whose v0002, a refresh with 16 more sums, has replaced v0001."""
    shutil.copytree(second_night, project.folder, dirs_exist_ok=True)
    project.target = summing_target
    return project
