"""Reads the config of an EAGLE3 draft, in the formats of EAGLE's authors, speculators, SpecForge and ModelOpt."""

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
from hs_assets.drafts.sglang import EAGLE3_WITH_QK_NORMS, eagle3_layer_list
from hs_assets.target.weights import TargetParts

LLAMA = "LlamaForCausalLMEagle3"
QWEN3 = EAGLE3_WITH_QK_NORMS
# The names that vLLM serves with the same class as LLAMA.
LLAMA_ALIASES = (LLAMA, *(f"Eagle3{family}ForCausalLM" for family in ("Llama", "MiniMaxM2", "Qwen2_5vl", "Qwen3vl")))
NORMS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
LAYER_LIST = "eagle_aux_hidden_state_layer_ids"


def read_eagle3_config(config: Config, target: TargetParts, name: str) -> Config | None:
    """Return the config in the form that a new draft has, or None if it is not an EAGLE3 draft's."""
    architecture = _architecture(config)
    if not architecture:
        return None
    if is_speculators(config):
        defaults = dict.fromkeys(NORMS, False) | {"norm_before_residual": True}
        config = from_speculators(defaults | config, (LAYER_LIST, *NORMS))
    require_implemented(config, {"num_hidden_layers": 1, "is_causal": True}, name)
    layers, fixes = _read_layers(config, target)
    require_compatible(config, layers, target, name)
    norm_before_fc = (config.get("eagle_config") or {}).get("norm_before_fc", config.get("norm_before_fc", False))
    normalized = {"architectures": [architecture], "norm_before_fc": norm_before_fc, FIXES: fixes}
    other_lists = ("target_layer_ids", "dspark_target_layer_ids", "dflash_config")
    config = {key: value for key, value in config.items() if key not in other_lists}
    return config | normalized | layer_keys(layers, target)


def layer_keys(layers: list[int], target: TargetParts) -> Config:
    """Return the config keys that name the target's layers. vLLM and SGLang count them differently."""
    for_sglang = eagle3_layer_list(layers, target.config.model_type)
    return {
        "num_aux_hidden_states": len(layers),
        LAYER_LIST: [layer + 1 for layer in layers],
        "eagle_config": {LAYER_LIST: for_sglang, "use_aux_hidden_state": bool(layers)},
    }


def _architecture(config: Config) -> str | None:
    """Return the architecture under which a draft like this one is exported."""
    declared = declared_type(config)
    if declared == "eagle3" and is_speculators(config):
        return {"llama": LLAMA, "qwen3": QWEN3}.get(config["transformer_layer_config"].get("model_type", "llama"))
    if "draft_vocab_size" in config and "Eagle3" not in declared:  # EAGLE's authors name the plain model
        declared = f"Eagle3{declared}"
    if declared == QWEN3:
        return QWEN3
    return LLAMA if declared in LLAMA_ALIASES else None


def _read_layers(config: Config, target: TargetParts) -> tuple[list[int], Config]:
    """Return the layers that the draft was trained on, and the keys that vLLM needs if it would capture others."""
    section = config.get("eagle_config") or {}
    if not section.get("use_aux_hidden_state", True):
        return [], {}
    if layers := served_layers(config):
        return sorted(layers), {}
    depth = target.config.num_hidden_layers
    default = [1, depth // 2 - 1, depth - 4]
    layers = sorted(section.get(LAYER_LIST) or default)  # SGLang's list, which vLLM ignores
    if eagle3_layer_list(layers, target.config.model_type) != layers:
        layers = [index - 1 for index in layers]
    return layers, {} if layers == sorted(default) else {LAYER_LIST: [layer + 1 for layer in layers]}
