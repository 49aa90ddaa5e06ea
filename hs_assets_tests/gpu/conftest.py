"""Tests on a GPU, with a compiled vLLM. `scripts/test-gpu` runs them; the quick suite leaves them out."""

import pytest
import torch


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_collection_modifyitems(items):
    """Start the longest tests first, so that each has a process of its own."""
    longest = ["test_smollm2.py", "test_pipeline.py", "test_live_swap.py", "test_spread.py"]
    items.sort(key=lambda item: [*longest, item.path.name].index(item.path.name))
