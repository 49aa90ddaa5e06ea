"""Reads the config of a block draft, in the formats of the methods' authors and of speculators."""

from typing import Any

from hs_assets.drafts.base import Config
from hs_assets.drafts.formats import (
    FIXES,
    declared_type,
    from_speculators,
    is_speculators,
    require_compatible,
    require_implemented,
    served_layers,
)
from hs_assets.target.weights import TargetParts
from hs_assets.utils.errors import UserError

ARCHITECTURES = {
    "dflash": "DFlashDraftModel",
    "dspark": "Qwen3DSparkModel",
    "dflash2": "DFlash2DraftModel",
    "dspine": "DSpineDraftModel",
}
# The method of each name that a config may give: speculators' type, or an architecture.
METHOD_NAMED = {name: method for method, architecture in ARCHITECTURES.items() for name in (method, architecture)}
METHOD_NAMED["DSparkDraftModel"] = "dspark"
# The keys of `dflash_config` without which vLLM cannot load a method's draft.
REQUIRED_KEYS = {
    "dflash2": ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    "dspine": ("transfer_dim", "message_dim", "transition_top_k"),
}
OPTIONAL_KEYS = ("causal", "swa_window_size", "transfer_space_eps")
# vLLM reads these only from the top of the config.
DSPARK_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")
NEUTRAL_VALUES: Config = {
    "use_aux_hidden_state": True,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
}
NEUTRAL_VALUES_BY_METHOD: dict[str, Config] = {
    "dspark": {"markov_head_type": "vanilla", "dspark_draft_topk": None},
    "dflash2": {"input_embedding_scale": 1, "output_multiplier": 1, "final_logit_softcapping": 0, "no_rope_layers": []},
    "dspine": {"selected_prefix_code_bridge": None, "sample_from_anchor": False},
}


def read_block_config(method: str, config: Config, target: TargetParts, name: str) -> Config | None:
    """Return the config in the form that a new draft has, or None if it is not a draft of this method."""
    declared = METHOD_NAMED.get(declared_type(config))
    if not declared:
        return None
    if is_speculators(config):
        config = _from_speculators(declared, config)
    section = dict(config.get("dflash_config") or {})
    fixes = _dspark_fixes(config, section) if declared == "dspark" else {}
    config = config | fixes
    is_plain_dflash = declared == "dspark" and not config.get("markov_rank")
    if method != ("dflash" if is_plain_dflash else declared):
        return None
    from_anchor = (config | section).get("sample_from_anchor", declared == "dspark")
    if is_plain_dflash:
        fixes |= {"architectures": [ARCHITECTURES[method]], "sample_from_anchor": from_anchor}

    require_implemented(config, NEUTRAL_VALUES | NEUTRAL_VALUES_BY_METHOD.get(method, {}), name)
    layers = served_layers(config)
    mask_token: Any = (config | section).get("mask_token_id")
    has_mask_token = isinstance(mask_token, int) and 0 <= mask_token < len(target.embedding)
    if not layers or layers != sorted(layers) or not has_mask_token:
        raise UserError(f"{name} needs ascending target_layer_ids and a mask_token_id of this target in its config.")
    require_compatible(config, layers, target, name)
    required = REQUIRED_KEYS.get(method, ())
    if missing := [key for key in required if key not in section]:
        raise UserError(f"{name} lacks dflash_config.{missing[0]}, without which vLLM cannot load it.")
    if required and (config.get("draft_vocab_size") or len(target.embedding)) != len(target.embedding):
        raise UserError(f"{name} sets draft_vocab_size, but vLLM serves {method} only with the full vocabulary.")

    if section.get("use_swa") and "sliding_attention" not in (config.get("layer_types") or ()):
        config["layer_types"] = ["sliding_attention"] * config["num_hidden_layers"]
        section.setdefault("causal", False)
    if config.get("sliding_window"):
        section.setdefault("swa_window_size", config["sliding_window"])
    normalized = block_keys(method, layers, mask_token, from_anchor)
    normalized["dflash_config"] |= {key: section[key] for key in (*required, *OPTIONAL_KEYS) if key in section}
    block_size = section.get("block_size") or config.get("block_size")
    return config | normalized | {"architectures": [ARCHITECTURES[method]], "block_size": block_size, FIXES: fixes}


def block_keys(method: str, layers: list[int], mask_token: int, from_anchor: bool) -> Config:
    """Return the config keys that say what a block reads, and whether its anchor's slot drafts a token.

    For DSpark they are given twice: vLLM's model reads them from `dflash_config`, and its speculator from the top.
    """
    keys = {"mask_token_id": mask_token, "target_layer_ids": layers, "sample_from_anchor": from_anchor}
    return {"dflash_config": keys} | (keys if method == "dspark" else {})


def attention_pattern(config: Config, layer: int) -> tuple[int | None, bool]:
    """Return a layer's sliding window, if it has one, and whether its attention within a block is causal."""
    section = config["dflash_config"]
    layer_types = config.get("layer_types") or []
    sliding = layer < len(layer_types) and layer_types[layer] == "sliding_attention"
    window = section.get("swa_window_size") if sliding else None
    causal = next(value for value in (config.get("is_causal"), section.get("causal"), sliding) if value is not None)
    return window, bool(causal)


def _dspark_fixes(config: Config, section: Config) -> Config:
    """Return the keys that a DSpark config has in `dflash_config`, but not at the top, where vLLM reads them."""
    at_top = {"sample_from_anchor": True} | config
    keys = (*DSPARK_KEYS, "sample_from_anchor")
    return {key: section[key] for key in keys if key in section and section[key] != at_top.get(key)}


def _from_speculators(method: str, config: Config) -> Config:
    """Return a config in speculators' format as a flat one."""
    outer_keys = ("mask_token_id", "block_size", "sample_from_anchor", "use_aux_hidden_state", *DSPARK_KEYS)
    section_keys = (*REQUIRED_KEYS.get(method, ()), "transfer_space_eps")
    section = {key: config[key] for key in section_keys if config.get(key) is not None}
    section["target_layer_ids"] = [index - 1 for index in config.get("aux_hidden_state_layer_ids") or ()]
    if method != "dspark":
        section["causal"] = method == "dspine" or not config.get("sliding_window_non_causal", True)
    return from_speculators({"sample_from_anchor": False} | config, outer_keys) | {"dflash_config": section}
