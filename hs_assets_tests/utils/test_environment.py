import os

import pytest

from hs_assets.utils.environment import environment, environment_defaults

NAMES = ("HS_TEST_SET", "HS_TEST_UNSET")


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("HS_TEST_SET", "before")
    monkeypatch.delenv("HS_TEST_UNSET", raising=False)


def values():
    return [os.environ.get(name) for name in NAMES]


def test_variables_are_restored_after_an_error():
    with pytest.raises(KeyError), environment(dict.fromkeys(NAMES, "new")):
        assert values() == ["new", "new"]
        raise KeyError
    assert values() == ["before", None]


def test_variables_that_a_library_changes_are_restored():
    with environment({}, also_restore=NAMES):
        os.environ["HS_TEST_UNSET"] = os.environ.pop("HS_TEST_SET")
    assert values() == ["before", None]


def test_a_default_does_not_replace_the_users_value():
    with environment_defaults(dict.fromkeys(NAMES, "new")):
        assert values() == ["before", "new"]
    assert values() == ["before", None]
