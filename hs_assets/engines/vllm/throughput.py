"""Chooses how vLLM answers a long queue on a GPU. Its own defaults suit a server, whose latency matters.

A small target is limited by the host, so it gets replicas. A large one is limited by the GPU, which only float8 helps.
"""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch

from hs_assets.engines.base import EngineSetup
from hs_assets.engines.generation import GenerationOptions
from hs_assets.engines.suitability import is_plain_and_fits
from hs_assets.engines.vllm.arguments import gpu_defaults
from hs_assets.engines.vllm.generate import DEFAULT_CONCURRENCY
from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.engines.vllm.memory import GIB, MAX_CACHE_TOKENS, REPLICAS_SHARE, SIZING_ARGUMENTS, Workload
from hs_assets.target.weights import stored_bytes

FREE_CACHE_SHARE = 0.05  # no request is admitted into it, so that the running ones can grow without being preempted
PREFILL_INTERVAL = 16  # in steps. Those between only decode, so they run as CUDA graphs
GRAPH_BATCH_SIZES = [1, 2, 4, 8, 16, 32, *range(64, DEFAULT_CONCURRENCY + 1, 64)]

SMALL_TARGET_BYTES = 3 * GIB
HOPPER_CAPABILITY = 9
FLOAT8_ROWS = 512  # for fewer, float8 saves less time than its check takes

MAX_REPLICAS = 4
REPLICA_CONCURRENCY = 512
REPLICA_CACHE_TOKENS = 768 * REPLICA_CONCURRENCY  # so that four replicas of a small target fit a GPU of 80 GB
REPLICA_ROWS = 2048  # for fewer, a replica is not worth its start
REPLICA_CORES = 2


@dataclass(frozen=True)
class Throughput:
    """How to run vLLM for a queue of requests."""

    replicas: int
    float8: bool  # whether to try it
    concurrency: int  # of one replica
    workload: Workload  # of one replica
    arguments: dict[str, Any]  # which the recipe's `engine_args` may replace


def choose_throughput(setup: EngineSetup, options: GenerationOptions) -> Throughput:
    """Return what the options ask for, and for what they leave open the choice that should finish first."""
    other_arguments = {name: value for name, value in setup.engine_args.items() if name not in SIZING_ARGUMENTS}
    is_plain = is_plain_and_fits(replace(setup, engine_args=other_arguments))
    is_small = is_plain and stored_bytes(setup.target) <= SMALL_TARGET_BYTES
    replicas = options.replicas or 1
    if is_small and not (options.replicas or options.float8 or setup.engine_args):
        replicas = _replicas_that_pay(setup, options)

    concurrency = REPLICA_CONCURRENCY if replicas > 1 else DEFAULT_CONCURRENCY
    if options.concurrency:
        concurrency = max(1, options.concurrency // replicas)
    is_cuda = import_vllm().platforms.current_platform.is_cuda()
    arguments = _cuda_arguments(setup, concurrency, is_small) if is_cuda else {}
    is_hopper = is_cuda and _is_hopper()
    float8 = options.float8
    if float8 is None:
        float8 = is_plain and not is_small and is_hopper and replicas == 1 and options.rows >= FLOAT8_ROWS
    if float8 and is_hopper:
        arguments["attention_config"] = {"flash_attn_version": 3}  # vLLM would take 4, and compile it as it starts
    workload = Workload(_cache_tokens(setup, concurrency, replicas), replicas=replicas)
    return Throughput(replicas, float8, concurrency, workload, arguments)


def _cuda_arguments(setup: EngineSetup, concurrency: int, is_small: bool) -> dict[str, Any]:
    arguments: dict[str, Any] = {"watermark": FREE_CACHE_SHARE, "prefill_schedule_interval": PREFILL_INTERVAL}
    if any("cudagraph" in name for name in setup.engine_args):
        return arguments
    # vLLM would record about a hundred graphs at every start, most of them for batches that we hardly ever have.
    sizes = [size for size in GRAPH_BATCH_SIZES if size < concurrency + 64]
    arguments["compilation_config"] = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": sizes}
    if is_small:  # compiling would be most of the start, and would speed up only the GPU's part
        arguments["compilation_config"]["mode"] = 0
        arguments["kernel_config"] = {"enable_jit_warmup": False}
    return arguments


def _cache_tokens(setup: EngineSetup, concurrency: int, replicas: int) -> int:
    """Return the tokens that each replica's cache should hold, if the GPU has room."""
    return min(concurrency * setup.max_length, MAX_CACHE_TOKENS if replicas == 1 else REPLICA_CACHE_TOKENS)


def _replicas_that_pay(setup: EngineSetup, options: GenerationOptions) -> int:
    """Return the number of replicas for which there are rows, cores, and room on the GPU for a whole cache."""
    cores = len(os.sched_getaffinity(0)) // options.processes
    wanted = min(MAX_REPLICAS, options.rows // REPLICA_ROWS, cores // REPLICA_CORES)
    if wanted < 2:
        return 1
    workload = Workload(_cache_tokens(setup, REPLICA_CONCURRENCY, wanted))
    memory = gpu_defaults(setup.target, setup.dtype, setup.max_length, {}, setup.key, workload)
    if "kv_cache_memory_bytes" not in memory:  # each would size its cache by what is free, which the others change
        return 1
    free_bytes, gpu_bytes = torch.cuda.mem_get_info()
    fitting = int(REPLICAS_SHARE * free_bytes / (memory["gpu_memory_utilization"] * gpu_bytes))
    return max(1, min(wanted, fitting))


def _is_hopper() -> bool:
    return torch.cuda.get_device_capability()[0] == HOPPER_CAPABILITY
