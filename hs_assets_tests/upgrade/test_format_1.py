"""What users stored with dc40b4b opens whole, and an upgrade recomputes nothing."""

import json
import shutil

import pytest

from hs_assets_tests.support.files import read_only
from hs_assets_tests.support.format_1 import EXPERIMENT, MATHS, PRODUCTION, RECIPES, name_the_experiment, sample_digests
from hs_assets_tests.support.stores import contents
from hs_assets_tests.support.tiny import sums

RESULTS = ("conversations", "answers", "tokens", "states", "drafts", "evaluations", "reports")
WORDING = ("command", "changed")  # a serving line may improve, and unpacking gives the data new file times


def results(store):
    return {name: contents(store / name) for name in RESULTS}


def assert_holds(found, expected, where="status"):
    """A `--json` object may gain fields, and loses none."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), where
        for key in expected.keys() - set(WORDING):
            assert_holds(found[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{where}[{number}]")
    else:
        assert found == expected, where


def assert_has_its_release_and_samples(old, recipe):
    file, expected = old.enter(recipe), old.expected["recipes"][recipe]
    assert old.output_of("release", file).strip() == expected["release"]
    assert {split: sample_digests(file, split) for split in expected["samples"]} == expected["samples"]


def assert_opens_whole(old, recipe):
    status = json.loads(old.output_of("status", old.enter(recipe), "--json"))
    assert_holds(status, old.expected["recipes"][recipe]["status"])
    assert_has_its_release_and_samples(old, recipe)


def test_queries_give_what_they_gave_and_change_nothing(old, tmp_path):
    with read_only(old.root / "support/.hs-assets"), read_only(old.root / "school/.hs-assets"):
        for recipe in RECIPES:
            assert_opens_whole(old, recipe)
            file = old.enter(recipe)
            assert "What is" in old.output_of("show", file, "conversations")
            for version in old.expected["recipes"][recipe]["versions"]:
                assert version in old.output_of("status", file)
                old.output_of("report", file, version, "--out", tmp_path / "report.html")
                assert version in (tmp_path / "report.html").read_text()
            assert not json.loads(old.output_of("gc", "--json"))["foreign"]


def test_verify_finds_no_damage(old):
    for recipe in RECIPES:
        found = json.loads(old.output_of("verify", old.enter(recipe), "--json"))
        assert found["bytes"] > 100_000 and not found["damage"]


@pytest.mark.parametrize("order", [RECIPES, RECIPES[::-1]], ids=["production first", "experiment first"])
def test_run_recomputes_nothing_and_namesakes_keep_their_versions(old, order):
    before = results(old.store)
    name_the_experiment(old.root)
    for recipe in order:
        old.output_of("run", old.enter(recipe))
    after = results(old.store)
    copied = {name: after["reports"].pop(name) for name in list(after["reports"]) if name.startswith("experiment/")}
    assert after == before
    assert {data for name, data in copied.items() if "manifest" not in name} < set(before["reports"].values())
    for draft in old.expected["recipes"][EXPERIMENT]["status"]["drafts"]:  # its reports are now under its new name
        del draft["card"], draft["report"]
    for recipe in RECIPES:
        assert_opens_whole(old, recipe)


def test_run_recomputes_nothing_without_dagsters_database(old):
    before = results(old.store)
    shutil.rmtree(old.root / "support/.hs-assets/dagster")
    old.output_of("run", old.enter(PRODUCTION))
    assert results(old.store) == before
    assert_opens_whole(old, PRODUCTION)


@pytest.mark.parametrize("upgraded", [[], [MATHS]], ids=["before any run", "after one project's run"])
def test_gc_loses_nothing_that_is_needed(old, upgraded):
    for recipe in upgraded:
        old.output_of("run", old.enter(recipe))
    drafts = contents(old.store / "drafts")
    for recipe in (MATHS, PRODUCTION):
        old.enter(recipe)
        old.output_of("gc", "--delete")
    assert contents(old.store / "drafts") == drafts
    for recipe in RECIPES:
        assert_has_its_release_and_samples(old, recipe)
        old.output_of("verify", old.enter(recipe))


def test_a_rollback_goes_back_along_the_recipes_own_releases(old):
    first = old.expected["recipes"][PRODUCTION]["status"]["drafts"][0]
    assert old.output_of("rollback", old.enter(PRODUCTION)).strip() == first["path"]
    assert_opens_whole(old, EXPERIMENT)


def test_new_rows_refresh_the_old_released_draft(old):
    file, states = old.enter(PRODUCTION), contents(old.store / "states")
    with (file.parent / "data.jsonl").open("a") as data:
        data.writelines(json.dumps(row) + "\n" for row in sums(32, 40))
    old.output_of("run", file, "--until", "draft")
    newest = json.loads(old.output_of("status", file, "--json"))["drafts"][-1]
    assert (newest["version"], newest["parent"], newest["new_rows"]) == ("v0006", "v0002", 16)
    assert states.items() < contents(old.store / "states").items()
    assert_opens_whole(old, EXPERIMENT)
