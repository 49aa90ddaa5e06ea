"""Attention over conversations laid end to end, plugged into transformers' own model classes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from hs_assets.hardware import has_flash_attention

PACKED, PROBE = "hs_assets_packed", "hs_assets_probe"


def enable_packing(model: Any, num_layers: int) -> bool:
    """Switch a model to packed attention, if that computes just what it computes for one conversation.

    It does not when anything but plain attention carries information between tokens, or when a
    token's result depends on the length of the batch.
    """
    config = model.config.get_text_config()
    rope_types = {str(getattr(module, "rope_type", "")) for module in model.modules()}
    if (
        not model.is_backend_compatible()
        or not set(getattr(config, "layer_types", None) or []) <= {"full_attention", "sliding_attention"}
        or any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
        or any("dynamic" in kind or "longrope" in kind for kind in rope_types)
        or getattr(config, "attention_chunk_size", None)
    ):
        return False
    own = config._attn_implementation
    calls: list[dict[str, Any]] = []
    model.set_attn_implementation(PROBE)
    with torch.no_grad():
        model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False, hs_calls=calls)
    windowed = getattr(config, "sliding_window", None) and "sliding_attention" in (
        getattr(config, "layer_types", None) or ["sliding_attention"]
    )
    plain = (
        len(calls) == num_layers
        and all(call.get(extra) is None for call in calls for extra in ("mask", "softcap", "s_aux", "position_bias"))
        and (not windowed or any(call.get("sliding_window") for call in calls))  # else only its mask knows
    )
    model.set_attn_implementation(PACKED if plain else own)
    return plain


def _probe(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    options.get("hs_calls", []).append({**options, "mask": mask})
    return query.new_zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[3]), None


def _packed(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window = options.get("sliding_window") or 0
    return _attend(query, key, value, options["hs_bounds"], options["hs_host_bounds"], scale, window)[None], None


@torch.library.custom_op("hs_assets::packed_attention", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, host_bounds: Tensor, scale: float, window: int
) -> Tensor:
    """[tokens, heads, size] each. Opaque to the compiler, so that lengths never reach its guards."""
    lengths = host_bounds.diff().tolist()
    if has_flash_attention(query.device, query.dtype) and query.shape[-1] == value.shape[-1] <= 256:
        limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        longest = max(lengths)
        return torch.ops.aten._flash_attention_forward(
            query, key, value, bounds, bounds, longest, longest, 0.0, True, False, scale=scale, **limits
        )[0].contiguous()
    outputs = []
    for rows in zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True):
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in rows)
        size = q.shape[2]
        mask = q.new_ones(size, size, dtype=torch.bool).tril().triu(1 - window) if 0 < window < size else None
        output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs).contiguous()


@_attend.register_fake
def _attend_shape(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


AttentionInterface.register(PACKED, _packed)
AttentionInterface.register(PROBE, _probe)
