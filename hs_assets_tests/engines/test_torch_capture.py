import pytest
import torch
import transformers

from hs_assets.engines.torch.capture import TorchForward, _compiled_layer
from hs_assets.target.model import as_served
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.families import make_family
from hs_assets_tests.support.tiny import make_model
from hs_assets_tests.support.torch_engine import FAMILIES, SMALL, one_at_a_time, samples


@pytest.mark.parametrize("family", FAMILIES)
def test_states_equal_transformers_for_every_layer(family):
    config, packs = FAMILIES[family]
    batch, reference = samples(30, 1, 17, 44), make_model(config())
    engine = TorchForward(as_served(make_model(config())).get_decoder(), [0, 1, 2, 3])
    states, expected = engine(batch), one_at_a_time(reference, batch)
    assert engine.packs == packs
    torch.testing.assert_close(states[:, [0, 1, 2, 4]], expected, rtol=1e-4, atol=1e-4)
    # The top layer's own output is what servers give a draft. transformers shows it only after the norm.
    norm = getattr(reference.get_decoder(), "embedding_norm" if family == "convolutions" else "norm")
    torch.testing.assert_close(norm(states[:, 3]), expected[:, 3], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_packing_leaks_nothing_between_conversations(family):
    engine = TorchForward(make_model(FAMILIES[family][0]()).get_decoder(), [0, 2])
    (before, kept, after), others = samples(20, 30, 10), samples(20, 10, seed=1)
    assert torch.equal(engine([before, kept, after])[20:50], engine([others[0], kept, others[1]])[20:50])


@pytest.mark.parametrize(("family", "rope_tensors"), [("qwen3", 2), ("deepseek_v2", 1)])
def test_a_compiled_layer_is_told_that_only_the_lengths_vary(family, rope_tensors, monkeypatch):
    model, batch, marked = make_family(family).model, samples(30, 17), []
    engine = TorchForward(model, [0])
    expected = engine(batch)
    monkeypatch.setattr(torch, "compile", lambda forward: forward)  # compiling is for the GPU's test
    monkeypatch.setattr(torch._dynamo, "maybe_mark_dynamic", lambda tensor, dim: marked.append(tensor.shape[dim]))
    model.layers[0].forward = _compiled_layer(model.layers[0].forward)
    assert torch.equal(engine(batch), expected)
    assert marked == [47] * (2 + rope_tensors) + [47, 3, 3, 3]  # states, positions and RoPE, then the layout


def test_a_layer_that_text_skips_is_refused():
    config = transformers.MllamaTextConfig(**SMALL | {"pad_token_id": 0}, cross_attention_layers=[2])
    with pytest.raises(UserError, match="MllamaTextModel skips or repeats layer 2"):
        TorchForward(transformers.MllamaTextModel(config), [1, 2])(samples(5))
