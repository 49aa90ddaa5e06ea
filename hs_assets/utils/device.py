"""Which device and precision to compute in, and how data reaches that device."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"

Function = TypeVar("Function", bound=Callable[..., Any])


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def visible_gpus() -> list[str]:
    """Return this process's GPUs, by the names that select them in a child's CUDA_VISIBLE_DEVICES."""
    count = torch.cuda.device_count()
    if VISIBLE_GPUS_VARIABLE in os.environ:
        return os.environ[VISIBLE_GPUS_VARIABLE].split(",")[:count]
    return [str(gpu) for gpu in range(count)]


def fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the hardware supports it, and else float32, which is several times faster than emulation."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32


def draft_dtype(target_dtype: str, device: torch.device) -> torch.dtype:
    """Return the dtype that a draft is trained and scored in. A float32 target asks for exactness, so it follows."""
    return torch.float32 if target_dtype == "float32" else fast_dtype(device)


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8


def has_float8(device: torch.device, dtype: torch.dtype) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None  # AMD's capabilities mean something else
    return is_nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 9)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return the array on the device. It goes through pinned memory, so the copy does not wait for the GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def compiled_on_cuda(function: Function) -> Function:
    """Return the function, compiled for calls with CUDA tensors. On a CPU, compiling costs more than it saves.

    The first dimension of every tensor argument is left symbolic, so a new batch size compiles nothing.
    """

    @functools.cache
    def compiled() -> Callable[..., Any]:
        warnings.filterwarnings("ignore", "TensorFloat32")  # torch's advice would round the codec's float32 products
        # This fusion applies to a range of sizes only, and would compile again for each range.
        return torch.compile(function, options={"triton.mix_order_reduction": False})

    @functools.wraps(function)
    def dispatch(*args: Any) -> Any:
        tensors = [arg for arg in tree_leaves(args) if isinstance(arg, torch.Tensor) and arg.is_cuda]
        if not tensors or torch.compiler.is_compiling():
            return function(*args)
        run = compiled()
        for tensor in tensors:
            if tensor.dim():
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return run(*args)

    return cast(Function, dispatch)
