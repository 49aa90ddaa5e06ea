"""A target's own code comes from its pinned commit, though the hub's main branch has moved on."""

import json
import os
import shutil
import subprocess
import sys

PINNED, MAIN = "a" * 40, "b" * 40
MODEL = """
from pathlib import Path
from transformers import LlamaForCausalLM
from .configuration_shipped import ShippedConfig
Path({marker!r}).touch()
class ShippedModel(LlamaForCausalLM):
    config_class = ShippedConfig
"""
CONFIG = """
from transformers import LlamaConfig
class ShippedConfig(LlamaConfig):
    model_type = "shipped"
"""
SCRIPT = f"""
from hs_assets.target.reference import Reference
from hs_assets.target.pin import Pin, Target
from hs_assets.target.weights import read_parts
target = Target("maker/shipped", True, Pin(commit="{PINNED}", tokenizer="", weights="", num_layers=8, hidden_size=64))
read_parts(target)
Reference(target, 1)
"""


def test_only_the_code_of_the_pinned_commit_runs(target, tmp_path):
    repository = tmp_path / "hub/models--maker--shipped"
    classes = {"AutoConfig": "configuration_shipped.ShippedConfig", "AutoModelForCausalLM": "modeling.ShippedModel"}
    for commit in (PINNED, MAIN):
        folder = shutil.copytree(target, repository / "snapshots" / commit)
        config = json.loads((folder / "config.json").read_text()) | {"model_type": "shipped", "auto_map": classes}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "configuration_shipped.py").write_text(CONFIG)
        (folder / "modeling.py").write_text(MODEL.format(marker=str(tmp_path / f"ran-{commit}")))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(MAIN)
    variables = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=variables, check=True)
    assert [file.name for file in tmp_path.glob("ran-*")] == [f"ran-{PINNED}"]
