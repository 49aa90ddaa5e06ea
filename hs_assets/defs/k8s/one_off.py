"""Prints a Job that tries or plans one of the chart's recipes: `python3 -m hs_assets.defs.k8s.one_off trial NAME`.

It runs in the code server's pod, which may not create Jobs. The user pipes its output to `kubectl create`.
"""

import argparse
import json
import sys
import uuid
from typing import Any

import dagster as dg
from kubernetes import client

from hs_assets.defs.k8s.config import pod_config, pod_gpus
from hs_assets.defs.k8s.pods import build_job
from hs_assets.recipe import Recipe, load_recipe, recipes_folder
from hs_assets.utils.errors import UserError
from hs_assets.utils.secrets import redact

COMMANDS = {"trial": ["run", "--trial"], "plan": ["plan"]}


def one_off_job(kind: str, recipe: Recipe, launcher: Any) -> dict[str, Any]:
    """Return the Job's manifest. Its one pod runs every stage, so it is that of the stage with the most GPUs."""
    largest = max(["states", "draft", "evaluation", "answers"], key=lambda stage: pod_gpus(recipe, stage))
    config = pod_config(recipe, largest, label=kind)
    config["container_config"]["command"] = ["hs-assets", *COMMANDS[kind], str(recipe.file)]
    config["pod_spec_config"]["automount_service_account_token"] = False
    job = build_job(f"{kind}-{uuid.uuid4().hex[:8]}", config, dg.DagsterRun(kind), launcher, component=kind)
    job.metadata.namespace = launcher.job_namespace
    return client.ApiClient().sanitize_for_serialization(job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=COMMANDS)
    parser.add_argument("name", help="the recipe's name in the chart's values")
    options = parser.parse_args()
    try:
        recipe = load_recipe(recipes_folder() / f"{options.name}.yaml")
    except UserError as error:
        sys.exit(f"Error: {redact(str(error))}")
    with dg.DagsterInstance.get() as instance:
        print(json.dumps(one_off_job(options.kind, recipe, instance.run_launcher), indent=1))


if __name__ == "__main__":
    main()
