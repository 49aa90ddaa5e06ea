"""Which targets `auto` captures with the torch engine, on a GPU that is only described."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from hs_assets.engines.base import EngineSetup
from hs_assets.engines.suitability import is_plain_and_fits
from hs_assets.utils import device

LONG_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("config", "keys", "gpu_bytes", "expected"),
    [
        ({}, {}, 2**30, True),
        ({"dtype": "float32"}, {"dtype": "bfloat16"}, 2**30, True),
        ({"dtype": "float32"}, {}, 2**30, False),
        ({}, {"engine_args": {"tensor_parallel_size": 2}}, 2**30, False),
        ({"model_type": "qwen3_moe"}, {}, 2**30, False),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, 2**30, False),
        ({"rope_parameters": LONG_ROPE}, {}, 2**30, False),
        ({}, {}, 2**10, False),
    ],
)
def test_only_a_plain_dense_target_that_fits_one_gpu(project, monkeypatch, config, keys, gpu_bytes, expected):
    folder = shutil.copytree(project.target, project.folder / "model")
    written = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(written | {"dtype": "bfloat16"} | config))
    project.recipe(target={"model": "./model"})
    setup = EngineSetup(project.pipeline().target, **{"dtype": "auto", "max_length": 64} | keys)
    assert not is_plain_and_fits(setup)

    monkeypatch.setattr(device, "default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=gpu_bytes))
    assert is_plain_and_fits(setup) is expected
