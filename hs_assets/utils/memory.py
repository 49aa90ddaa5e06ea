"""Running out of a device's memory, and giving it back."""

import gc

import torch


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(own in str(error) for own in words)
    )


def free_memory() -> None:
    gc.collect()  # a model and its hooks refer to each other
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
