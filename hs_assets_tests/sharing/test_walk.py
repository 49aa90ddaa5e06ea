"""The short walk. `python -m hs_assets_tests.sharing` takes the long ones."""

import pytest

from hs_assets_tests.sharing.model import make_targets
from hs_assets_tests.sharing.walk import Walk


@pytest.mark.slow
def test_teams_on_one_store_keep_their_own_rows_and_releases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HS_ASSETS_HOME", "HS_ASSETS_STORE"):
        monkeypatch.setenv(variable, "")  # so that what the walk sets is undone
    walk = Walk(tmp_path, make_targets(tmp_path), seed=2)
    walk.play(rounds=1)
    for event in ("refreshes", "released by the gate", "rollbacks", "refused, then adopt", "gc that freed something"):
        assert walk.tally[event], walk.tally
