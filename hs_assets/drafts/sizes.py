"""Chooses the sizes of a new draft's decoder layer from the target's config. Importing this loads no torch."""

import math
from typing import Any

NARROW_HIDDEN_SIZE = 1024  # below it, a draft's time goes on launching kernels, whatever their sizes
# vLLM allows layers with caches of different sizes only if all of them have full attention.
WIDENED_FAMILIES = ("llama", "qwen2", "qwen3")
MAX_KV_HEADS_FACTOR = 3
HEAD_DIM_FACTOR = 2
MAX_HEAD_DIM = 128


def decoder_like(config: Any) -> dict[str, Any]:
    """Return the config keys for a Llama layer that is as close to the target's layers as every server allows.

    The draft gets plain RoPE and is trained with it, so the target's RoPE scaling does not matter.
    """
    if getattr(config, "is_heterogeneous", False):  # as in Gemma 4, where only each layer's config has the sizes
        config = config.per_layer_config[0]
    hidden = config.hidden_size
    intermediate = getattr(config, "intermediate_size", None)
    if not isinstance(intermediate, int) or intermediate < 2 * hidden:  # a small one is that of a single expert
        intermediate = 3 * hidden
    rope = getattr(config, "rope_parameters", None) or {}
    theta = float((rope.get("full_attention") or rope).get("rope_theta", 1e6))
    return {
        "hidden_size": hidden,
        **_attention_like(config),
        "intermediate_size": intermediate,
        "hidden_act": "silu",
        "rms_norm_eps": getattr(config, "rms_norm_eps", None) or 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "rope_theta": theta,
        "max_position_embeddings": getattr(config, "max_position_embeddings", None) or 32768,
        "attention_bias": False,
        "tie_word_embeddings": False,
    }


def _attention_like(config: Any) -> dict[str, int]:
    """Return the config keys for the number and size of the attention heads."""
    target_heads = getattr(config, "num_attention_heads", None) or 8
    divisors = [count for count in range(1, target_heads + 1) if config.hidden_size % count == 0]
    # vLLM splits the heads over the target's GPUs, so their number keeps the target's factors of two.
    heads = max(divisors, key=lambda count: (math.gcd(count, target_heads, 8), count))
    if getattr(config, "kv_lora_rank", None):  # latent attention has a small KV cache, whatever its config counts
        kv_heads = 8
        head_dim = config.hidden_size // heads
    else:
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    next_power_of_two = 1 << (head_dim - 1).bit_length()
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": math.gcd(heads, kv_heads),
        "head_dim": min(MAX_HEAD_DIM, max(32, next_power_of_two)),
    }


def wider_attention(target_config: Any) -> dict[str, int]:
    """Return the config keys that give a narrow target's draft more key-value heads, and heads of twice the size.

    All that a draft knows of the context passes through its values, of which such a target's layer has very few.
    """
    has_windows = "sliding_attention" in (getattr(target_config, "layer_types", None) or ())
    if target_config.model_type not in WIDENED_FAMILIES or has_windows:
        return {}
    if target_config.hidden_size >= NARROW_HIDDEN_SIZE:
        return {}
    sizes = _attention_like(target_config)
    group_size = sizes["num_attention_heads"] // sizes["num_key_value_heads"]
    factor = max(factor for factor in range(1, MAX_KV_HEADS_FACTOR + 1) if group_size % factor == 0)
    return {
        "num_key_value_heads": factor * sizes["num_key_value_heads"],
        "head_dim": min(HEAD_DIM_FACTOR * sizes["head_dim"], MAX_HEAD_DIM),
    }
