"""Imports point one way, in the order of docs/architecture.md, and only the last packages know Dagster."""

import ast
import re
from graphlib import TopologicalSorter

from hs_assets_tests.support.tiny import ROOT

TABLE = re.findall(r"^\| (`.+?) \|", (ROOT / "docs/architecture.md").read_text().partition("## The code")[2], re.M)
ORDER = ["", *re.findall(r"`(\w+)", " ".join(TABLE))]


def modules_in(folder):
    files = (ROOT / folder).rglob("*.py")
    return {".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file for file in files}


PRODUCT, TESTS, BENCHMARKS = map(modules_in, ("hs_assets", "hs_assets_tests", "benchmarks"))
FILES = PRODUCT | TESTS | BENCHMARKS


def place(module):
    return ORDER.index([*module.split("."), ""][1])


def imports(module):
    """Yield the modules that it imports, inside functions too."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def imports_between(importers, pattern):
    return [(module, name) for module in importers for name in imports(module) if re.match(pattern, name)]


def test_imports_point_up_the_list():
    assert {place(module) for module in PRODUCT} == set(range(len(ORDER)))
    graph = {module: set(imports(module)) for module in PRODUCT}
    for module, names in graph.items():
        for name in names:
            assert name not in PRODUCT or place(name) <= place(module), (module, name)
            assert not name.startswith(("dagster", "kubernetes")) or place(module) >= ORDER.index("defs"), module
            assert not name.startswith(("hs_assets_tests", "benchmarks")), (module, name)
    TopologicalSorter(graph).prepare()  # raises on a cycle inside a package


def test_readers_and_formats_know_nothing_of_each_other():
    for one, other in (("readers", "formats"), ("formats", "readers")):
        modules = [module for module in PRODUCT if module.startswith(f"hs_assets.conversations.{one}")]
        assert modules
        assert imports_between(modules, f"hs_assets.conversations.{other}") == []


def test_no_test_imports_another_and_no_benchmark_imports_the_tests():
    assert imports_between(TESTS, r"hs_assets_tests\b.*\.test_") == []
    assert imports_between(BENCHMARKS, "hs_assets_tests") == []
