"""The checkpoint layouts in which vLLM serves MTP heads, and the choice of one for a target.

vLLM picks its code by the draft's config, but builds most heads from the target's. Importing this loads no torch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hs_assets.recipe.draft import DraftSettings
from hs_assets.utils.errors import UserError

PARTS = ("token_norm", "hidden_norm", "fc", "norm")  # our names for the modules around a head's decoder layer
MIMO_ARCHITECTURE = "MiMoForCausalLM"
USE_EAGLE3 = "Set draft.type: eagle3, which suits more targets."

_MARKER_TENSOR = "input_layernorm.weight"  # every head has it
_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_SHAPE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_act",
    "rms_norm_eps",
    "max_position_embeddings",
)
# With no latent attention and no experts, vLLM builds DeepSeek's layer as a Llama layer, from the draft's config.
_DEEPSEEK_AS_LLAMA = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank", "n_routed_experts"), 0),
}


@dataclass(frozen=True)
class HeadLayout:
    """How a family names and computes its heads. In a prefix, {head} counts from 0 and {layer} from the depth."""

    layer_prefix: str  # of a head's decoder layer
    parts_prefix: str  # of its other modules. If it has no number, all heads share them.
    part_names: tuple[str, ...]  # in the order of PARTS
    count_key: str = "num_nextn_predict_layers"  # the config's key for the number of heads
    state_first: bool = False  # the input of `fc` has the hidden state before the token
    zero_first_token: bool = True  # the token at position 0 is embedded as zeros
    gain_offset: float = 0  # a norm multiplies by this plus its weight
    fused_qkv: bool = False  # queries, keys and values have one matrix


MIMO = HeadLayout(
    layer_prefix="model.mtp_layers.{head}.",
    parts_prefix="model.mtp_layers.{head}.",
    part_names=("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"),
    state_first=True,
)
DEEPSEEK = HeadLayout(
    layer_prefix="model.layers.{layer}.",
    parts_prefix="model.layers.{layer}.",
    part_names=("enorm", "hnorm", "eh_proj", "shared_head.norm"),
)
DEEPSEEK_PLAIN = replace(DEEPSEEK, fused_qkv=True)  # DeepSeek's layout around a Llama layer
QWEN = HeadLayout(
    layer_prefix="mtp.layers.{head}.",
    parts_prefix="mtp.",
    part_names=("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
    zero_first_token=False,
    gain_offset=1,
)
QWEN3_5 = replace(QWEN, count_key="mtp_num_hidden_layers")

# The model types that may ship heads, with their layouts.
NATIVE_LAYOUTS = {
    "mimo": MIMO,
    "deepseek_v3": DEEPSEEK,
    "glm4_moe": DEEPSEEK,
    "qwen3_next": QWEN,
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), QWEN3_5),
}
# The model types that ship no heads but can be given one. vLLM hands it their hidden state after the final norm, and
# their embedding and LM head do nothing special.
PLAIN_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


@dataclass(frozen=True)
class HeadPlan:
    """The heads to train for one target, and how they are served."""

    layout: HeadLayout
    heads: int
    shipped: int  # the number of heads among the target's weights
    config: dict[str, Any]  # of the draft's folder
    layer_config: dict[str, Any]  # from which transformers builds a head's decoder layer
    overrides: dict[str, Any] | None  # of the target's config, when it is served
    depth: int  # the number of the target's layers

    def prefix(self, pattern: str, head: int) -> str:
        """Return one of the layout's prefixes, filled in for this head."""
        return pattern.format(head=head, layer=self.depth + head)


def plan_heads(target: dict[str, Any], tensors: Sequence[str], heads: int | None) -> HeadPlan:
    """Return the plan for a target with this config.json and these tensor names.

    Raise `UserError` for anything that vLLM would not serve correctly.
    """
    model_type = "mimo" if target.get("architectures") == [MIMO_ARCHITECTURE] else target["model_type"]
    text = text_config(target)
    _require_supported(model_type, target)
    layout = NATIVE_LAYOUTS.get(model_type, MIMO)
    depth = text["num_hidden_layers"]
    shipped = _count_shipped(layout, depth, tensors) if model_type in NATIVE_LAYOUTS else 0
    heads = heads or shipped or 1
    _require_head_count(model_type, heads, shipped, tensors)

    count = {layout.count_key: heads}
    is_nested = text is not target
    overrides = {"text_config": count} if is_nested else count
    config = {key: value for key, value in target.items() if key not in ("auto_map", "torch_dtype")}
    config |= {"text_config": text | count} if is_nested else count
    if model_type == "mimo" or (model_type in PLAIN_TYPES and heads == 1 and _suits_mimo(text)):
        config = {key: config[key] for key in (*_SHAPE_KEYS, *_ROPE_KEYS, *count) if key in config}
        config |= {"model_type": "qwen2", "architectures": [MIMO_ARCHITECTURE]}
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
        layer_config = config
    elif model_type in PLAIN_TYPES:
        layout = DEEPSEEK_PLAIN
        layer_config = _llama_layer_config(text)
        config = layer_config | count | _DEEPSEEK_AS_LLAMA | {"first_k_dense_replace": depth + heads}
        overrides = count | {"n_group": 1, "n_routed_experts": 0}  # vLLM reads these, though the heads have no experts
    else:
        layer_config = config
    declared = text.get(layout.count_key, 1 if layout is QWEN else None)
    needs_overrides = not (shipped == heads == declared)
    return HeadPlan(layout, heads, shipped, config, layer_config, overrides if needs_overrides else None, depth)


