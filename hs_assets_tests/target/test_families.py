"""From a saved checkpoint of each family to stored states, the teacher's distribution and a training step."""

import pytest

from hs_assets_tests.support.families import FAMILIES
from hs_assets_tests.support.family_check import assert_family_works


@pytest.mark.parametrize("family", FAMILIES)
def test_capture_and_teacher_equal_transformers_and_a_draft_learns(family, tmp_path, store):
    assert_family_works(family, tmp_path, store)
