import pytest
import torch

from hs_assets.training import muon
from hs_assets_tests.support.optimizer import assert_steps_equal_muon


def test_steps_equal_torchs_muon():
    assert_steps_equal_muon("cpu")


@pytest.mark.parametrize("shape", [(24, 100), (100, 24)])
def test_a_large_matrix_is_orthogonalized_in_blocks(monkeypatch, shape):
    monkeypatch.setattr(muon, "MAX_BLOCK_ROWS", 10)  # 24 rows are split into three blocks of 8
    torch.manual_seed(0)
    update = muon.orthogonalize(torch.randn(shape) * torch.logspace(-1, 0, shape[1]))
    blocks = (update if shape[0] == 24 else update.T).unflatten(0, (3, 8))
    values = torch.linalg.svdvals(blocks) / (muon.UPDATE_RMS * 10)
    assert update.shape == shape and values.min() > 0.6 and values.max() < 1.25
