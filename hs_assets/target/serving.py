"""How vLLM and SGLang are told of a target that is an adapter: they load its base, and the adapter beside it."""

import json
from typing import Any

from hs_assets.target.files import is_url
from hs_assets.target.pin import Target

VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank may be


def adapter_problem(target: Target) -> str | None:
    """Return a clause that says why no server can load the target as an adapter, or None if it can or is none."""
    adapter = target.pin.adapter
    if not adapter:
        return None
    if adapter.unservable or adapter.rank > VLLM_RANKS[-1]:
        key = adapter.unservable or "r"
        return f"servers cannot load an adapter with this `{key}`: merge it into its base, and serve that"
    if is_url(target.model):
        return "servers load no adapter from a bucket: copy it to a folder, and name that in target.model"
    return None


def vllm_adapter_options(target: Target) -> dict[str, Any]:
    """Return vLLM's options for the target's adapter, if it has one. Requests name it as `target.model` does."""
    adapter = target.pin.adapter
    if not adapter:
        return {}
    return {
        "tokenizer": target.model if adapter.has_tokenizer else None,
        "tokenizer_revision": target.pin.commit if adapter.has_tokenizer else None,
        "enable_lora": True,
        "max_lora_rank": next(rank for rank in VLLM_RANKS if rank >= adapter.rank),
        # vLLM 0.33 would otherwise wrap the embedding too, and crash in the draft that shares it.
        "lora_target_modules": adapter.modules,
        "lora_modules": json.dumps({"name": target.model, "path": target.model}),
    }


def sglang_adapter_options(target: Target) -> dict[str, Any]:
    """Return SGLang's options for the target's adapter, if it has one."""
    adapter = target.pin.adapter
    if not adapter:
        return {}
    tokenizer = target.model if adapter.has_tokenizer else None
    return {"tokenizer_path": tokenizer, "enable_lora": True, "lora_paths": target.model}
