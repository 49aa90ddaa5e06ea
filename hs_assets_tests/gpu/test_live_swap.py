"""A draft is swapped, under load, in a `vllm serve` that has compiled it and captured its CUDA graphs."""

import os
import time
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hs_assets import api
from hs_assets.engines.vllm.installation import import_vllm, vllm_installed
from hs_assets.engines.vllm.live_swap import SWAPPABLE_FROM
from hs_assets.release import gate
from hs_assets_tests.support import tiny
from hs_assets_tests.support.nights import night, write_recipe
from hs_assets_tests.support.serving import Server, flags, target_of_two_kinds

pytestmark = pytest.mark.skipif(not vllm_installed(), reason="needs vLLM")

# Wide enough for the GPU's kernels.
SIZES = tiny.SIZES | {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.05}
CASES = {"eagle3": transformers.LlamaConfig, "dflash": transformers.Qwen3Config, "dspark": transformers.Qwen3Config}


@pytest.mark.parametrize("method", CASES)
def test_a_swapped_draft_is_accepted_as_after_a_cold_start_and_changes_no_answer(project, tmp_path, method):
    if import_vllm().__version_tuple__[:2] < SWAPPABLE_FROM[method]:
        pytest.skip("needs a newer vLLM")
    project.target = target_of_two_kinds(tmp_path / "target", CASES[method](**SIZES))
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    draft = {"type": method, "epochs": 12, "learning_rate": 0.002}
    if method != "dspark":
        draft["vocab_size"] = 128  # so that the two versions map their vocabularies differently
    write_recipe(project, draft, target={"dtype": dtype}, states={"engine": "torch"}, refresh={"enabled": False})
    for rows in (tiny.sums(0, 48), flags(0, 48)):  # only v0002 knows the flags
        project.data(rows)
        night(project)
    first, second = (load_file(Path(draft["path"], "model.safetensors")) for draft in project.status()["drafts"])
    assert method == "dspark" or not first["d2t"].equal(second["d2t"])
    folder, server, asked = tmp_path / "draft", Server(), flags(200, 202)

    def release(version):
        gate.set_release(project.pipeline(), version)
        api.released("demo", folder)

    api.released("demo", folder)
    an_hour_ago = time.time() - 3600  # so that the server does not load it a second time
    os.utime(folder / ".current", (an_hour_ago, an_hour_ago), follow_symlinks=False)
    with server.serving(project.status()["drafts"][1], folder):
        answers, cold_length = server.measure(asked)
        release("v0001")
        assert server.answers_until("v0001", asked) == {tuple(answers)}
        other_answers, other_length = server.measure(asked)
        release("v0002")
        server.wait_for_version("v0002")
        last_answers, swapped_length = server.measure(asked)
    print(f"{method}: {cold_length:.3f} cold, {other_length:.3f} with v0001, {swapped_length:.3f} swapped back")
    assert answers == other_answers == last_answers
    assert other_length < 0.7 * cold_length
    assert swapped_length == pytest.approx(cold_length, rel=0.02)
