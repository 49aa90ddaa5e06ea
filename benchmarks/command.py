"""The `hs-assets` command of this interpreter, which need not be on PATH, and its environment."""

import os
import sys
from pathlib import Path

COMMAND = [sys.executable, "-c", "from hs_assets.cli.main import main; main()"]
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")


def with_caches(folder: Path) -> dict[str, str]:
    """Return this process's environment, with all compiled kernels kept in the folder."""
    return os.environ | {name: str(folder / name.lower()) for name in CACHES}
