"""Recognising that a device is out of memory, and freeing its memory."""

import gc

import torch

# torch's CPU allocator, the CUDA runtime and cuBLAS raise a plain RuntimeError, so only the text tells.
OUT_OF_MEMORY_TEXTS = ("out of memory", "can't allocate memory", "ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in OUT_OF_MEMORY_TEXTS)


def free_memory() -> None:
    """Collect unreachable tensors, and return the accelerator's cached memory to its driver."""
    gc.collect()  # a model and its hooks refer to each other
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
