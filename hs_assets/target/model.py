"""Loads the whole target in transformers, and refuses it if it would not compute what a server does."""

from functools import partial
from typing import Any

import torch
from transformers import (
    AutoConfig,
    PreTrainedModel,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from hs_assets.target.loading import SAFE_LOADING, auto_class, require_all_weights
from hs_assets.target.pin import Target
from hs_assets.utils.device import default_device, fast_dtype
from hs_assets.utils.errors import UserError

WORKING_BYTES = 6 << 30  # of each GPU, kept free of weights


def model_without_weights(target: Target, config: Any) -> Any:
    """Return the target's model on the meta device. Code that the target ships is that of its pinned commit."""
    auto = auto_class(config)
    shipped = getattr(config, "auto_map", {}).get(auto.__name__)
    if target.trust_remote_code and shipped:  # `from_config` would take the code from the main branch
        model, commit = target.loadable(with_weights=False)
        build: Any = get_class_from_dynamic_module(shipped, model, revision=commit)
    else:
        build = partial(auto.from_config, trust_remote_code=False)
    with torch.device("meta"):
        return build(config)


def decoder_of(model: Any) -> Any:
    """Return the text model without its head and towers, which is the innermost that holds the token embedding."""
    embedding = model.get_input_embeddings()
    models = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    return [part for part in models if any(module is embedding for module in part.modules())][-1]


@torch.no_grad()
def as_served(model: Any) -> Any:
    """Set the model up to compute what a server does, whether it is called whole or by its parts, and return it."""
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):  # the default implementation ignores the cap
        model.set_attn_implementation("eager")
    if getattr(config, "output_router_logits", False):  # left on by fine-tuning, for a loss that fails outside it
        config.output_router_logits = False
    if getattr(model, "hf_quantizer", None):  # compressed-tensors unpacks itself when the whole model is first called
        model(input_ids=torch.ones(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    return model


def load_model(target: Target, dtype: Any = "auto") -> Any:
    """Return the target's model, on one device if it fits there, and else over as many visible GPUs as it needs."""
    device = default_device()
    config = target.load(AutoConfig)
    if dtype == "auto" and device.type == "cpu":
        dtype = fast_dtype(device)
    room = _room()
    placement: dict[str, Any] = {"device_map": device}
    if len(room) > 1:
        placement = {"device_map": "sequential", "max_memory": room}
    model, report = target.load(auto_class(config), dtype=dtype, **SAFE_LOADING, **placement)
    name = f"{target.model} ({config.model_type})"
    if len(room) > 1 and "disk" in getattr(model, "hf_device_map", {}).values():
        raise UserError(f"{name} does not fit the {len(room)} GPUs here. Raise cluster.gpus.states, or quantize it.")
    require_all_weights(name, model, report)
    if not _is_causal(decoder_of(as_served(model))):
        raise UserError(f"{name} lets a token see the ones after it. A target must generate from left to right.")
    return model


def _room() -> dict[int, int]:
    """Return the bytes that weights may take on each GPU."""
    return {gpu: max(0, torch.cuda.mem_get_info(gpu)[0] - WORKING_BYTES) for gpu in range(torch.cuda.device_count())}


@torch.no_grad()
def _is_causal(decoder: Any) -> bool:
    """Return whether the states of the first eight tokens stay the same when later tokens change."""
    ids = torch.arange(3, 19, device=decoder.device)[None]
    first, second = (
        decoder(input_ids=torch.where(ids > 10, ids + shift, ids), use_cache=False)[0][0, :8].float()
        for shift in (0, 9)
    )
    # Other tokens may change the order in which an expert sums, and so the rounding.
    bound = 1e-3 if decoder.dtype == torch.float32 else 0.05
    return not ((first - second).norm(dim=-1) / first.norm(dim=-1)).median() > bound
