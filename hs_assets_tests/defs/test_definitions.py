import json
import os
import subprocess
import sys

import dagster as dg

from hs_assets.defs.recipes import definitions_for
from hs_assets.stages.table import VERSIONED_NAMES
from hs_assets_tests.support.tiny import ROOT, sums

QUERY = """{ assetNodes { assetKey { path } partitionStats { numMaterialized numPartitions }
                          assetMaterializations(limit: 1) { runId } } }"""


def graph(project):
    definitions = definitions_for(project.folder)
    dg.Definitions.validate_loadable(definitions)
    return definitions.resolve_asset_graph()


def test_loading_imports_no_torch_and_touches_neither_network_nor_disk(tmp_path):
    script = """
import sys
def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), arguments
sys.addaudithook(refuse)
from hs_assets.definitions import defs
print(len(defs.resolve_asset_graph().get_all_asset_keys()) >= 6, {"torch", "transformers"} & set(sys.modules))
"""
    environment = os.environ | {"HS_ASSETS_RECIPES": str(ROOT / "recipes")}
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True)
    assert (result.stdout, result.stderr) == (b"True set()\n", b"")
    assert not list(tmp_path.iterdir())


def test_recipes_share_assets_whatever_they_call_a_dataset(project):
    project.recipe("llama-3.1", datasets={"a": {"path": "common.jsonl"}, "own": {"path": "left.jsonl"}})
    project.recipe("llama_3_1", datasets={"b": {"path": "./common.jsonl"}, "own": {"path": "right.jsonl"}})
    project.recipe("deep", datasets={"c": {"path": "common.jsonl", "limit": 5}}, states={"layers": "dflash"})
    assets = graph(project)
    stages = [key.path[-1] for key in assets.get_all_asset_keys()]
    assert [stages.count(stage) for stage in ("source", "conversations", "tokens", "states", "draft")] == [
        4,
        3,
        3,
        4,
        3,
    ]
    parents = assets.get(dg.AssetKey(["llama_3_1", "version"])).parent_keys
    assert sorted((key.path[0].split("_")[0], key.path[-1]) for key in parents) == [
        ("common", "source"),
        ("common", "states"),
        ("right", "source"),
        ("right", "states"),
    ]
    groups = {key.path[0].split("_")[0]: assets.get(key).group_name for key in assets.get_all_asset_keys()}
    assert groups["common"] == "dataset_a_b_c"
    assert groups["left"] != groups["right"] and groups["left"].startswith("dataset_own_")


def test_a_broken_recipe_is_reported_and_leaves_the_others(project, caplog):
    project.recipe()
    project.recipe("broken", drft={})
    assets = graph(project)
    assert len(assets.materializable_asset_keys) == 8
    [broken] = map(assets.get, assets.external_asset_keys)
    assert broken.key.path == ["broken_recipes", "broken.yaml"]
    assert "unknown key 'drft'" in broken.description.replace("\\", "")  # it is Markdown
    assert "broken.yaml: unknown key 'drft'" in caplog.text


def test_the_workspace_shows_a_local_run(project):
    project.data(sums(0, 20))
    project.recipe()
    project.run()
    homes = {"DAGSTER_HOME": str(project.store.parent / "dagster"), "HS_ASSETS_RECIPES": str(project.folder)}
    command = [f"{sys.prefix}/bin/dagster-graphql", "--workspace", ROOT / "workspace.yaml", "--text", QUERY]
    answer = project.folder / "answer.json"  # standard output also holds log lines
    subprocess.run([*command, "--output", answer], env=os.environ | homes, capture_output=True, check=True)
    nodes = {node["assetKey"]["path"][-1]: node for node in json.loads(answer.read_text())["data"]["assetNodes"]}
    assert nodes.pop("source")["assetMaterializations"] and nodes.pop("version")["assetMaterializations"]
    materialized = {stage: tuple(node["partitionStats"].values()) for stage, node in nodes.items()}
    assert materialized == dict.fromkeys(("conversations", "tokens", "states"), (3, 3)) | dict.fromkeys(
        VERSIONED_NAMES, (1, 1)
    )
