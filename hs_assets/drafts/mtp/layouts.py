"""The forms in which vLLM serves MTP heads, and which of them suits a target.

vLLM picks its code by the draft's config, but builds most heads from the target's. Importing this loads no torch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hs_assets.recipe.draft import DraftSettings
from hs_assets.utils.errors import UserError

NEWER_VLLM = (0, 36)
PARTS = ("token_norm", "hidden_norm", "fc", "norm")
MIMO_MODEL = "MiMoForCausalLM"
INSTEAD = "Set draft.type: eagle3, which suits more targets."


@dataclass(frozen=True)
class Layout:
    """In a prefix, {head} counts from 0, and {layer} on from the target's layers."""

    layer: str  # the prefix of a head's decoder layer
    around: str  # and of its other parts, which the heads share if it has no number
    parts: tuple[str, ...]  # their names, in the order of PARTS
    count: str = "num_nextn_predict_layers"  # the config's key
    state_first: bool = False  # in the input of `fc`
    blank_start: bool = True  # the token at position 0 is embedded as zeros
    gain_offset: float = 0  # a norm multiplies by this plus its weight
    joined: bool = False  # queries, keys and values have one matrix


MIMO = Layout(
    layer="model.mtp_layers.{head}.",
    around="model.mtp_layers.{head}.",
    parts=("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"),
    state_first=True,
)
DEEPSEEK = Layout("model.layers.{layer}.", "model.layers.{layer}.", ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
DEEPSEEK_PLAIN = replace(DEEPSEEK, joined=True)  # around a Llama layer
QWEN = Layout(
    layer="mtp.layers.{head}.",
    around="mtp.",
    parts=("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
    blank_start=False,
    gain_offset=1,
)
SHIPPING = {  # by model type
    "mimo": MIMO,
    "deepseek_v3": DEEPSEEK,
    "glm4_moe": DEEPSEEK,
    "qwen3_next": QWEN,
    **dict.fromkeys(
        ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), replace(QWEN, count="mtp_num_hidden_layers")
    ),
}
# They hand a head their last state after its norm, and lend it an embedding and a head that do nothing special.
PLAIN = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


@dataclass(frozen=True)
class Plan:
    layout: Layout
    heads: int
    shipped: int  # heads among the target's weights
    config: dict[str, Any]  # of the draft's folder
    layer: dict[str, Any]  # the config from which transformers builds a head's layer
    overrides: dict[str, Any] | None  # of the target's config, when it is served
    depth: int  # the target's layers

    def prefix(self, pattern: str, head: int) -> str:
        return pattern.format(head=head, layer=self.depth + head)


def plan_heads(target: dict[str, Any], tensors: Sequence[str], heads: int | None) -> Plan:
    """For a target with this config.json and tensors of these names. Refuses what vLLM would not serve rightly."""
    kind = "mimo" if target.get("architectures") == [MIMO_MODEL] else target["model_type"]
    text = target.get("text_config") or target
    if kind not in (*SHIPPING, *PLAIN):
        raise UserError(f"MTP heads cannot be trained for a {kind} target. {INSTEAD}")
    if target.get("quantization_config") or text.get("quantization_config"):
        raise UserError(
            "vLLM expects the MTP heads of a quantized target in the target's own format, which cannot be written. "
            f"Use the unquantized model. Or else: {INSTEAD}"
        )
    layout, depth, shipped = SHIPPING.get(kind, MIMO), text["num_hidden_layers"], 0
    while kind in SHIPPING and f"{layout.layer.format(head=shipped, layer=depth + shipped)}{_MARK}" in tensors:
        shipped += 1
    heads = heads or shipped or 1
    if kind in SHIPPING and not shipped and any(".experts." in name for name in tensors):
        raise UserError(f"This {kind} target ships no MTP head, and one with experts is too large to train. {INSTEAD}")
    if heads < shipped:
        raise UserError(f"The target ships {shipped} MTP heads, and vLLM loads them all. Leave draft.heads out.")
    if kind == "mimo" and heads > 1:
        raise UserError("vLLM serves only one MTP head for a MiMo target. Leave draft.heads out.")

    count = {layout.count: heads}
    needed = {"text_config": count} if text is not target else count
    config = {key: value for key, value in target.items() if key not in ("auto_map", "torch_dtype")}
    config |= {"text_config": text | count} if text is not target else count
    if kind == "mimo" or (kind in PLAIN and heads == 1 and _suits_mimo(text)):
        config = {key: config[key] for key in (*_SHAPE, *_ROPE, *count) if key in config}
        config |= {"model_type": "qwen2", "architectures": [MIMO_MODEL]}
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
        layer = config
    elif kind in PLAIN:
        layout, layer = DEEPSEEK_PLAIN, _plain_layer(text)
        config = layer | count | _NO_LATENTS_OR_EXPERTS | {"first_k_dense_replace": depth + heads}
        needed = count | {"n_group": 1, "n_routed_experts": 0}  # vLLM reads them, though the heads have no experts
    else:
        layer = config
    unchanged = shipped == heads == text.get(layout.count, 1 if layout is QWEN else None)
    return Plan(layout, heads, shipped, config, layer, None if unchanged else needed, depth)


def plan_for(target: dict[str, Any], tensors: Sequence[str], settings: DraftSettings) -> Plan:
    plan = plan_heads(target, tensors, settings.heads)
    if plan.heads not in (1, settings.steps):
        raise UserError(
            f"vLLM gives each step its own MTP head, or all of them one, but there are {plan.heads} heads for "
            f"{settings.steps} steps. Set draft.steps: {plan.heads}."
        )
    if settings.vocab_size:
        raise UserError("An MTP head predicts through the target's whole vocabulary. Leave draft.vocab_size out.")
    return plan


def _suits_mimo(config: dict[str, Any]) -> bool:
    """Whether a Qwen2 layer built from the target's config is the same layer in every release and in transformers."""
    size = config["hidden_size"] // config["num_attention_heads"]
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return (
        (config.get("head_dim") or size) == size
        and "intermediate_size" in config
        and (config.get("rope_theta") or rope.get("rope_theta")) is not None  # the families' defaults differ
        and (rope.get("rope_type") or rope.get("type") or "default") in ("default", "linear", "llama3", "yarn")
        and (config.get("partial_rotary_factor") or rope.get("partial_rotary_factor") or 1) == 1
        and not (config.get("sliding_window") and config.get("use_sliding_window", True))
        and not any(config.get(key) for key in ("qk_norm", "dual_chunk_attention_config", "num_experts"))
        and not config.get("num_local_experts")
    )


def _plain_layer(target: dict[str, Any]) -> dict[str, Any]:
    """A Llama layer with its own plain RoPE, whose attention heads divide its width."""
    hidden, wanted = target["hidden_size"], target["num_attention_heads"]
    sizes = [size for size in (128, 64, 32) if hidden % size == 0]
    size = hidden // wanted if hidden // wanted in sizes or not sizes else sizes[0]
    theta = target.get("rope_theta") or (target.get("rope_parameters") or {}).get("rope_theta") or 1e6
    return {key: target[key] for key in _SHAPE if key in target} | {
        "model_type": "llama",
        "num_attention_heads": hidden // size,
        "num_key_value_heads": math.gcd(hidden // size, target.get("num_key_value_heads") or wanted),
        "intermediate_size": max(target.get("intermediate_size", 0), 2 * hidden),
        "rope_parameters": {"rope_type": "default", "rope_theta": float(theta)},
    }


_MARK = "input_layernorm.weight"  # every head has it
_ROPE = ("rope_theta", "rope_scaling", "rope_parameters")
_SHAPE = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "hidden_act", "rms_norm_eps", "max_position_embeddings"),
)
# Without them, vLLM builds DeepSeek's layer as a Llama layer, and from the draft's own config.
_NO_LATENTS_OR_EXPERTS = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank", "n_routed_experts"), 0),
}
