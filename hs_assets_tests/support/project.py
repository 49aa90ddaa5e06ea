"""A user's folder: recipes, data and a home, driven as a user would."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import yaml

from hs_assets.conversations.ingest import ingest
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.stages.worker import Worker
from hs_assets.tools.status import status
from hs_assets.utils.progress import Progress

COMMAND = [sys.executable, "-c", "from hs_assets.cli.main import main; main()"]


def project_in(folder, target, patch):
    """Return a project with its own home, and no store from outside, for as long as the MonkeyPatch lasts."""
    patch.setenv("HS_ASSETS_HOME", str(folder / ".hs-assets"))
    patch.delenv("HS_ASSETS_STORE", raising=False)
    return Project(folder, target)


class Project:
    def __init__(self, folder, target):
        self.folder, self.target = Path(folder), target

    @property
    def store(self):
        return Path(os.environ["HS_ASSETS_HOME"], "store")

    def data(self, rows, name="data.jsonl"):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return file

    def recipe(self, name="demo", dataset=None, target=None, **sections):
        document = {
            "target": {"model": str(self.target), "dtype": "float32", **(target or {})},
            "datasets": {"main": {"path": "data.jsonl", "chunk_rows": 8, **(dataset or {})}},
            "draft": {"epochs": 1, "batch_tokens": 256},
            **sections,
            # A tiny random draft predicts next to nothing. A test of the gate sets its own limits.
            "release": {"min_length": 1, "tolerance": 1, **sections.get("release", {})},
            "evaluation": {"max_tokens": 16, **sections.get("evaluation", {})},
        }
        file = self.folder / f"{name}.yaml"
        file.write_text(yaml.safe_dump(document, sort_keys=False))
        return file

    def pipeline(self, name="demo"):
        return Pipeline(load_recipe(self.folder / f"{name}.yaml"))

    def run(self, name="demo", until="release"):
        from hs_assets.defs.local.run import run

        return run(self.pipeline(name), until, Progress())

    def tokenize(self, name="demo"):
        """Run the stages up to the tokens, without Dagster."""
        pipeline = self.pipeline(name)
        for source in pipeline.sources:
            digests = [chunk.digest for chunk in ingest(source, pipeline.store, Progress()).chunks]
            if pipeline.recipe.answers.regenerate:
                with closing(Worker()) as worker:
                    list(worker.answers(pipeline, digests))
            list(Worker().tokens(pipeline, digests))
        return pipeline

    def capture(self, name="demo"):
        """Run the stages up to the states, without Dagster."""
        pipeline = self.tokenize(name)
        list(Worker().states(pipeline, [chunk.digest for chunk in pipeline.inputs().chunks]))
        return pipeline

    def status(self, name="demo"):
        return status(self.pipeline(name))

    def committed(self, stage):
        """Return every file of the stage's committed artifacts, with the time it was written."""
        files = {}
        for manifest in (self.store / stage).rglob("manifest.json"):
            folder = manifest.parent / json.loads(manifest.read_text())["writer"]
            files |= {file: file.stat().st_mtime_ns for file in (manifest, *folder.iterdir())}
        return files

    def count(self, stage):
        return len(
            list(self.store.glob(f"{stage}/*/manifest.json")) + list(self.store.glob(f"{stage}/*/*/manifest.json"))
        )

    def cli(self, *arguments):
        return subprocess.run([*COMMAND, *map(str, arguments)], cwd=self.folder, capture_output=True, text=True)

    def kill_when(self, condition, *arguments):
        """Start the command, and SIGKILL it as soon as the condition holds."""
        process = subprocess.Popen([*COMMAND, *arguments], cwd=self.folder, stderr=subprocess.PIPE, text=True)
        try:
            while not condition():
                assert process.poll() is None, f"it ended before it could be killed: {process.stderr.read()}"
                time.sleep(0.005)
        finally:
            process.kill()
            process.communicate()
