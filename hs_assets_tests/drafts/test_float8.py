"""`draft.float8` covers, for each method, what its line in the manual says."""

from dataclasses import replace

import pytest
import torch

from hs_assets.drafts import distillation
from hs_assets.drafts.checkpoint_io import new_draft
from hs_assets.drafts.layers import float8
from hs_assets.drafts.layers.head_products import Float8Head
from hs_assets.recipe.draft import DraftSettings
from hs_assets.target.weights import read_parts
from hs_assets.training import model_init
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.drafts import FLOAT8_DRAFTS, assert_float8_is_close, make_batch
from hs_assets_tests.support.families import pinned
from hs_assets_tests.support.tiny import VOCABULARY

MLP, HEAD = {(256, 64), (64, 128)}, {(VOCABULARY, 64)}


@pytest.mark.parametrize(
    ("method", "expected"), [("eagle3", MLP | HEAD), ("dflash2", MLP | HEAD), ("dspark", MLP | HEAD), ("mtp", HEAD)]
)
def test_which_weights_multiply_in_float8(target, store, monkeypatch, method, expected):
    settings, batch, shapes = DraftSettings(type=method), make_batch(), set()
    draft = new_draft(read_parts(pinned(target, store)), settings, [1, 3, 4], torch.arange(VOCABULARY)).bfloat16()
    draft.train_in_float8()
    weights = {tuple(tensor.shape) for tensor in (*draft.parameters(), *draft.buffers())}
    product = float8.product
    monkeypatch.setattr(float8, "product", lambda left, right: shapes.add(right[0].shape) or product(left, right))
    draft.loss(replace(batch, states=batch.states.bfloat16()), 0)
    assert shapes & weights == expected


@pytest.mark.parametrize("keys", FLOAT8_DRAFTS)
def test_logits_in_several_chunks_give_nearly_the_same_loss_and_gradients(monkeypatch, keys):
    monkeypatch.setattr(distillation, "MAX_CPU_LOGITS", 2048)
    assert_float8_is_close("cpu", **keys)


@pytest.mark.parametrize(
    ("written", "hidden_size", "has_float8", "expected"),
    [
        (None, 4096, True, True),
        (None, 576, True, False),
        (None, 4096, False, False),
        (False, 4096, True, False),
        (True, 576, True, True),
    ],
)
def test_it_is_the_default_for_a_wide_target_on_a_gpu_that_has_it(
    monkeypatch, written, hidden_size, has_float8, expected
):
    monkeypatch.setattr(model_init, "has_float8", lambda *_: has_float8)
    assert model_init.trains_in_float8(DraftSettings(float8=written), hidden_size, None, None) is expected


def test_asking_for_it_on_a_cpu_is_refused():
    with pytest.raises(UserError, match=r"draft\.float8 needs an Ada"):
        model_init.trains_in_float8(DraftSettings(float8=True), 4096, torch.device("cpu"), torch.bfloat16)


def test_the_rounding_of_a_frozen_head_averages_out_over_the_steps():
    torch.manual_seed(0)
    weight, hidden = torch.randn(64, 32).bfloat16(), torch.eye(32).bfloat16()
    errors = torch.stack([Float8Head(weight).logits(hidden).float() - weight.T for _ in range(100)])
    assert errors.mean(0).norm() < 0.2 * errors[0].norm()


def test_an_amd_gpu_is_not_taken_for_one_with_float8(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 4))
    for cuda_version, expected in (("13.0", True), (None, False)):
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        assert model_init.has_float8(torch.device("cuda"), torch.bfloat16) is expected
