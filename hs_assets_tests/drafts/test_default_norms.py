"""A new recipe gets norms that SGLang has. A recipe that release 0.1 ran keeps the draft that it had."""

import pytest

from hs_assets.drafts.eagle3 import NORMS
from hs_assets.recipe.draft import DraftSettings
from hs_assets_tests.support.drafts import make_draft
from hs_assets_tests.support.tiny import sums


def norms_of(settings):
    draft, _ = make_draft(norms=settings.norms)
    return {norm for norm in NORMS if draft.config[norm]}


def test_a_new_recipe_gets_no_norm_before_the_residual(project):
    project.data(sums(0, 8))
    project.recipe()
    assert norms_of(project.tokenize().inputs().settings) == set(DraftSettings().norms)
    assert "norm_before_residual" not in DraftSettings().norms


def test_a_recipe_whose_pinned_defaults_name_no_norms_keeps_its_fingerprint_and_its_shape(project, monkeypatch):
    project.data(sums(0, 8))
    project.recipe()
    dump = DraftSettings.model_dump
    with monkeypatch.context() as first_release:
        first_release.setattr(
            DraftSettings, "model_dump", lambda self, **options: dump(self, **options) | {"norms": None}
        )
        project.tokenize().inputs()
    settings = project.pipeline().inputs().settings
    assert "norms" not in settings.model_dump(exclude_none=True)  # which is what a fingerprint holds
    assert norms_of(settings) == {"norm_before_residual", "norm_output"}


@pytest.mark.parametrize("kind", ["dflash", "dspark", "mtp"])
def test_other_methods_get_no_norms_from_the_pinned_defaults(project, kind):
    project.data(sums(0, 8))
    project.recipe(draft={"type": kind})
    assert project.tokenize().inputs().settings.norms is None


@pytest.mark.parametrize("norm", ["fc_norm", "norm_before_fc"])
def test_the_channels_are_evened_out_after_an_input_norm(norm):
    draft, _ = make_draft(norms=[norm])
    assert draft.input_scale[:, 0].min() > 5 * draft.input_scale[:, -1].max()
