import os
import sys

import pytest

# Two test processes on two cores: more threads would only fight.
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "DAGSTER_DISABLE_TELEMETRY": "1"}
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

from hypothesis import settings

from hs_assets.store.store import Store
from hs_assets_tests.support import tiny
from hs_assets_tests.support.project import project_in

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def target_cache(tmp_path_factory):
    """Keeps merged and downloaded targets out of the user's cache."""
    from huggingface_hub import constants

    os.environ["HF_ASSETS_CACHE"] = constants.HF_ASSETS_CACHE = str(tmp_path_factory.mktemp("assets"))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save_target(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def shared():
    folder = tiny.ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the public data and templates are not in ../shared")
    return folder


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def project(tmp_path, target, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    return project_in(folder, target, monkeypatch)


@pytest.fixture
def cli(project, monkeypatch, capsys):
    """Run the command in this process. Returns its status, standard output and standard error."""
    from hs_assets.cli.main import main

    monkeypatch.chdir(project.folder)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hs-assets", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run
