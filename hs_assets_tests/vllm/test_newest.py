"""The newest vLLM, which has only Model Runner V2, run in a process of its own.

Triton's interpreter runs the runner's kernels on the CPU. The compiled kernels are the older release's, which serve
for plain attention.
"""

import ast
import importlib
import inspect
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import transformers

from hs_assets.drafts.checkpoint_io import new_draft
from hs_assets.engines.vllm.connector import StatesConnector, StatesWorkerMetadata
from hs_assets.recipe.draft import DraftSettings
from hs_assets.recipe.methods import METHODS
from hs_assets.target.weights import read_parts
from hs_assets_tests.support.newest_vllm import NEWEST, ON_NEWEST
from hs_assets_tests.support.targets import pinned
from hs_assets_tests.support.tiny import ROOT, VOCABULARY

OLDER = Path(sysconfig.get_path("platlib"))
USERS = [file for file in (ROOT / "hs_assets").rglob("*.py") if re.search(r"\bvllm[._]|_vllm\(", file.read_text())]
FIELDS = {ast.Attribute: "attr", ast.keyword: "arg", ast.Constant: "value"}
TARGETS_KEYS = {"rope_scaling", "dual_chunk_attention_config"}  # read from a target's config, never given to vLLM
RUNNER_V1_NAMES = {"expand_batch_to_tokens"}
OTHER_NAMES = {"add_row", "_overrides"}  # our own, which the older vLLM happens to use too
SGLANGS_KEYS = {"num_target_layers"}
RUNS = {
    "names and capture": [
        "test_newest.py",
        "test_capture.py",
        "test_support.py",
        "test_targets.py::test_a_target_with_sliding_and_full_attention",
        "test_targets.py::test_asynchronous_scheduling_as_on_a_gpu",
        "test_targets.py::test_dropping_the_engine_frees_the_model_and_the_cache",
    ],
    "a served draft": [
        "test_evaluation.py::test_vllms_counters_equal_the_prediction_where_much_is_accepted[True]",
        "test_evaluation.py::test_one_start_serves_samples_and_times_every_length",
        "test_blocks.py::test_vllms_counters_equal_the_prediction[dspark]",
    ],
    "candidates": [
        f"test_blocks.py::test_vllms_counters_equal_the_prediction[{case}]" for case in ("dflash2", "dspine", "window")
    ],
    "published drafts": ["test_published.py"],
    "MTP heads": ["test_mtp.py::test_heads_that_need_the_newest_release"],
}


def source(folder, pattern="**/*.py"):
    return "\n".join(file.read_text() for file in (folder / "vllm").glob(pattern))


def words(text):
    return set(re.findall(r"\w+", text))


def nodes():
    return [node for file in USERS for node in ast.walk(ast.parse(file.read_text()))]


if not ON_NEWEST:

    @pytest.mark.parametrize("run", RUNS)
    def test_on_the_newest_release(run):
        assert (NEWEST / "vllm").is_dir(), "run scripts/test-vllm"
        # Without a device in sight, vLLM takes Triton as it finds it.
        settings = {"PYTHONPATH": f"{NEWEST}{os.pathsep}{ROOT}", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        tests = [f"{Path(__file__).parent}/{name}" for name in RUNS[run]]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *tests]
        status = subprocess.run(command, cwd=ROOT, env=os.environ | settings).returncode
        assert status == 0

    def test_every_name_that_we_share_with_vllm_is_in_the_newest_source():
        """Attributes, arguments, and keys and variables written as strings, on paths that no test runs too."""
        ours = set()
        for node in nodes():
            name = getattr(node, FIELDS[type(node)]) if type(node) in FIELDS else None
            if isinstance(name, str) and name.isidentifier():
                ours.add(name)
        newest = source(NEWEST)
        shared = ours & words(source(OLDER)) - TARGETS_KEYS - RUNNER_V1_NAMES - OTHER_NAMES
        assert {"kv_connector_worker_meta", "per_step_accepted", "VLLM_NO_USAGE_STATS"} <= shared
        assert shared - words(newest) == set()

    @pytest.mark.parametrize("method", sorted(set(METHODS) - {"mtp"}))  # vLLM renames that one's class
    def test_the_newest_source_reads_every_key_and_tensor_of_an_exported_draft(target, method):
        draft = new_draft(
            read_parts(pinned(target)), DraftSettings(type=method), [1, 3, 4], torch.arange(VOCABULARY - 9)
        )
        (architecture,) = draft.config["architectures"]
        registry = source(NEWEST, "model_executor/models/registry.py")
        module = re.search(rf'"{architecture}": \(\s*"(\w+)"', registry)[1]
        readers = [f"model_executor/models/{name}.py" for name in (module, draft.config["model_type"])]
        readers += ["model_executor/models/qwen3_dflash.py"] * (method != "eagle3")  # the base class
        readers += ["v1/worker/gpu/spec_decode/**/*.py", "transformers_utils/config.py", "config/speculative.py"]
        known = words("\n".join(source(NEWEST, reader) for reader in readers))
        standard = set(transformers.AutoConfig.for_model(draft.config["model_type"]).to_dict())
        assert set(draft.config) - standard - SGLANGS_KEYS - known == set()
        assert {part for name in draft.export() for part in name.split(".")} - known == set()


def test_every_import_from_vllm_resolves():
    imports = [node for node in nodes() if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm"]
    assert len(imports) > 3
    for node in imports:
        module = importlib.import_module(node.module)
        assert [alias.name for alias in node.names if not hasattr(module, alias.name)] == []


@pytest.mark.parametrize("ours", [StatesConnector, StatesWorkerMetadata])
def test_every_hook_of_the_connector_is_one_that_vllm_has(ours):
    assert not inspect.isabstract(ours)
    for name in (name for name in vars(ours) if not name.startswith("_")):
        (base,) = [base for base in ours.__bases__ if hasattr(base, name)]
        our_names, their_names = (list(inspect.signature(getattr(kind, name)).parameters) for kind in (ours, base))
        assert our_names == their_names, name
