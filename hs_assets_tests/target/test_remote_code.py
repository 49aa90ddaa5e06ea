"""The code that a target ships runs only if the recipe trusts it, and comes from the pinned commit."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hs_assets.target.pin import Pin, Target
from hs_assets.utils.errors import UserError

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


def untrusted(target, folder, config, tokenizer_config=None):
    """Return a copy of the target with these keys added to its config files."""
    shutil.copytree(target, folder)
    for name, keys in (("config.json", config), ("tokenizer_config.json", tokenizer_config or {})):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | keys))
    return Target(str(folder), False, Pin(commit=None, tokenizer="", weights="", num_layers=8, hidden_size=64))


SHIPPED = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
SHIPPED_TOKENIZER = {"tokenizer_class": "Shipped", "auto_map": {"AutoTokenizer": ["code.Shipped", None]}}


@pytest.mark.parametrize(
    ("auto_class", "config", "tokenizer_config"),
    [
        (AutoConfig, {"model_type": "shipped", "auto_map": SHIPPED}, None),
        (AutoModelForCausalLM, {"model_type": "vit", "auto_map": SHIPPED}, None),  # a known config, with no such model
        (AutoTokenizer, {"model_type": "vit"}, SHIPPED_TOKENIZER),
        (AutoTokenizer, {"model_type": "vit"}, SHIPPED_TOKENIZER | {"auto_map": ["code.Shipped", None]}),
    ],
)
def test_code_that_is_needed_and_not_trusted_is_refused(target, tmp_path, auto_class, config, tokenizer_config):
    shipping = untrusted(target, tmp_path / "model", config, tokenizer_config)
    with pytest.raises(ValueError, match="trust_remote_code"):  # transformers agrees
        auto_class.from_pretrained(shipping.model, trust_remote_code=False)
    with pytest.raises(UserError, match=r"runs code of its own.*target\.trust_remote_code: true"):
        shipping.load(auto_class)


@pytest.mark.parametrize("auto_class", [AutoConfig, AutoModelForCausalLM, AutoTokenizer])
def test_code_that_transformers_can_replace_needs_no_trust(target, tmp_path, auto_class):
    tokenizer_config = {"auto_map": SHIPPED_TOKENIZER["auto_map"]}
    loaded = untrusted(target, tmp_path / "model", {"auto_map": SHIPPED}, tokenizer_config).load(auto_class)
    assert type(loaded).__module__.startswith("transformers.")


def test_another_error_that_quotes_the_option_is_not_taken_for_remote_code(target, tmp_path):
    damaged = untrusted(target, tmp_path / "trust_remote_code", {})
    (tmp_path / "trust_remote_code/config.json").write_text("{")
    with pytest.raises(UserError, match="transformers cannot load"):
        damaged.load(AutoConfig)
