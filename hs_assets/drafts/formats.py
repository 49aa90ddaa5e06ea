"""Reads the keys that the configs of published drafts have in common, as vLLM 0.36 reads them."""

import copy
from collections.abc import Mapping
from typing import Any

from hs_assets.drafts.base import Config
from hs_assets.target.weights import TargetParts
from hs_assets.utils.errors import UserError, first_line

# Under this key, `Draft.read_config` returns what must be set in the folder's config before vLLM reads it correctly.
FIXES = "fixes for vllm"
SECTIONS = ("eagle_config", "dflash_config", "rope_scaling", "rope_parameters")
ROPE_TYPES = ("default", "mrope", "linear", "llama3", "yarn")
# Keys that change what vLLM computes, each with the only value besides null that is implemented here.
NEUTRAL_VALUES: Config = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "logit_scale": 1,
    "attention_bias": False,
    "qkv_bias": False,
    "mlp_bias": False,
    "bias": False,
    "kv_lora_rank": None,
    "dual_chunk_attention_config": None,
    "quantization_config": None,
}


def declared_type(config: Config) -> str:
    """Return the config's speculators model type, or else its first architecture."""
    names = config.get("speculators_model_type") or config.get("architectures")
    return str(names[0] if isinstance(names, list) and names else names)


def is_speculators(config: Config) -> bool:
    """Return whether the config is in speculators' format, which nests the keys of the decoder layers."""
    return isinstance(config.get("transformer_layer_config"), dict)


def from_speculators(config: Config, outer_keys: tuple[str, ...]) -> Config:
    """Return the nested keys, and of the outer ones those that are named. vLLM ignores the others."""
    wanted = ("draft_vocab_size", "target_hidden_size", *outer_keys)
    flat = config["transformer_layer_config"] | {key: config[key] for key in wanted if config.get(key) is not None}
    if flat.get("sliding_window"):  # without this, a flat Qwen3 config has no window
        flat["use_sliding_window"] = True
    return flat


def served_layers(config: Config) -> list[int]:
    """Return the target's layers that the config makes vLLM capture, counted as in a recipe, or [] if it names none."""
    dflash = config.get("dflash_config") or {}
    eagle = config.get("eagle_config") or {}
    places = (  # in vLLM's order, each with the number that it gives to the output of the first layer
        (config.get("eagle_aux_hidden_state_layer_ids"), 1),
        (dflash.get("target_layer_ids"), 0),
        (config.get("dspark_target_layer_ids"), 0),
        (config.get("target_layer_ids"), 0),
        (dflash.get("layer_ids"), 1),
        (eagle.get("layer_ids"), 1),
    )
    return next(([index - first for index in indices] for indices, first in places if indices), [])


def require_implemented(keys: Config, neutral_values: Mapping[str, Any], name: str) -> None:
    """Raise `UserError` if one of the keys, or of those in their sections, has another value than its neutral one."""
    for section in (keys, *(keys.get(section) or {} for section in SECTIONS)):
        for key, neutral in neutral_values.items():
            if section.get(key) not in (None, neutral):
                raise UserError(f"{name} sets {key}, which cannot be trained or scored. Choose another draft.")


def require_compatible(config: Config, layers: list[int], target: TargetParts, name: str) -> None:
    """Raise `UserError` if the draft is unsupported or made for another target. `layers` count as in a recipe."""
    require_implemented(config, NEUTRAL_VALUES, name)
    if (rope_type := _rope_type(config)) not in ROPE_TYPES:
        raise UserError(f"{name} sets rope_type {rope_type}, which cannot be trained or scored. Choose another draft.")
    depth = target.config.num_hidden_layers
    target_width = target.embedding.shape[1]
    width = config.get("target_hidden_size") or config.get("hidden_size")
    if width != target_width or not all(0 <= layer < depth for layer in layers):
        raise UserError(
            f"{name} was made for another target: it takes layers {layers} of width {width}, "
            f"and this one has {depth} of width {target_width}."
        )


def layer_config(config_class: Any, config: Config) -> Any:
    """Return the config of a draft's decoder layers as an object of a transformers class, with its defaults."""
    keys = copy.deepcopy({key: value for key, value in config.items() if key != "layer_types"})
    if _rope_type(config) == "mrope":  # on text, all three of its positions are the same
        rope = keys.pop("rope_scaling", None) or keys["rope_parameters"]
        keys["rope_parameters"] = {"rope_type": "default"} | {key: rope[key] for key in {"rope_theta"} & set(rope)}
    try:
        return config_class(**keys)
    except Exception as error:  # transformers raises errors of several types for a bad value
        raise UserError(f"The draft's config.json does not describe decoder layers: {first_line(error)}") from None


def _rope_type(config: Config) -> str:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return rope.get("rope_type") or rope.get("type") or "default"
