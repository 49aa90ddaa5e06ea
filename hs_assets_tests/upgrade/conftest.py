import pytest

from hs_assets_tests.support import format_1


class OldProjects:
    """A fresh copy of the projects of `support/format_1.py`."""

    def __init__(self, root, cli, patch):
        self.root, self.store, self.expected = root, root / format_1.STORE, format_1.unpack(root)
        self._cli, self._patch = cli, patch

    def enter(self, recipe):
        """Work in the recipe's project from now on. Returns the recipe's file."""
        for name, value in format_1.environment(self.root, recipe).items():
            self._patch.setenv(name, value)
        return self.root / recipe

    def output_of(self, *arguments):
        status, output, errors = self._cli(*arguments)
        assert status == 0, errors
        return output


@pytest.fixture
def old(tmp_path, cli, monkeypatch):
    return OldProjects(tmp_path / "old", cli, monkeypatch)
