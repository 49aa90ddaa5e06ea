"""`draft.float8` covers, for each method, what its line in the manual says."""

from dataclasses import replace

import pytest
import torch

from hs_assets.drafts.checkpoint_io import new_draft
from hs_assets.drafts.layers import float8
from hs_assets.recipe.draft import DraftSettings
from hs_assets.target.weights import read_parts
from hs_assets_tests.support.drafts import make_batch
from hs_assets_tests.support.families import pinned
from hs_assets_tests.support.tiny import VOCABULARY

MLP, HEAD = {(256, 64), (64, 128)}, {(VOCABULARY, 64)}


@pytest.mark.parametrize(
    ("method", "expected"), [("eagle3", MLP | HEAD), ("dflash", MLP), ("dspark", MLP), ("mtp", HEAD)]
)
def test_which_weights_multiply_in_float8(target, store, monkeypatch, method, expected):
    settings, batch, shapes = DraftSettings(type=method, float8=True), make_batch(), set()
    draft = new_draft(read_parts(pinned(target, store)), settings, [1, 3, 4], torch.arange(VOCABULARY)).bfloat16()
    weights = {tuple(tensor.shape) for tensor in (*draft.parameters(), *draft.buffers())}
    product = float8.product
    monkeypatch.setattr(float8, "product", lambda left, right: shapes.add(right[0].shape) or product(left, right))
    draft.loss(replace(batch, states=batch.states.bfloat16()), 0)
    assert shapes & weights == expected
