import copy

import torch

from hs_assets.training import muon
from hs_assets.training.optimizer import BETAS, Optimizer


def assert_steps_equal_muon(device):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(24, 64, False), torch.nn.Tanh(), torch.nn.Linear(64, 16, False))
    ours.to(device)
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    optimizer = Optimizer(ours, torch.device(device), torch.float32, "muon", weight_decay=3.0)
    keys = {"momentum": muon.MOMENTUM, "weight_decay": 3.0, "adjust_lr_fn": "match_rms_adamw"}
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
