"""Write format-1.tar.xz and format-1.json: two projects as commit dc40b4b left them, and what it said about them.

    PYTHONPATH=CHECKOUT_OF_DC40B4B python hs_assets_tests/upgrade/write_format_1.py /srv/example

Both files are checked in and never written again, since every later release must open exactly these bytes.
This script records how they were made. It uses the internals of dc40b4b, and runs only against that commit.
"""

import contextlib
import hashlib
import io
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import yaml
from transformers import LlamaConfig

from hs_assets import api
from hs_assets.cli.main import main
from hs_assets.defs.recipes import definitions_for
from hs_assets.pipeline import Pipeline, chunked_stages
from hs_assets.recipe import load_recipe
from hs_assets.store.fingerprints import fingerprint
from hs_assets.target.pin import Pin
from hs_assets_tests import tiny

HERE = Path(__file__).absolute().parent
ROOT = Path(sys.argv[1])
SIZES = tiny.SIZES | {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "head_dim": 8}
COMMON = {
    "target": {"model": "../../model", "dtype": "float32"},
    "states": {"layers": [0, 1, 2]},
    "draft": {"epochs": 1, "batch_tokens": 256},
    "evaluation": {"validation_share": 0.2},
    "release": {"tolerance": 1},
}
PRODUCTION, EXPERIMENT, MATHS = "support/prod/chat.yaml", "support/try/chat.yaml", "school/recipes/maths.yaml"


def write(path, text):
    (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
    (ROOT / path).write_text(text)


def write_rows(path, rows):
    write(path, "".join(json.dumps(row) + "\n" for row in rows))


def enter(recipe):
    """Work in the recipe's project. Each has its own home, and both use the store in the home of `support`."""
    os.chdir(ROOT / Path(recipe).parts[0])
    os.environ["HS_ASSETS_STORE"] = str(ROOT / "support/.hs-assets/store")


def command(name, recipe, *options):
    enter(recipe)
    sys.argv = ["hs-assets", name, str(ROOT / recipe), *options]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main()
        except SystemExit as ended:
            assert not ended.code, sys.argv
    return output.getvalue()


def write_history():
    tiny.save_target(ROOT / "model", LlamaConfig(**SIZES))
    dataset = {"datasets": {"main": {"path": "data.jsonl", "chunk_rows": 8}}}
    production = {
        "answers": {"regenerate": True, "max_tokens": 8},
        "evaluation": {"validation_share": 0.2, "prompts": "prompts.jsonl", "max_tokens": 8},
    }
    write(PRODUCTION, yaml.safe_dump(COMMON | dataset | production))
    write(EXPERIMENT, yaml.safe_dump(COMMON | dataset))
    write(MATHS, yaml.safe_dump(COMMON | {"datasets": {"sums": {"path": "sums.jsonl", "chunk_rows": 8, "limit": 12}}}))
    # The first prompt repeats a row, which is therefore left out of training.
    write_rows("support/prod/prompts.jsonl", tiny.sums(3, 4) + tiny.sums(900, 903))
    nights = [
        (PRODUCTION, "support/prod/data.jsonl", tiny.sums(0, 16)),
        (PRODUCTION, "support/prod/data.jsonl", tiny.sums(0, 24)),
        (EXPERIMENT, "support/try/data.jsonl", tiny.sums(100, 116)),
        (PRODUCTION, "support/prod/data.jsonl", tiny.sums(1, 32)),
        (EXPERIMENT, "support/try/data.jsonl", tiny.sums(100, 124)),
        (MATHS, "school/recipes/sums.jsonl", tiny.sums(200, 216)),
    ]
    for recipe, data, rows in nights:
        write_rows(data, rows)
        command("run", recipe)
    command("rollback", PRODUCTION)


def sample_digests(recipe, split):
    """The states are left out: they are decoded with floating-point arithmetic, and their files are compared."""
    samples = api.Samples(ROOT / recipe, split)
    contents = (json.dumps([sample.input_ids.tolist(), sample.loss_mask.tolist()]) for sample in samples)
    return sorted(hashlib.sha256(content.encode()).hexdigest()[:12] for content in contents)


def stage_folders(pipeline):
    return {stage: pipeline.folder(stage) for stage in chunked_stages(pipeline.recipe)}


def describe(recipe):
    enter(recipe)
    pipeline = Pipeline(load_recipe(ROOT / recipe))
    return {
        "status": json.loads(command("status", recipe, "--json")),
        "release": command("release", recipe).strip(),
        "samples": {split: sample_digests(recipe, split) for split in ("training", "validation")},
        "folders": stage_folders(pipeline),
        "request": pipeline.inputs().request,
        "versions": {version.name: version.inputs.fingerprint for version in pipeline.versions()},
    }


def describe_examples():
    """The recipes that dc40b4b shipped. Their targets get made-up pins, so that nothing is downloaded."""
    shutil.copytree(tiny.ROOT / "recipes", ROOT / "examples/recipes", ignore=shutil.ignore_patterns("data"))
    os.chdir(ROOT / "examples")
    del os.environ["HS_ASSETS_STORE"]
    described = {}
    for file in sorted((ROOT / "examples/recipes").glob("*.yaml")):
        pipeline = Pipeline(load_recipe(file))
        target, commit = pipeline.recipe.target, "0" * 40
        pin = Pin(commit=commit, tokenizer="0" * 16, weights=fingerprint(commit), num_layers=61, hidden_size=64)
        pipeline.store.publish(f"targets/{fingerprint(target.model, target.revision)}.json", pin)
        described[file.name] = {"folders": stage_folders(pipeline), "terms": pipeline.inputs().terms}
    return described


def dagster_names(folder):
    repository = definitions_for(ROOT / folder).get_repository_def()
    assets = [repository.asset_graph.get(key) for key in repository.asset_graph.get_all_asset_keys()]
    return {
        "assets": sorted(asset.key.to_user_string() for asset in assets),
        "partitions": sorted({asset.partitions_def.name for asset in assets if asset.partitions_def}),
        "checks": sorted(key.to_user_string() for key in repository.asset_graph.asset_check_keys),
        "jobs": sorted(job.name for job in repository.get_all_jobs() if not job.name.startswith("__")),
        "schedules": sorted(schedule.name for schedule in repository.schedule_defs),
        "sensors": sorted(sensor.name for sensor in repository.sensor_defs),
    }


if __name__ == "__main__":
    ROOT.mkdir()
    write_history()
    expected = {
        "recipes": {recipe: describe(recipe) for recipe in (PRODUCTION, EXPERIMENT, MATHS)},
        "examples": describe_examples(),
        "dagster": {name: dagster_names(name) for name in ("support/prod", "school/recipes", "examples/recipes")},
    }
    (HERE / "format-1.json").write_text(json.dumps(expected, indent=1).replace(str(ROOT), "ROOT") + "\n")
    with tarfile.open(HERE / "format-1.tar.xz", "w:xz", preset=9) as archive:
        for folder in sorted(ROOT.iterdir()):
            archive.add(folder, folder.name)
