"""Everything that changes a stage's bytes is in its fingerprint and its asset's key, and nothing else is."""

import shutil
from datetime import date

import pytest

from hs_assets.defs import keys
from hs_assets.defs.recipes import definitions_for
from hs_assets.pipeline import defaults
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import Recipe, load_recipe
from hs_assets_tests.support import tiny

DUMMY = {"engine_args": {"load_format": "dummy"}}


def folders(project, name="demo"):
    return {project.pipeline(name).folder(stage) for stage in ("answers", "tokens", "states")}


def test_answers_of_other_weights_are_not_taken_for_the_targets(project):
    project.recipe(answers={"regenerate": True}, states=DUMMY)
    dummy = folders(project)
    project.recipe(answers={"regenerate": True})
    real = folders(project)
    assert not dummy & real
    project.recipe(answers={"regenerate": True, "engine_args": {"hf_overrides": {"rope_theta": 1}}})
    assert not folders(project) & (dummy | real)
    project.recipe(answers={"regenerate": True, "engine_args": {"tensor_parallel_size": 2}})
    assert folders(project) == real
    project.recipe(answers={"regenerate": True}, states=DUMMY)
    assert folders(project) == dummy


def test_stored_answers_of_a_changed_model_keep_their_fingerprint(project):
    project.recipe(answers={"regenerate": True}, states=DUMMY)
    spec = project.pipeline().answers
    assert spec.fingerprint == defaults.fingerprint(spec.model_dump(exclude={"model_changes"}))


def test_renaming_the_targets_folder_on_a_later_day_recomputes_nothing(project, tmp_path, monkeypatch):
    project.recipe(answers={"regenerate": True})
    before = folders(project)

    class Later(date):
        @classmethod
        def today(cls):
            return date(2999, 1, 1)

    monkeypatch.setattr(defaults, "date", Later)
    renamed = shutil.copytree(project.target, tmp_path / "renamed")
    project.recipe(answers={"regenerate": True}, target={"model": str(renamed)})
    assert folders(project) == before
    project.recipe(target={"template_options": {"enable_thinking": False}})
    assert project.pipeline().tokens.today == Later.today()


def test_recipes_that_want_different_chunks_share_no_asset(project):
    answers = {"regenerate": True}
    project.recipe("plain", answers=answers)
    project.recipe("long", answers=answers, tokens={"max_length": 4096})
    project.recipe("dummy", answers=answers | DUMMY)
    alone = {name: project.pipeline(name) for name in ("plain", "long", "dummy")}
    assert alone["plain"].tokens.max_length < alone["long"].tokens.max_length

    pipelines = [Pipeline(recipe) for recipe in keys.with_variants([one.recipe for one in alone.values()])]
    wanted = {
        keys.asset_key(stage, pipeline.recipe, *pipeline.sources): pipeline.folder(stage)
        for pipeline in pipelines
        for stage in ("answers", "tokens", "states")
    }
    assert len(wanted) == len(set(wanted.values())) == 9
    assert wanted.keys() <= {asset.key for asset in definitions_for(project.folder).assets}
    assert keys.asset_key("states", alone["plain"].recipe, *alone["plain"].sources) in wanted
    assert keys.with_variants([alone["long"].recipe]) == [alone["long"].recipe]


@pytest.mark.parametrize(
    ("states", "released"),
    [
        ({}, "5fba88c0e90f6b8abff2"),
        ({"codec": "int8"}, "5fba88c0e90f6b8abff2"),
        ({"codec": "int4"}, "b4ac15582cca4dc099c2"),
        ({"codec": "bf16"}, "fac66f5a30deffad0b97"),
        ({"keep": False}, "eb685552f89fe8ab4a9c"),
    ],
)
def test_the_key_of_the_states_is_that_of_the_first_release_for_every_codec(tmp_path, states, released):
    document = {"target": {"model": "acme/chat"}, "datasets": {"a": {"path": "a.jsonl"}}, "states": states}
    assert defaults.config_hash(Recipe(file=tmp_path / "r.yaml", **document), "states") == released


def test_recipes_with_different_codecs_share_no_states(project):
    recipes = [load_recipe(project.recipe())]
    recipes += [load_recipe(project.recipe(codec, states={"codec": codec})) for codec in ("int8", "bf16")]
    pipelines = [Pipeline(recipe) for recipe in keys.with_variants(recipes)]
    assert [pipeline.states.codec for pipeline in pipelines] == ["int4", "int8", "bf16"]
    assert len({keys.asset_key("states", pipeline.recipe, *pipeline.sources) for pipeline in pipelines}) == 3
    assert keys.with_variants(recipes[1:]) == recipes[1:]


@pytest.mark.parametrize("method", ["eagle3", "mtp"])  # of which the second needs fewer layers
def test_states_in_the_first_releases_codec_serve_a_renamed_target(project, tmp_path, method):
    project.data(tiny.sums(0, 8))
    project.recipe(states={"codec": "int8"})
    stored = project.capture().folder("states")
    renamed = shutil.copytree(project.target, tmp_path / "renamed")
    project.recipe(target={"model": str(renamed)}, draft={"type": method})
    assert project.pipeline().folder("states") == stored
    project.recipe(target={"model": str(renamed)}, draft={"type": method}, states={"codec": "int4"})
    assert project.pipeline().states.codec == "int4"
