"""Tests on a GPU, with a compiled vLLM. `scripts/test-gpu` runs them; the quick suite leaves them out."""

import fcntl
import tempfile
from pathlib import Path

import pytest
import torch


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def wait_for_whole_gpu():
    """Tests share the GPU. The function that this yields waits until no other test is running, and keeps it so."""
    with open(Path(tempfile.gettempdir(), "hs-assets-gpu.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield lambda: fcntl.flock(lock, fcntl.LOCK_EX)
