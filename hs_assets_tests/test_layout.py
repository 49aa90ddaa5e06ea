"""Imports point one way, and the stages stand without Dagster."""

import ast

from hs_assets_tests.tiny import ROOT

ORDER = """
    __init__ errors progress hardware recipe store target conversations tokens states answers drafts training evaluation
    pipeline results status stages release repair preflight planning defs definitions api cli
""".split()  # noqa: SIM905


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_up_the_list():
    for file in (ROOT / "hs_assets").rglob("*.py"):
        place = ORDER.index(file.relative_to(ROOT / "hs_assets").parts[0].removesuffix(".py"))
        for name in imports(file):
            assert name[0] != "hs_assets" or ORDER.index(name[1]) <= place, (file, name)
            assert name[0] != "dagster" or place >= ORDER.index("defs"), (file, name)
