"""A target too large for one device. With one GPU, the CPU computes as the second device."""

from functools import partial

import pytest
import torch
from transformers.integrations import accelerate

from hs_assets.engines.torch.capture import TorchForward
from hs_assets.target import model as loading
from hs_assets.target.pin import Pin, Target
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.tiny import make_model, save_target
from hs_assets_tests.support.torch_engine import one_at_a_time, samples

pytestmark = pytest.mark.usefixtures("gpu")

SECOND = 1 if torch.cuda.device_count() > 1 else "cpu"


def load(folder, monkeypatch, second_bytes):
    monkeypatch.setattr(loading, "_room", lambda: {0: 800_000, SECOND: second_bytes})
    if SECOND == "cpu":  # or else it would only hold weights for the GPU
        monkeypatch.setattr(accelerate, "dispatch_model", partial(accelerate.dispatch_model, main_device="cpu"))
    pin = Pin(commit=None, tokenizer="", weights="", num_layers=8, hidden_size=64)
    return loading.load_model(Target(str(save_target(folder)), False, pin), "float32")


def test_a_target_spread_over_cuda_and_another_device_gives_the_same_states(tmp_path, monkeypatch):
    model, batch = load(tmp_path, monkeypatch, 10**8), samples(30, 1, 17)
    assert {weight.device.type for weight in model.parameters()} <= {"cuda", "cpu"}
    assert len({weight.device for weight in model.model.layers.parameters()}) == 2
    ids = torch.tensor(batch[0])[None]
    wanted = make_model().generate(ids, max_new_tokens=8, do_sample=False)
    assert model.generate(ids.cuda(), max_new_tokens=8, do_sample=False).tolist() == wanted.tolist()
    states = TorchForward(loading.decoder_of(model), [0, 3, 6])(batch)
    assert states.is_cuda
    torch.testing.assert_close(states.cpu(), one_at_a_time(make_model(), batch)[:, [0, 3, 6, 7]], rtol=1e-3, atol=1e-3)


def test_a_target_that_fits_no_cuda_devices_together_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="does not fit the 2 GPUs"):
        load(tmp_path, monkeypatch, 300_000)
