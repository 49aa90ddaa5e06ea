"""Recognizes the targets for which the faster paths are taken by default. Importing this module loads no torch."""

from hs_assets.engines.base import EngineSetup

# Dense families. The torch engine packs and compiles their layers, so it is as fast as vLLM and starts a minute sooner.
FAST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
LARGEST_SHARE = 0.6  # of one GPU, that the weights may take


def is_plain_and_fits(setup: EngineSetup) -> bool:
    """Return whether the target is a plain, unquantized model of a fast family that fits one GPU."""
    import torch
    from transformers import AutoConfig

    from hs_assets.target.weights import stored_bytes
    from hs_assets.utils.device import default_device, has_flash_attention

    if setup.engine_args or setup.target.trust_remote_code or not torch.cuda.is_available():
        return False
    config = setup.target.load(AutoConfig)
    dtype = config.dtype if setup.dtype == "auto" else getattr(torch, setup.dtype)
    if not has_flash_attention(default_device(), dtype or torch.float32):
        return False
    if config.model_type not in FAST_FAMILIES or getattr(config, "quantization_config", None):
        return False
    if config.rope_parameters.get("rope_type") in ("dynamic", "longrope"):  # transformers scales these by each row
        return False
    return stored_bytes(setup.target) <= LARGEST_SHARE * torch.cuda.get_device_properties().total_memory
