"""Each compiled path of capture against its plain reference."""

import numpy as np
import pytest
import torch

from hs_assets.engines.torch.capture import TorchForward
from hs_assets.engines.torch.packed_attention import reference_attention
from hs_assets.engines.torch.packing import pack
from hs_assets.states.codec import Codec
from hs_assets_tests.support.codec import awkward_states, errors, round_trip
from hs_assets_tests.support.packing import relatives
from hs_assets_tests.support.tiny import make_model
from hs_assets_tests.support.torch_engine import FAMILIES, one_at_a_time, samples

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(("size", "window"), [(128, 0), (64, 0), (32, 0), (128, 50)])
def test_the_compiled_kernels_match_plain_attention(size, window):
    samples = [*relatives("xyz" * 4, "xyz" * 2 + "abc" * 9, "a", "xyz" * 4), np.array([7])]
    packed = pack(samples, torch.device("cuda"))
    q, k, v = (torch.randn(packed.input_ids.shape[1], n, size, device="cuda").bfloat16() * 2 for n in (8, 2, 2))
    found = torch.ops.hs_assets.packed_attention(q, k, v, *packed.layout, 0.1, window)
    queries, keys = packed.layout.host_bounds.diff(dim=0).T.tolist()
    each = zip(q.float().split(queries), *(packed.expand(x).float().split(keys) for x in (k, v)), strict=True)
    expected = torch.cat([reference_attention(*sample, 0.1, window) for sample in each])
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.01


@pytest.mark.parametrize("family", ["qwen3", "sliding window"])
def test_compiled_flash_attention_is_as_exact_as_bfloat16_and_compiles_once(family):
    def model(dtype):
        made = make_model(FAMILIES[family][0]()).to("cuda", torch.bfloat16)
        return made.to(dtype)

    def error(states):
        return ((states.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).mean()

    batch, engine = samples(300, 1, 170, 440), TorchForward(model(torch.bfloat16).get_decoder(), [0, 1, 2])
    exact = one_at_a_time(model(torch.float32), batch)
    assert error(engine(batch)) < 1.2 * error(one_at_a_time(model(torch.bfloat16), batch))
    with torch.compiler.set_stance("fail_on_recompile"):
        engine(samples(77))
        engine(samples(500, 600, 31))


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_the_compiled_codec_is_as_exact_as_the_plain_one(name):
    codec, states = Codec(name, 4, 600), awkward_states(500, 600)
    plain, compiled = round_trip(codec, states)[1], round_trip(codec, states.cuda())[1].cpu()
    torch.testing.assert_close(errors(states, compiled), errors(states, plain), rtol=0.02, atol=0)
