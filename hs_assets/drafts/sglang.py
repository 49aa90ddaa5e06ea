"""Describes how SGLang 1.0.1 serves a draft, and where it differs from vLLM. Importing this loads no torch."""

import json
from collections.abc import Collection
from typing import Any

import fsspec

from hs_assets.drafts.sizes import HEAD_DIM_FACTOR, MAX_KV_HEADS_FACTOR, NARROW_HIDDEN_SIZE
from hs_assets.drafts.sliding_window import sliding_window
from hs_assets.recipe.draft import DEFAULT_NORMS
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError

# The methods that SGLang serves. A method that is not listed gets no command for SGLang.
ARCHITECTURES = {"eagle3": "LlamaForCausalLMEagle3", "dflash": "DFlashDraftModel", "dspark": "Qwen3DSparkModel"}
EAGLE3_WITH_QK_NORMS = "Eagle3Qwen3ForCausalLM"
NORMS_ADVICE = f"Set draft.norms: [{', '.join(DEFAULT_NORMS)}], without draft.start, to train one that SGLang serves."
# SGLang runs these families, by the type of their text model, with DeepSeek's code or a copy of it.
DEEPSEEK_TYPES = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe_lite", "glm_moe_dsa")
MEMORY_FRACTION = 0.8  # of a GPU, for the weights and all caches


def eagle3_layer_list(layers: list[int], model_type: str) -> list[int]:
    """Return the list that makes SGLang give an EAGLE3 draft the outputs of these layers of the target.

    SGLang adds 1 to each entry, and captures the inputs of those layers. Its DeepSeek code adds 1 only if the first
    entry is 1. There, any other list holds the sums, in descending order so that it never starts with 1.
    """
    if model_type in DEEPSEEK_TYPES and layers[:1] != [1]:
        return sorted((layer + 1 for layer in layers), reverse=True)
    return layers


def sglang_length_options(method: str, length: int) -> dict[str, int]:
    """Return the options that make SGLang draft `length` tokens at a time, for a method that it serves."""
    verified = length + 1  # SGLang also counts the token before the drafted ones
    options = {
        "eagle3": {
            "speculative_num_steps": length,
            "speculative_eagle_topk": 1,
            "speculative_num_draft_tokens": verified,
        },
        "dflash": {"speculative_num_draft_tokens": verified},
        "dspark": {"speculative_dspark_block_size": length},
    }
    return options[method]


def sglang_memory_options(method: str, target: Target) -> dict[str, float]:
    """Return the options that leave room for the cache of a narrow target's EAGLE3 draft, whose attention is wider.

    SGLang fills the GPU on the assumption that such a draft's layer caches as much as one of the target's.
    """
    if method != "eagle3" or target.pin.hidden_size >= NARROW_HIDDEN_SIZE:
        return {}
    layers = target.pin.num_layers
    assumed_share = (layers + 1) / (layers + MAX_KV_HEADS_FACTOR * HEAD_DIM_FACTOR)
    return {"mem_fraction_static": round(MEMORY_FRACTION * assumed_share, 2)}


def sglang_window_options(method: str, folder: str) -> dict[str, int]:
    """Return the option for an EAGLE3 draft's sliding window, which SGLang does not read from its config."""
    window = sliding_window(_read_config(folder)) if method == "eagle3" else None
    if not window:
        return {}
    return {"speculative_draft_window_size": max(1, window - 1)}  # SGLang does not count the current token


def sglang_problem(method: str, folder: str, target: Target) -> str | None:
    """Return why SGLang would serve the draft in this folder wrongly or not at all, or None if no reason is known."""
    if method not in ARCHITECTURES:
        return f"A draft of type {method} is laid out only for vLLM. For SGLang, set draft.type: eagle3."
    try:
        tensors = _read_tensor_names(folder)
        config = _read_config(folder)
        if config.get("architectures") == [EAGLE3_WITH_QK_NORMS]:
            return f"SGLang has no EAGLE3 layer with norms on its queries and keys. {NORMS_ADVICE}"
        if config.get("architectures") != [ARCHITECTURES[method]] or "transformer_layer_config" in config:
            return "Its folder is in another tool's format, which SGLang does not load."
        if any(name.endswith("embed_tokens.weight") for name in tensors):
            return "It has an embedding of its own, which SGLang replaces with the target's."
        return _eagle3_problem(config, target) if method == "eagle3" else _block_problem(config, tensors, target)
    except (OSError, ValueError, UserError):
        return "Its files or the target's config could not be read, so it was not checked."


def _eagle3_problem(config: dict[str, Any], target: Target) -> str | None:
    if config.get("norm_before_residual"):
        return f"SGLang ignores its norm_before_residual, and would accept far fewer of its tokens. {NORMS_ADVICE}"
    depth = target.pin.num_layers
    default = [1, depth // 2 - 1, depth - 4]  # of both servers
    layers = [index - 1 for index in config.get("eagle_aux_hidden_state_layer_ids") or ()] or default
    if len(layers) == 1:
        return "SGLang skips the input projection of a draft that reads one layer. Name two or more in states.layers."
    listed = (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids") or default
    # The family matters only where the first layer is not 1, and its config may have to be downloaded.
    wanted = layers if layers[0] == 1 else eagle3_layer_list(layers, _model_type(target))
    if listed != wanted:
        return (
            "SGLang would give it other layers of the target than it was trained on. In a copy of its folder, set "
            f"eagle_config.eagle_aux_hidden_state_layer_ids to {wanted} in config.json."
        )
    return _last_layer_problem(layers, target)


def _block_problem(config: dict[str, Any], tensors: Collection[str], target: Target) -> str | None:
    keys = config | (config.get("dflash_config") or {})
    if any(name.endswith("lm_head.weight") for name in tensors):
        return "It has a head of its own, which SGLang replaces with the target's. Leave draft.vocab_size out."
    if config["architectures"] == [ARCHITECTURES["dflash"]] and keys.get("sample_from_anchor"):
        return "It drafts from the anchor's own slot, which SGLang does only for DSpark."
    if keys.get("causal") or "sliding_attention" in (config.get("layer_types") or ()):
        return "It has causal or sliding attention, whose config keys SGLang reads differently from vLLM."
    return _last_layer_problem(keys.get("target_layer_ids") or [], target)


def _last_layer_problem(layers: list[int], target: Target) -> str | None:
    last = target.pin.num_layers - 1
    if last in layers:
        return (
            f"It reads the last layer, which SGLang does not give for most targets. Take {last} out of states.layers."
        )
    return None


def _read_config(folder: str) -> dict[str, Any]:
    files, path = fsspec.url_to_fs(folder)
    return json.loads(files.cat_file(f"{path}/config.json"))


def _read_tensor_names(folder: str) -> list[str]:
    """Return the names of a draft's tensors, without reading the tensors."""
    files, path = fsspec.url_to_fs(folder)
    weights = f"{path}/model.safetensors"
    header_bytes = int.from_bytes(files.cat_file(weights, start=0, end=8), "little")
    header = files.cat_file(weights, start=8, end=8 + min(header_bytes, files.size(weights)))
    return list(json.loads(header))


def _model_type(target: Target) -> str:
    """Return the type of the target's text model."""
    file = target.file("config.json")
    config = json.loads(file.read_bytes()) if file else {}
    return str((config.get("text_config") or config).get("model_type"))
