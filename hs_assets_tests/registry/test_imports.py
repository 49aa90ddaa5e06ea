import subprocess
import sys

IMPORT_ALL = """
import importlib, pkgutil, sys
from hs_assets import registry
for module in pkgutil.walk_packages(registry.__path__, "hs_assets.registry."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


def test_the_registry_imports_no_heavy_library():
    modules = subprocess.run([sys.executable, "-c", IMPORT_ALL], check=True, capture_output=True, text=True).stdout
    assert {"hs_assets.registry.tables", "hs_assets.registry.warm_start"} <= set(modules.split())
    assert not {"torch", "transformers", "vllm", "pandas", "scipy", "dagster"} & set(modules.split())
