import json
from types import SimpleNamespace

import pytest

from hs_assets.evaluation.sampling import Sampling
from hs_assets.recipe.evaluation import EvaluationSettings
from hs_assets.utils.errors import UserError

QWEN3 = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


def sampling(folder, config, **settings):
    (folder / "generation_config.json").write_text(json.dumps(config))
    target = SimpleNamespace(model="tiny", file=lambda name: folder / name)
    return Sampling.of(EvaluationSettings(**settings), target)


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ({"eos_token_id": 2}, {}, (0, 1)),
        ({"do_sample": True}, {}, (1, 1)),
        (QWEN3, {}, (0.6, 0.95)),
        (QWEN3, {"temperature": 0}, (0, 1)),
        (QWEN3, {"temperature": 1}, (1, 0.95)),
        (QWEN3, {"top_p": 1}, (0.6, 1)),
        ({"temperature": "hot"}, {"temperature": 1, "top_p": 0.5}, (1, 0.5)),
    ],
)
def test_the_recipe_wins_over_the_targets_generation_config(tmp_path, config, settings, expected):
    assert sampling(tmp_path, config, **settings) == Sampling(*expected)


def test_an_unusable_generation_config_names_the_keys_to_set(tmp_path):
    with pytest.raises(UserError, match=r"generation_config\.json of tiny .* Set evaluation\.temperature"):
        sampling(tmp_path, {"temperature": -1})
