"""On a machine without vLLM, a target that vLLM could not serve a draft for is known by its architecture."""

import pytest
from transformers import MixtralConfig

from hs_assets.stages.table import STAGE_NAMES
from hs_assets.tools.preflight import check_recipe
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.tiny import SIZES, save_target, sums


@pytest.fixture
def recipe(project, tmp_path):
    project.data(sums(0, 8))
    model = str(save_target(tmp_path / "mixtral", MixtralConfig(**SIZES, num_local_experts=2)))
    return lambda **sections: project.recipe(target={"model": model}, **sections)


@pytest.mark.parametrize("method", ["eagle3", "dflash", "dspark"])
def test_it_is_refused_before_any_work(project, recipe, method):
    recipe(draft={"type": method})
    with pytest.raises(UserError, match=f"MixtralForCausalLM, so it could not serve a draft of type {method}"):
        project.run()
    assert project.count("conversations") == 0


def test_a_recipe_may_serve_elsewhere_or_only_capture(project, recipe):
    recipe()
    project.run(until="states")
    assert project.count("states") == 1
    recipe(evaluation={"serve": False})
    check_recipe(project.pipeline(), STAGE_NAMES)
