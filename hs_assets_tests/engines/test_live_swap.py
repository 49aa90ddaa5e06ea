"""Which drafts a running server refuses to swap in. The swap itself is in vllm/test_loop.py and gpu/."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from hs_assets.engines.vllm import live_swap


def delivered(folder, method, offsets, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "release.json").write_text(json.dumps({"method": method}))
    save_file({"d2t": np.array(offsets)} if offsets else {"fc.weight": np.ones(2)}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("method", "before", "after", "config", "obstacle"),
    [
        ("eagle3", [0, 1], [0, 2], {}, None),
        ("eagle3", [0, 1], [0, 1], {"draft_vocab_size": 2}, "its config differs from the served one"),
        ("dspark", None, None, {}, None),
        ("dspark", [0, 1], [0, 1], {}, None),
        ("dspark", [0, 1], [0, 2], {}, "its vocabulary differs from the served one"),
        ("mtp", None, None, {}, "mtp drafts cannot be swapped in vLLM 0.36.0"),
    ],
)
def test_what_vllm_reads_only_at_its_start_must_not_change(
    tmp_path, monkeypatch, method, before, after, config, obstacle
):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.36.0", __version_tuple__=(0, 36, 0)))
    served = live_swap._fixed_parts(delivered(tmp_path / "old", method, before, {}))
    assert live_swap._obstacle(delivered(tmp_path / "new", method, after, config), served) == obstacle
