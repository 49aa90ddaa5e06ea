"""Reads and writes the config keys of a draft's sliding window. Importing this loads no torch."""

from typing import Any

SLIDING = "sliding_attention"


def sliding_window(config: dict[str, Any]) -> int | None:
    """Return the number of positions that an EAGLE3 draft's attention sees, or None if it sees all."""
    is_sliding = (config.get("layer_types") or [None])[0] == SLIDING
    if config.get("model_type") == "qwen3" and not config.get("use_sliding_window"):
        return None  # transformers drops the window of such a config before vLLM sees it
    return config.get("sliding_window") if is_sliding else None


def window_keys(config: dict[str, Any], window: int) -> dict[str, Any]:
    """Return the keys that give every layer of a draft's config this window, or no window if it is 0."""
    keys = {
        "layer_types": [SLIDING if window else "full_attention"] * config["num_hidden_layers"],
        "sliding_window": window or None,
        "use_sliding_window": bool(window),
    }
    if section := config.get("dflash_config"):
        # Unless the config says otherwise, vLLM makes a block's attention causal in a sliding layer and in no other.
        was_causal = set(config.get("layer_types") or ()) == {SLIDING}
        keys["dflash_config"] = {"causal": was_causal} | section | {"swa_window_size": window or None}
    return keys
