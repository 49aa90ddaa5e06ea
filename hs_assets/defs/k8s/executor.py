"""Chooses where a step runs: in the run's process, in a pod, or on several nodes.

dagster-k8s is an optional dependency, so it is imported only where runs are pods.
"""

import sys
from collections.abc import Mapping
from typing import Any

import dagster as dg

from hs_assets.defs.k8s.config import CONFIG
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe.cluster import GPU_STAGES
from hs_assets.registry.versions import DraftSpec


def on_kubernetes(instance: dg.DagsterInstance) -> bool:
    """Return whether the instance launches its runs as pods."""
    launcher = instance.run_launcher  # this imports the launcher's package
    dagster_k8s = sys.modules.get("dagster_k8s")
    return dagster_k8s is not None and isinstance(launcher, dagster_k8s.K8sRunLauncher)


@dg.executor(name="pods_or_process")
def executor(context: dg.InitExecutorContext) -> dg.Executor:
    """Runs each step in a separate pod on Kubernetes, and in the run's process elsewhere."""
    if on_kubernetes(context.instance):
        from hs_assets.defs.k8s.pods import pod_executor

        return pod_executor(context.instance)
    create: Any = dg.in_process_executor.executor_creation_fn
    return create(context._replace(executor_config={"retries": {"disabled": {}}}))


def job_options(stage: str, tags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the executor and tags of a stage's job, given its op's tags. A stage with no GPU runs in the run's pod."""
    if stage in GPU_STAGES:
        return {"executor_def": executor}
    return {"executor_def": dg.in_process_executor, "tags": {CONFIG: tags[CONFIG]}}


def train_on_nodes_if_needed(context: dg.AssetExecutionContext, pipeline: Pipeline, spec: DraftSpec) -> None:
    """Train the draft as an Indexed Job if it needs several nodes. The caller then finds it in the store."""
    is_multinode = pipeline.recipe.cluster.nodes > 1 and on_kubernetes(context.instance)
    if is_multinode and not spec.draft(pipeline.store).committed():
        from hs_assets.defs.k8s.multinode import train_on_nodes

        train_on_nodes(context, pipeline, spec)
