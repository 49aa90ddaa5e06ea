"""The checks that Helm runs as hooks: `python3 -m hs_assets.defs.k8s.install_check recipes|storage`.

A problem ends the process with a message, which fails the install or the upgrade.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hs_assets.recipe import load_recipe, recipes_folder
from hs_assets.store.store import Store
from hs_assets.tools.preflight import require_writable
from hs_assets.utils.errors import UserError, first_line
from hs_assets.utils.secrets import redact


def recipe_problems(folder: Path) -> Iterator[str]:
    """Yield the error of each recipe that Dagster would leave out, or whose Jobs could not be built."""
    from dagster_k8s.job import DagsterK8sJobConfig, UserDefinedDagsterK8sConfig, construct_dagster_k8s_job

    from hs_assets.defs.k8s.config import pod_config
    from hs_assets.defs.recipes import definitions_for

    problems = definitions_for(folder).metadata
    yield from (str(problem.value) for problem in problems.values())
    for file in sorted(folder.glob("*.yaml")):
        if file.name in problems:
            continue
        recipe = load_recipe(file)
        for stage in recipe.cluster.affinity:  # the one setting whose inner keys only Kubernetes' client knows
            try:
                config = UserDefinedDagsterK8sConfig.from_dict(pod_config(recipe, stage))
                construct_dagster_k8s_job(DagsterK8sJobConfig("image", "/home"), [], "job", config)
            except Exception as error:  # dagster-k8s raises no narrower class
                yield f"{file}: fix 'cluster.affinity' for the stage {stage}. {first_line(error)}"
                break


def storage_problems(writable: list[str], readable: list[str]) -> Iterator[str]:
    """Yield what keeps this pod's user from using the volumes at these paths, or from committing to the store."""
    for folder in [*writable, *readable]:
        try:
            os.listdir(folder)
            if folder in writable:
                tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            yield _explain_volume(folder, error)
    try:
        require_writable(Store())
    except UserError as error:
        yield str(error)


def _explain_volume(folder: str, error: OSError) -> str:
    problem = f"User {os.getuid()} cannot use the volume at {folder}: {error.strerror}."
    if not isinstance(error, PermissionError):
        return problem
    status = os.stat(folder)
    return (
        f"{problem} It belongs to {status.st_uid}:{status.st_gid} with mode {status.st_mode & 0o777:o}, and its driver "
        "has not applied fsGroup. Give the volume to that user, or set the chart's `user` to its owner, or add its "
        "group to `supplementalGroups`."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["recipes", "storage"])
    parser.add_argument("--write", action="append", default=[], help="a volume that must be writable")
    parser.add_argument("--read", action="append", default=[], help="a volume that must be readable")
    options = parser.parse_args()
    if options.check == "recipes":
        problems = list(recipe_problems(recipes_folder()))
    else:
        problems = list(storage_problems(options.write, options.read))
    if problems:
        sys.exit("\n".join(f"Error: {redact(problem)}" for problem in problems))


if __name__ == "__main__":
    main()
