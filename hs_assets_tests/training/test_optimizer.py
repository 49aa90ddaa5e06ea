import copy

import pytest
import torch

from hs_assets.training.optimizer import Optimizer
from hs_assets_tests.support.optimizer import assert_steps_equal_adamw


def test_steps_equal_torchs_adamw_with_clipping():
    assert_steps_equal_adamw("cpu")


def test_updates_too_small_for_bfloat16_still_add_up():
    model = torch.nn.RMSNorm(8)
    optimizer = Optimizer(model, torch.device("cpu"), torch.bfloat16)
    for step in range(100):
        model.weight.sum().backward()
        optimizer.step(step, 1e-4)
    assert model.weight.dtype == torch.bfloat16
    assert model.weight.tolist() == pytest.approx([0.99] * 8, abs=0.002)


@pytest.mark.parametrize(("kind", "multiplier"), [("muon", 0.1), ("adamw", 1)])
def test_under_muon_an_embedding_takes_adamws_step_times_its_multiplier(kind, multiplier):
    model = torch.nn.Linear(4, 4)
    model.embedding_lr_multipliers, before = {"weight": 0.1}, copy.deepcopy(model)
    optimizer = Optimizer(model, torch.device("cpu"), torch.float32, kind)
    model(torch.ones(4)).sum().backward()
    optimizer.step(0, 0.01)
    torch.testing.assert_close(before.weight - model.weight, torch.full((4, 4), 0.01 * multiplier))
    torch.testing.assert_close(before.bias - model.bias, torch.full((4,), 0.01))
