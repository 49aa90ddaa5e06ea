import copy

import pytest
import torch

from hs_assets.training.optimizer import BETAS, Optimizer


def test_steps_equal_torchs_adamw_with_clipping():
    assert_steps_equal_adamw("cpu")


def assert_steps_equal_adamw(device):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)).to(device)
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer(ours, torch.device(device), torch.float32)
    reference = torch.optim.AdamW(theirs.parameters(), 0.01, BETAS, weight_decay=0)
    for step, size in enumerate([0.01, 30, 0.1, 5, 1]):
        inputs = size * torch.randn(5, 8, device=device)
        for model in (ours, theirs):
            model(inputs).square().mean().backward()
        optimizer.step(step, 0.01)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_updates_too_small_for_bfloat16_still_add_up():
    model = torch.nn.RMSNorm(8)
    optimizer = Optimizer(model, torch.device("cpu"), torch.bfloat16)
    for step in range(100):
        model.weight.sum().backward()
        optimizer.step(step, 1e-4)
    assert model.weight.dtype == torch.bfloat16
    assert model.weight.tolist() == pytest.approx([0.99] * 8, abs=0.002)


@pytest.mark.parametrize(("kind", "pace"), [("muon", 0.1), ("adamw", 1)])
def test_under_muon_a_table_takes_adamws_step_at_its_own_pace(kind, pace):
    model = torch.nn.Linear(4, 4)
    model.tables, before = {"weight": 0.1}, copy.deepcopy(model)
    optimizer = Optimizer(model, torch.device("cpu"), torch.float32, kind)
    model(torch.ones(4)).sum().backward()
    optimizer.step(0, 0.01)
    torch.testing.assert_close(before.weight - model.weight, torch.full((4, 4), 0.01 * pace))
    torch.testing.assert_close(before.bias - model.bias, torch.full((4,), 0.01))
