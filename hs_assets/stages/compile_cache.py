"""Chooses the folders in which torch and vLLM keep compiled kernels, so that those outlast a run or a pod."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from hs_assets.store.store import home

SHARED_FOLDER_VARIABLE = "HS_ASSETS_COMPILE_CACHE"
TORCH_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
VLLM_VARIABLES = ("VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE")  # by default, these are in the user's home folder


def use_compile_cache() -> None:
    """Set the compilers' cache variables, except those that the user has set.

    A folder that machines share gets a subfolder for each GPU model, because vLLM's cache keys leave the model out.
    """
    if shared := os.environ.get(SHARED_FOLDER_VARIABLE):
        folder = Path(shared, _gpu_model())
        variables = [*TORCH_VARIABLES, *VLLM_VARIABLES]
    else:
        folder = home() / "compiled"
        variables = [*TORCH_VARIABLES]
    for name in variables:
        os.environ.setdefault(name, str(folder))


def _gpu_model() -> str:
    """Return the name of this machine's NVIDIA GPUs, as a folder name. Asking torch would initialize CUDA."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.check_output(command, text=True, timeout=60)
        return re.sub(r"\W+", "-", names.partition("\n")[0])
    return "other"
