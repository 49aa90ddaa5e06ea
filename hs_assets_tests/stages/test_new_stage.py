"""A chunked stage is added with one module and one line in the table, here to a copy of the package."""

import json
import shutil
import subprocess
import sys

import pytest

from hs_assets_tests.support.tiny import ROOT, sums

pytestmark = pytest.mark.slow

MODULE = '''
"""A toy stage."""

import json

from hs_assets.stages.base import ChunkedStage
from hs_assets.store.artifacts import Writer
from hs_assets.store.fingerprints import fingerprint
from hs_assets.tokens.chunks import read_samples
from hs_assets.utils.errors import UserError


class Lengths(ChunkedStage):
    name = "lengths"
    description = "The length of each chunk's longest sample."

    def fingerprint(self, pipeline):
        return fingerprint(self.name, pipeline.tokens.fingerprint)

    def check_recipe(self, pipeline):
        if pipeline.recipe.tokens.max_length == 77:
            raise UserError("The toy refuses 77.")

    def run(self, worker, pipeline, digests):
        for digest in digests:
            output = self.output(pipeline, digest)
            if not output.committed():
                longest = max(len(sample.input_ids) for sample in read_samples(pipeline.artifact("tokens", digest)))
                with Writer(output) as writer:
                    writer.write("longest.json", json.dumps(longest).encode())
                    writer.commit()
            yield output.manifest()
'''
LINE = '    "lengths": StageInfo("hs_assets.stages.lengths:Lengths"),\n'
GRAPH = """
from pathlib import Path
from hs_assets.api import definitions
graph = definitions(Path()).resolve_asset_graph()
parents = {key.path[-1]: graph.get(key).parent_keys for key in graph.get_all_asset_keys()}
print(*(key.path[-1] for stage in ("lengths", "states") for key in parents[stage]))
"""


@pytest.fixture
def extended(project, tmp_path, monkeypatch):
    """The project, whose commands use a copy of the package with the toy stage between tokens and states."""
    package = shutil.copytree(ROOT / "hs_assets", tmp_path / "copy/hs_assets")
    (package / "stages/lengths.py").write_text(MODULE)
    table = package / "recipe/stages.py"
    table.write_text(table.read_text().replace('    "states": ', LINE + '    "states": '))
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    return project


def output_of(project, *arguments, status=0):
    result = project.cli(*arguments)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def test_a_toy_stage_is_run_shown_checked_and_collected_like_any_other(extended):
    extended.data(sums(0, 12))
    extended.recipe(tokens={"max_length": 77})
    assert "The toy refuses 77." in output_of(extended, "run", "demo.yaml", status=1)

    extended.recipe(cluster={"memory": {"lengths": "1Gi"}})
    graph = subprocess.run([sys.executable, "-c", GRAPH], cwd=extended.folder, capture_output=True, text=True)
    assert graph.stdout == "tokens lengths\n", graph.stderr
    output_of(extended, "run", "demo.yaml", "--until", "lengths")
    stages = json.loads(output_of(extended, "status", "demo.yaml", "--json"))["stages"]
    assert list(stages)[:4] == ["conversations", "tokens", "lengths", "states"]
    assert (stages["lengths"]["done"], stages["states"]["done"]) == (2, 0)

    damaged = next(extended.store.glob("lengths/*/*/*/longest.json"))
    damaged.write_text("0")
    assert "lengths/" in output_of(extended, "verify", "demo.yaml", status=1)
    assert extended.count("lengths") == 1

    extended.recipe(tokens={"max_length": 40})
    output_of(extended, "run", "demo.yaml")
    assert extended.count("lengths") == 3 and extended.status()["released"] == "v0001"
    output_of(extended, "gc", "--delete")
    assert extended.count("lengths") == 2