def plan_for(target: dict[str, Any], tensors: Sequence[str], settings: DraftSettings) -> HeadPlan:
    """Return the plan for a recipe's `draft` section. Raise `UserError` if its other keys do not suit the plan."""
    plan = plan_heads(target, tensors, settings.heads)
    if plan.heads not in (1, settings.steps):
        raise UserError(
            f"vLLM uses either one MTP head for each step or one for all steps, but there are {plan.heads} heads for "
            f"{settings.steps} steps. Set draft.steps: {plan.heads}."
        )
    if settings.vocab_size:
        raise UserError("An MTP head uses the target's full vocabulary. Leave draft.vocab_size out.")
    return plan


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the text model's part of a multimodal config, or else the config itself."""
    return config.get("text_config") or config


def _require_supported(model_type: str, target: dict[str, Any]) -> None:
    if model_type not in (*NATIVE_LAYOUTS, *PLAIN_TYPES):
        raise UserError(f"MTP heads cannot be trained for a {model_type} target. {USE_EAGLE3}")
    if target.get("quantization_config") or text_config(target).get("quantization_config"):
        raise UserError(
            "vLLM expects the MTP heads of a quantized target in the same quantized format, which cannot be written. "
            f"Use the unquantized model, or another method. {USE_EAGLE3}"
        )


def _count_shipped(layout: HeadLayout, depth: int, tensors: Sequence[str]) -> int:
    count = 0
    while layout.layer_prefix.format(head=count, layer=depth + count) + _MARKER_TENSOR in tensors:
        count += 1
    return count


def _require_head_count(model_type: str, heads: int, shipped: int, tensors: Sequence[str]) -> None:
    if model_type in NATIVE_LAYOUTS and not shipped and any(".experts." in name for name in tensors):
        raise UserError(
            f"This {model_type} target ships no MTP head, and a new one with experts is too large to train. "
            f"{USE_EAGLE3}"
        )
    if heads < shipped:
        raise UserError(f"The target ships {shipped} MTP heads, and vLLM loads them all. Leave draft.heads out.")
    if model_type == "mimo" and heads > 1:
        raise UserError("vLLM serves only one MTP head for a MiMo target. Leave draft.heads out.")


def _suits_mimo(config: dict[str, Any]) -> bool:
    """Return whether the target's config makes the same Qwen2 layer in every vLLM release and in transformers."""
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return (
        (config.get("head_dim") or head_dim) == head_dim
        and "intermediate_size" in config
        and (config.get("rope_theta") or rope.get("rope_theta")) is not None  # the families' defaults differ
        and (rope.get("rope_type") or rope.get("type") or "default") in ("default", "linear", "llama3", "yarn")
        and (config.get("partial_rotary_factor") or rope.get("partial_rotary_factor") or 1) == 1
        and not (config.get("sliding_window") and config.get("use_sliding_window", True))
        and not any(config.get(key) for key in ("qk_norm", "dual_chunk_attention_config", "num_experts"))
        and not config.get("num_local_experts")
    )


def _llama_layer_config(target: dict[str, Any]) -> dict[str, Any]:
    """Return the config of a Llama layer with plain RoPE, whose attention heads divide the target's hidden size."""
    hidden = target["hidden_size"]
    target_heads = target["num_attention_heads"]
    head_dim = hidden // target_heads
    supported_dims = [size for size in (128, 64, 32) if hidden % size == 0]
    if supported_dims and head_dim not in supported_dims:
        head_dim = supported_dims[0]
    theta = target.get("rope_theta") or (target.get("rope_parameters") or {}).get("rope_theta") or 1e6
    return {key: target[key] for key in _SHAPE_KEYS if key in target} | {
        "model_type": "llama",
        "num_attention_heads": hidden // head_dim,
        "num_key_value_heads": math.gcd(hidden // head_dim, target.get("num_key_value_heads") or target_heads),
        "intermediate_size": max(target.get("intermediate_size", 0), 2 * hidden),
        "rope_parameters": {"rope_type": "default", "rope_theta": float(theta)},
    }
