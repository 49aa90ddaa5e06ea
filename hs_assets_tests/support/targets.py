import os

from huggingface_hub import snapshot_download
from transformers import AutoConfig

from hs_assets.store.specs import StateSpec
from hs_assets.target.pin import Pin, Target


def pinned(model):
    """A folder or a hub id."""
    commit = None if os.path.isdir(model) else os.path.basename(snapshot_download(model, allow_patterns="config.json"))
    config = AutoConfig.from_pretrained(model).get_text_config()
    sizes = {"num_layers": config.num_hidden_layers, "hidden_size": config.hidden_size}
    return Target(str(model), False, Pin(commit=commit, tokenizer="", weights="", **sizes))


def spec_of(target, layers, dtype="float32"):
    sizes = {"num_layers": target.pin.num_layers, "hidden_size": target.pin.hidden_size}
    return StateSpec(tokens="", weights="", dtype=dtype, layers=layers, codec="int8", **sizes)


def relative_error(states, expected):
    """Of the worst token in the worst layer."""
    return float(((states.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
