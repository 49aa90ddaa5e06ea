"""Checkpoints in compressed-tensors, whose library comes with vLLM, as transformers loads them."""

import pytest
import torch

from hs_assets.target.model import decoder_of, load_model
from hs_assets.target.reference import Reference
from hs_assets.target.weights import read_parts
from hs_assets_tests.support.families import LINEAR, SMALL, TOWER, make_family, pinned
from hs_assets_tests.support.weights import saved

packing = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")


def test_a_head_packed_in_4_bits_is_read_through_its_library(tmp_path, store):
    integers, scale = torch.randint(-8, 8, (512, 64), dtype=torch.int8), torch.rand(512, 2) / 8

    def quantize(tensors):
        del tensors["lm_head.weight"]
        packed = {"packed": packing.pack_to_int32(integers, 4), "scale": scale, "shape": torch.tensor([512, 64])}
        tensors |= {f"lm_head.weight_{name}": tensor for name, tensor in packed.items()}

    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    config["config_groups"] = {"head": {"targets": ["re:.*lm_head"], "weights": weights}}
    saved(tmp_path, edit=quantize, quantization_config=config)
    head = read_parts(pinned(tmp_path, store)).head
    torch.testing.assert_close(head.weight.float(), integers * scale.repeat_interleave(32, 1), rtol=0.01, atol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_decoder_with_some_layers_packed_computes_what_it_did_in_floats(tmp_path, store, family):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("up_proj.weight")]:
            weight = tensors.pop(name)
            scale = weight.abs().amax(1, keepdim=True) / 127
            packed = packing.pack_to_int32((weight / scale).round().to(torch.int8), 8)
            parts = {"packed": packed, "scale": scale, "shape": torch.tensor(weight.shape)}
            tensors |= {f"{name}_{part}": tensor for part, tensor in parts.items()}

    with_tower = {"text_config": SMALL | LINEAR, "vision_config": TOWER | {"depth": 1, "num_heads": 2}}
    settings = with_tower if family == "qwen3_5" else SMALL
    modules = make_family(family, settings).named_modules()
    weights = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    config["config_groups"] = {"all": {"targets": ["Linear"], "weights": weights}}
    config["ignore"] = [name for name, part in modules if isinstance(part, torch.nn.Linear) and "up_proj" not in name]
    exact = saved(tmp_path, family, settings, quantize, quantization_config=config)
    target, ids = pinned(tmp_path, store), torch.arange(20)[None]
    with torch.no_grad():
        expected = exact(ids, output_hidden_states=True)
        last = decoder_of(load_model(target, "float32"))(ids).last_hidden_state
    assert (read_parts(target).head(last) - expected.logits).norm() < 0.05 * expected.logits.norm()
    first = Reference(target, 1).passes(ids[0].numpy(), 20)[0][1]
    assert (first - expected.hidden_states[1][0]).norm() < 0.05 * first.norm()
