"""Each compiled path of training against its plain reference."""

from dataclasses import replace

import pytest
import torch

from hs_assets.target.weights import read_parts
from hs_assets.utils.device import has_float8
from hs_assets_tests.support.drafts import FLOAT8_DRAFTS, assert_float8_is_close, make_batch, make_draft
from hs_assets_tests.support.families import pinned
from hs_assets_tests.support.mtp_drafts import make_draft as make_mtp_draft
from hs_assets_tests.support.mtp_heads import save_with_head
from hs_assets_tests.support.optimizer import assert_steps_equal_adamw, assert_steps_equal_muon

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("keys", [{"loss": "kl"}, {"loss": "lk"}, {"type": "dflash"}, {"type": "dspark"}], ids=str)
def test_the_compiled_pass_matches_the_plain_one_in_loss_and_gradients_and_compiles_once(keys):
    torch.compiler.reset()
    greedy = keys.get("type") == "dflash"

    def gradients(draft, masks, device, dtype):
        batch = make_batch(masks)
        if greedy:
            batch.states[:, -1] = batch.states[:, -1].sign()
        draft.zero_grad()
        loss = draft.loss(replace(batch, states=batch.states.bfloat16().to(device, dtype)), 0)
        loss.backward()
        return loss.item(), {name: p.grad.float().cpu() for name, p in draft.named_parameters()}

    plain, fast = make_draft(**keys)[0].bfloat16().float(), make_draft(**keys)[0].to("cuda", torch.bfloat16)
    # With these signs the teacher's logits are exact in bfloat16. Otherwise rounding changes a greedy teacher's choice
    # in 1% of rows, and the two passes learn different tokens.
    if greedy:
        for draft in (plain, fast):
            draft.teacher.weight = draft.teacher.weight.sign() / 4
    with_gaps = ["0" * 40 + "1" * 150 + "0" * 30 + "1" * 90, "0" * 200 + "1" * 300, "0011"]
    for masks, stance in ((with_gaps, "default"), (["0" * 70 + "1" * 333], "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            loss, found = gradients(fast, masks, "cuda", torch.bfloat16)
        expected_loss, expected = gradients(plain, masks, "cpu", torch.float32)
        assert loss == pytest.approx(expected_loss, rel=0.01)
        for name in expected:
            assert (found[name] - expected[name]).norm() <= 0.04 * expected[name].norm(), name


@pytest.mark.parametrize(("name", "heads"), [("llama", None), ("llama", 3), ("deepseek_v3", None), ("qwen3_5_moe", 3)])
def test_a_compiled_mtp_pass_matches_the_plain_one_in_loss_and_gradients(tmp_path, store, name, heads):
    target = read_parts(pinned(save_with_head(tmp_path / name, name), store))
    batch, results = make_batch(["0" * 40 + "1" * 150 + "0" * 30 + "1" * 90, "0" * 200 + "1" * 300, "0011"]), []
    for device, dtype in (("cpu", torch.float32), ("cuda", torch.bfloat16)):
        draft = make_mtp_draft(target, heads).bfloat16().to(device, dtype)
        loss = draft.loss(replace(batch, states=batch.states.bfloat16().to(device, dtype)), 0)
        gradients = torch.autograd.grad(loss, list(draft.parameters()))
        results.append((loss.item(), torch.cat([gradient.float().cpu().flatten() for gradient in gradients])))
    (expected_loss, expected), (loss, found) = results
    assert loss == pytest.approx(expected_loss, rel=0.01)
    assert (found - expected).norm() < 0.1 * expected.norm()  # rounding sends the odd token to another expert


@pytest.mark.parametrize("keys", FLOAT8_DRAFTS, ids=str)
def test_compiled_float8_products_give_nearly_the_same_loss_and_gradients(keys):
    if not has_float8(torch.device("cuda"), torch.bfloat16):
        pytest.skip("needs a GPU with float8")
    assert_float8_is_close("cuda", **keys)


def test_compiled_steps_equal_torchs_adamw():
    assert_steps_equal_adamw("cuda")


def test_compiled_steps_equal_torchs_muon():
    assert_steps_equal_muon("cuda")
