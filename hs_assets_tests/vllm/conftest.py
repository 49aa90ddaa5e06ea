"""Tests against a real vLLM. `scripts/test-vllm` runs them; the quick suite leaves them out."""

from pathlib import Path

import pytest

from hs_assets.engines.vllm.installation import import_vllm, vllm_installed

FOLDER = Path(__file__).parent

if vllm_installed():
    import_vllm()  # with our settings, before a test module imports it


def pytest_ignore_collect(config):
    """Collected only when the command names this folder, or something in it."""
    named = [Path(config.invocation_params.dir, argument.split("::")[0]).resolve() for argument in config.args]
    return None if any(path.is_relative_to(FOLDER) for path in named) else True


class Skipped(pytest.Module):
    def collect(self):
        pytest.skip("vLLM is not installed here: run scripts/test-vllm")


def pytest_pycollect_makemodule(module_path, parent):
    return None if vllm_installed() else Skipped.from_parent(parent, path=module_path)
