import pytest
import torch

from hs_assets.target.model import load_model
from hs_assets.target.weights import read_parts
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.families import SMALL, TIED, pinned
from hs_assets_tests.support.weights import saved


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("block", [(1000, 64), (1, 64), (1, 16), (128, 32)])
def test_a_head_in_8_bits_is_read_with_its_scales(tmp_path, store, dtype, block):
    def quantize(tensors):
        weight, (rows, columns) = tensors["lm_head.weight"], block
        weight *= torch.arange(1, 1001)[:, None] ** 0.5 * torch.arange(1, 65)  # so that no two blocks are alike
        scale = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 127
        spread = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:1000]
        tensors["lm_head.weight"] = (weight / spread).round().to(dtype)
        tensors["lm_head.weight_scale_inv" if rows == 128 else "lm_head.weight_scale"] = scale.squeeze()
        expected.append(tensors["lm_head.weight"].float() * spread)

    expected = []
    saved(tmp_path, settings=SMALL | {"vocab_size": 1000}, edit=quantize)
    assert torch.equal(read_parts(pinned(tmp_path, store)).head.weight, expected[0].bfloat16())


def test_scales_that_transformers_would_ignore_are_refused(tmp_path, store):
    def quantize(tensors):
        name = "model.layers.0.mlp.up_proj.weight"
        tensors |= {name: (tensors[name] * 100).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(0.01)}

    saved(tmp_path, edit=quantize, quantization_config={"quant_method": "unheard of"})
    with pytest.raises(UserError, match=r"\(llama\) is quantized in a way"):
        load_model(pinned(tmp_path, store))


def test_a_packed_head_is_never_taken_for_a_tied_one(tmp_path, store):
    packed = {"lm_head.qweight": torch.ones(8, 512, dtype=torch.int32)}
    saved(tmp_path, settings=SMALL | TIED, edit=lambda t: t.update(packed), quantization_config={"quant_method": "awq"})
    with pytest.raises(UserError, match="has a packed head"):
        read_parts(pinned(tmp_path, store))


def test_missing_and_damaged_weights_are_refused(tmp_path, store):
    saved(tmp_path, edit=lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(UserError, match=r"lacks 1 weights, such as model\.norm"):
        load_model(pinned(tmp_path, store))
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    for read in (load_model, read_parts):
        with pytest.raises(UserError, match=str(tmp_path)):
            read(pinned(tmp_path, store))


def test_a_model_that_sees_ahead_is_refused_by_name(tmp_path, store):
    saved(tmp_path, "gemma3_text", SMALL | {"use_bidirectional_attention": True})
    with pytest.raises(UserError, match=r"\(gemma3_text\) lets a token see"):
        load_model(pinned(tmp_path, store))


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU turns it back into floats")
def test_a_checkpoint_in_fp8_blocks_loads_with_its_scales(tmp_path, store):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            scale = torch.full([side // 32 for side in tensors[name].shape], 1 / 256)
            tensors |= {name: (tensors[name] * 256).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale}

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    exact = saved(tmp_path, edit=quantize, quantization_config=config).model.layers[0].mlp.up_proj.weight
    loaded = load_model(pinned(tmp_path, store), "float32").model.layers[0].mlp.up_proj.weight
    torch.testing.assert_close(loaded, exact, rtol=0.07, atol=1e-4)
