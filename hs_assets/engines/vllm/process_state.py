"""Fits vLLM into a process in which other stages run too, and undoes its changes to that process.

Importing this module loads neither vLLM nor torch.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hs_assets.utils.environment import environment, environment_defaults

COMPILE_THREADS = "TORCHINDUCTOR_COMPILE_THREADS"
THREAD_VARIABLES = (COMPILE_THREADS, "OMP_NUM_THREADS", "VLLM_OMP_NUM_THREADS_SET_BY_VLLM")


@contextmanager
def restoring_threads() -> Iterator[None]:
    """Restore torch's thread counts afterwards. vLLM leaves one thread to compile and, on a GPU, one to compute."""
    import torch
    from torch._inductor import config

    compile_threads = config.compile_threads
    compute_threads = torch.get_num_threads()
    set_num_threads = torch.set_num_threads
    config.compile_threads = 1
    try:
        with environment({COMPILE_THREADS: "1"}, also_restore=THREAD_VARIABLES):
            yield
    finally:
        config.compile_threads = compile_threads
        torch.set_num_threads = set_num_threads  # on a CPU, vLLM disables this function
        if torch.get_num_threads() != compute_threads:
            set_num_threads(compute_threads)


@contextmanager
def restoring_config_classes() -> Iterator[None]:
    """Restore transformers' config classes afterwards. With vLLM's in their place, it cannot load some families."""
    from transformers import CONFIG_MAPPING

    before = dict(CONFIG_MAPPING._extra_content)
    try:
        yield
    finally:
        CONFIG_MAPPING._extra_content = before


@contextmanager
def inspecting_models_here() -> Iterator[None]:
    """Have vLLM inspect model classes in this process, which loads them anyway.

    For each class that it has not cached, vLLM starts a process that imports torch and vLLM again. It does that so
    that it can still fork workers, but ours are spawned.
    """
    from vllm.model_executor.models import registry

    run_in_subprocess = registry._run_in_subprocess
    registry._run_in_subprocess = lambda function: function()
    try:
        yield
    finally:
        registry._run_in_subprocess = run_in_subprocess


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide the bars of vLLM's warm-up and graph capture, for which it has no setting."""
    from tqdm import tqdm

    construct = tqdm.__init__

    def construct_disabled(bar: Any, *arguments: Any, **options: Any) -> None:
        construct(bar, *arguments, **options | {"disable": True})

    tqdm.__init__ = construct_disabled
    try:
        with environment_defaults({"TQDM_DISABLE": "1"}):  # for workers in other processes
            yield
    finally:
        tqdm.__init__ = construct


def release_device() -> None:
    """Free the memory and the process group of an engine that has stopped, or that failed to start."""
    from torch._dynamo.convert_frame import _bytecode_hooks
    from vllm.distributed import cleanup_dist_env_and_memory

    # Each compiled model leaves a hook with torch that holds its weights. vLLM 0.33 looks for them too late.
    for key in [key for key, hook in _bytecode_hooks.items() if hook.__module__.startswith("vllm.")]:
        del _bytecode_hooks[key]
    gc.collect()
    cleanup_dist_env_and_memory()
