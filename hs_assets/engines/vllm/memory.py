"""Works out how much of a GPU vLLM gets, from the target's size and the tokens in flight.

Left alone, vLLM profiles the device and fills it with its cache. That suits a large target. For a small one it wastes
the time of the profile, and leaves no room for a trainer or a second run. Importing this loads no torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hs_assets.utils.errors import UserError

GIB = 2**30
WORKING_BYTES = 6 * GIB  # for activations, logits and CUDA graphs
DRAFT_LAYERS = 8  # of cache beside the target's own, for a draft
MIN_CACHE_TOKENS = 2**16
MAX_CACHE_TOKENS = 2**20  # an 8B target that fills an 80 GB GPU has a cache of 400,000 tokens
SMALL_SHARE = 0.5  # of a GPU. A target that needs no more gets a cache of a fixed size
LARGEST_SHARE = 0.95
REPLICAS_SHARE = 0.9  # of a GPU, for all its replicas together
SIZING_ARGUMENTS = ("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override")


@dataclass(frozen=True)
class Workload:
    """What a stage asks of vLLM."""

    tokens: int = MAX_CACHE_TOKENS  # the most that are in flight at once
    state_bytes: int = 0  # cached for each token beside its keys and values
    # A large target gets this share of the GPU, or more if it needs more. None leaves the choice to vLLM.
    usual_share: float | None = None
    replicas: int = 1  # that share the GPU


@dataclass(frozen=True)
class Footprint:
    """The memory that a target takes, over all its GPUs."""

    weight_bytes: int
    token_bytes: int  # of one token's keys and values
    longest: int  # the length of the longest sequence
    plain: bool  # every layer has full attention, so that the size of the cache can be worked out


def footprint_of(config: Any, stored_bytes: int, longest: int) -> Footprint:
    """Return the footprint of a target, from vLLM's ModelConfig and the size of its weights' files."""
    value_bytes = config.dtype.itemsize
    layer_bytes = 2 * config.get_total_num_kv_heads() * config.get_head_size() * value_bytes
    kinds = set(getattr(config.hf_text_config, "layer_types", None) or ["full_attention"])
    windowed = config.get_sliding_window() or config.attention_chunk_size
    return Footprint(
        weight_bytes=stored_bytes * max(1, value_bytes // 2),  # float32 doubles a bfloat16 checkpoint
        token_bytes=layer_bytes * (config.get_total_num_hidden_layers() + DRAFT_LAYERS),
        longest=longest,
        plain=kinds == {"full_attention"} and not (windowed or config.is_hybrid or config.is_multimodal_model),
    )


def memory_arguments(
    footprint: Footprint, workload: Workload, gpu_bytes: int, engine_args: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments that size vLLM's memory. There are none where the recipe's `engine_args` size it."""
    if any(name in engine_args for name in SIZING_ARGUMENTS):
        return {}
    gpus = engine_args.get("tensor_parallel_size", 1) * engine_args.get("pipeline_parallel_size", 1)
    tokens = max(MIN_CACHE_TOKENS, 2 * footprint.longest, min(workload.tokens, MAX_CACHE_TOKENS))
    cache_bytes = tokens * (footprint.token_bytes + workload.state_bytes)
    other_bytes = footprint.weight_bytes // gpus + WORKING_BYTES
    if workload.replicas > 1:
        cache_bytes = min(cache_bytes, _replica_cache_bytes(footprint, workload.replicas, gpu_bytes, other_bytes))
    share = (other_bytes + cache_bytes) / gpu_bytes
    if workload.replicas > 1 or (share <= SMALL_SHARE and footprint.plain and gpus == 1):
        # With a fixed cache vLLM profiles nothing, and only checks that this share is free.
        return {"kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": round(share, 3)}
    if workload.usual_share is None:
        return {}
    return {"gpu_memory_utilization": round(min(max(share, workload.usual_share), LARGEST_SHARE), 3)}


def _replica_cache_bytes(footprint: Footprint, replicas: int, gpu_bytes: int, other_bytes: int) -> int:
    """Return the most cache that each replica can have. Raises UserError if two long sequences would not fit in it."""
    room = int(REPLICAS_SHARE * gpu_bytes / replicas) - other_bytes
    least = 2 * footprint.longest * footprint.token_bytes
    if room < least:
        raise UserError(
            f"answers.replicas is {replicas}, but each needs {(other_bytes + least) / GIB:.0f} GiB, and the GPU has "
            f"{gpu_bytes / GIB:.0f}. Lower it, or leave it out."
        )
    return room
