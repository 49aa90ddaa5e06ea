"""Imports point one way, in the order of docs/architecture.md, and only the last packages know Dagster."""

import ast
import re
from graphlib import TopologicalSorter

from hs_assets_tests.support.tiny import ROOT

TABLE = re.findall(r"^\| (`.+?) \|", (ROOT / "docs/architecture.md").read_text().partition("## The code")[2], re.M)
ORDER = ["", *re.findall(r"`(\w+)", " ".join(TABLE))]
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "hs_assets").rglob("*.py")
}


def place(module):
    return ORDER.index([*module.split("."), ""][1])


def imports(module):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def test_imports_point_up_the_list():
    assert {place(module) for module in FILES} == set(range(len(ORDER)))
    graph = {module: set(imports(module)) for module in FILES}
    for module, names in graph.items():
        for name in names:
            assert name not in FILES or place(name) <= place(module), (module, name)
            assert not name.startswith(("dagster", "kubernetes")) or place(module) >= ORDER.index("defs"), module
            assert not name.startswith(("datasets", "hs_assets_tests", "benchmarks")), (module, name)
    TopologicalSorter(graph).prepare()  # raises on a cycle inside a package
