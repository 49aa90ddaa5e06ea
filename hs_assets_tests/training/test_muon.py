import copy

import pytest
import torch

from hs_assets.training import muon
from hs_assets.training.optimizer import Optimizer


def test_steps_equal_torchs_muon():
    assert_steps_equal_muon("cpu")


def assert_steps_equal_muon(device):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(24, 64, False), torch.nn.Tanh(), torch.nn.Linear(64, 16, False))
    ours.to(device)
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    optimizer = Optimizer(ours, torch.device(device), torch.float32, "muon")
    keys = {"momentum": muon.MOMENTUM, "weight_decay": muon.DECAY, "adjust_lr_fn": "match_rms_adamw"}
    reference = torch.optim.Muon(theirs.parameters(), 0.01, **keys)
    for step in range(5):
        inputs, wanted = torch.randn(200, 24, device=device), torch.randn(200, 16, device=device)
        for model in (ours, theirs):
            (model(inputs) - wanted).square().sum(1).mean().backward()
        optimizer.step(step, 0.01)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        reference.step()
        reference.zero_grad()
    for name, start in before.items():
        moved, expected = (model.state_dict()[name] - start for model in (ours, theirs))
        assert (moved - expected).norm() < 0.05 * expected.norm()  # torch's iterates in bfloat16


@pytest.mark.parametrize("shape", [(24, 100), (100, 24)])
def test_a_large_matrix_is_evened_out_in_blocks(monkeypatch, shape):
    monkeypatch.setattr(muon, "SIDE", 10)  # 24 rows part into three blocks of 8
    torch.manual_seed(0)
    update = muon.orthogonal(torch.randn(shape) * torch.logspace(-1, 0, shape[1]))
    blocks = (update if shape[0] == 24 else update.T).unflatten(0, (3, 8))
    values = torch.linalg.svdvals(blocks) / (muon.SIZE * 10)
    assert update.shape == shape and values.min() > 0.6 and values.max() < 1.25
