"""What a PEFT adapter's config says: its base model, whether it can be merged, and whether a server can load it."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from hs_assets.target.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, file_names, hash_files

# Keys of adapters that are no fixed change of the base's weights, or that make peft import a module that they name.
UNMERGEABLE = ("num_virtual_tokens", "adapter_len", "alora_invocation_tokens", "layer_replication", "megatron_config")
# Keys of LoRA features that vLLM refuses or ignores.
UNSERVABLE = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "use_bdlora", "use_qalora")
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the base's weights
# In a tensor's name: the module that it adapts, and `experts`, which vLLM treats as one module.
MODULE_KINDS = re.compile(r"\b(experts|\w+(?=(?:\.base_layer)*\.lora_))\b")


class Adapter(BaseModel):
    """What a pin records of an adapter."""

    base: str | None  # as the adapter's config names it
    base_revision: str | None
    has_tokenizer: bool
    rank: int  # the highest of any layer
    modules: list[str]  # the kinds of module that it changes, such as q_proj
    unservable: str | None  # the key of its config that keeps a server from loading it beside its base


def read_adapter(folder: Path) -> Adapter:
    """Return the description of the adapter in a folder. A ValueError says what is wrong, after the adapter's name."""
    if file_names(folder, ["model*.safetensors"]):
        raise ValueError(f"holds both a whole model and an {ADAPTER_CONFIG}. Keep them in separate folders.")
    tensors = _tensor_names(folder / ADAPTER_WEIGHTS)
    try:
        config = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
        adapter = Adapter(
            base=config.get("base_model_name_or_path"),
            base_revision=config.get("revision"),
            has_tokenizer=(folder / "tokenizer_config.json").exists(),
            rank=max([config.get("r") or 0, *dict(config.get("rank_pattern") or {}).values()]),
            modules=sorted({kind for name in tensors for kind in MODULE_KINDS.findall(name)}),
            unservable=_unservable_key(config, tensors),
        )
    except (OSError, ValueError, TypeError):
        raise ValueError(f"has a damaged {ADAPTER_CONFIG}. Save the adapter again with `save_pretrained`.") from None
    if key := next((key for key in UNMERGEABLE if config.get(key)), None):
        raise ValueError(f"is an adapter with `{key}`, which cannot be merged into its base. Use a LoRA adapter.")
    return adapter


def hash_adapter(folder: Path) -> str:
    """Return a fingerprint of the change that the adapter in a folder makes to its base."""
    return hash_files(folder, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])


def _tensor_names(file: Path) -> list[str]:
    if not file.exists():
        raise ValueError(f"has no {ADAPTER_WEIGHTS}. Pickled weights are never loaded: save it with `save_pretrained`.")
    try:
        with safe_open(file, "numpy") as tensors:
            return list(tensors.keys())
    except (OSError, SafetensorError):
        raise ValueError(f"has a damaged {ADAPTER_WEIGHTS}. Copy or save it again.") from None


def _unservable_key(config: dict[str, Any], tensors: list[str]) -> str | None:
    unusual = {
        "peft_type": config.get("peft_type") != "LORA",
        "bias": config.get("bias", "none") != "none",
        "init_lora_weights": config.get("init_lora_weights", True) not in PLAIN_INITIALIZATIONS,
        **{key: config.get(key) for key in UNSERVABLE},
        # A server gives the draft the base's embedding and head, so it would not be the draft that was trained.
        "target_modules": any("lora_embedding" in name or ".lm_head." in name for name in tensors),
    }
    return next((key for key in unusual if unusual[key]), None)
