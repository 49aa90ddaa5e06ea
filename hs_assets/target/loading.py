"""Calls transformers' `from_pretrained` safely. Importing this loads neither transformers nor torch."""

from collections.abc import Callable
from typing import Any

from hs_assets.target.remote_code import FindFile, needs_remote_code
from hs_assets.utils.errors import UserError, first_line

# Unless it is told not to, transformers downloads kernels from the hub on a GPU, and runs them.
SAFE_LOADING = {"use_safetensors": True, "use_kernels": False, "output_loading_info": True}


def from_pretrained(
    auto_class: Any, model: str, commit: str | None, trusted: bool, file: FindFile, name: str, **options: Any
) -> Any:
    """Return what the class loads from a folder or a hub id. Messages call the model `name`."""
    if not trusted and needs_remote_code(auto_class, file):
        raise UserError(f"{name} runs code of its own. If you trust it, set target.trust_remote_code: true.")
    try:
        return auto_class.from_pretrained(model, revision=commit, trust_remote_code=trusted, **options)
    except Exception as error:  # damaged files and full GPUs may raise any type
        raise UserError(f"transformers cannot load {name}: {first_line(error)}") from None


def auto_class(config: Any) -> Any:
    """Return the auto class of transformers that loads a model with this config."""
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
    )

    if getattr(config, "quantization_config", None) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText  # the config names unquantized modules by their place in the whole model
    causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    return AutoModelForCausalLM if causal else AutoModelForImageTextToText


def load_on_cpu(load: Callable[..., Any], name: str) -> Any:
    """Return a model on the CPU, in the precision of its files. `load` is the method of its `Target`."""
    from transformers import AutoConfig

    model, report = load(auto_class(load(AutoConfig)), dtype="auto", **SAFE_LOADING)
    require_all_weights(name, model, report)
    return model


def require_all_weights(name: str, model: Any, report: dict[str, Any]) -> None:
    """Raise UserError where transformers only warns: it drops unknown scales, and fills missing weights at random."""
    stems = {key.removesuffix("weight") for key in model.state_dict()}
    if scales := [key for key in report["unexpected_keys"] if key.rpartition("weight_scale")[0] in stems]:
        raise UserError(
            f"{name} is quantized in a way that transformers cannot read: it ignores {min(scales)}. "
            "Set states.engine: vllm, or use the unquantized model."
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{name} lacks {len(missing)} weights, such as {missing[0]}. Download it again.")
