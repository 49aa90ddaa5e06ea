import os
from collections.abc import Iterator
from contextlib import contextmanager

COMPILE_THREADS = "TORCHINDUCTOR_COMPILE_THREADS"


THREAD_VARIABLES = (COMPILE_THREADS, "OMP_NUM_THREADS", "VLLM_OMP_NUM_THREADS_SET_BY_VLLM")


@contextmanager
def restoring_threads() -> Iterator[None]:
    """vLLM takes the process down to one thread to compile and, on a GPU, one to compute. Training wants them back."""
    import torch
    from torch._inductor import config

    given = {name: os.environ[name] for name in THREAD_VARIABLES if name in os.environ}
    compiling, computing, set_threads = config.compile_threads, torch.get_num_threads(), torch.set_num_threads
    os.environ[COMPILE_THREADS], config.compile_threads = "1", 1
    try:
        yield
    finally:
        for name in THREAD_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(given)
        config.compile_threads, torch.set_num_threads = compiling, set_threads  # on a CPU, vLLM disables the setter
        if torch.get_num_threads() != computing:
            set_threads(computing)
