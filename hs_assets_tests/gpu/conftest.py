"""Tests on a GPU, with a compiled vLLM. `scripts/test-gpu` runs them; the quick suite leaves them out."""

import pytest
import torch


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
