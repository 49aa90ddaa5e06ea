"""Attention over packed conversations, registered as an attention implementation of transformers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from hs_assets.utils.device import has_flash_attention

PACKED = "hs_assets_packed"
PROBE = "hs_assets_probe"  # only records how the model calls its attention


def enable_packing(model: Any, num_layers: int) -> bool:
    """Switch a model to packed attention if that gives the same states as running each conversation alone.

    Return whether it did. It does not if anything but plain attention carries information between tokens, or if a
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
    original = config._attn_implementation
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
    model.set_attn_implementation(PACKED if plain else original)
    return plain


def _probe(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    options.get("hs_calls", []).append({**options, "mask": attention_mask})
    return query.new_zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[3]), None


def _packed(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window = options.get("sliding_window") or 0
    return _attend(query, key, value, *options["hs_layout"], scale, window)[None], None


@torch.library.custom_op("hs_assets::packed_attention", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sources: Tensor,
    bounds: Tensor,
    host_bounds: Tensor,
    blocks: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """Return the attention output. The arguments are three tensors of [rows, heads, size], then a PackedLayout.

    It is a custom op, which the compiler does not look into, so that lengths never reach the compiler's guards.
    """
    if len(sources) > len(key):
        key, value = key.index_select(0, sources), value.index_select(0, sources)
    queries, keys = host_bounds.diff(dim=0).T.tolist()
    size = query.shape[-1]
    windowed = 0 < window < max(keys)
    if not (has_flash_attention(query.device, query.dtype) and size == value.shape[-1] <= 256):
        samples = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
        return torch.cat([reference_attention(*sample, scale, window) for sample in samples]).contiguous()
    if torch.cuda.get_device_capability(query.device)[0] == 9 and size in (64, 128) and not windowed:
        from hs_assets.engines.torch import hopper_attention

        with torch.cuda.device(query.device):
            return hopper_attention.attend(query, key, value, bounds.to(query.device), blocks.to(query.device), scale)
    limits = {"window_size_left": window - 1, "window_size_right": 0} if windowed else {}
    starts = bounds.to(query.device).T.contiguous()
    # The public `torch.nn.attention.varlen.varlen_attn` takes grouped heads in torch 2.13 (`enable_gqa`), but earlier
    # releases lack that argument, and we support 2.11. Use it once the oldest supported torch is known to have it.
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *starts, max(queries), max(keys), 0.0, True, False, scale=scale, **limits
    )[0].contiguous()


def reference_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
    """Return the attention output of one sample, whose last query is at its last key. CPUs use this path too."""
    mask = None
    skipped = len(key) - len(query)
    if skipped or 0 < window < len(key):
        mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril(skipped)
        if window:
            mask = mask.triu(skipped + 1 - window)
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


@_attend.register_fake
def _attend_shape(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


AttentionInterface.register(PACKED, _packed)
AttentionInterface.register(PROBE, _probe)
