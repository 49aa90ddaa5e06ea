"""Where a step runs: in the run's own process, in a pod, or on several nodes.

The Kubernetes client is an extra, so it is imported only where runs are pods.
"""

from collections.abc import Mapping
from typing import Any

import dagster as dg

from hs_assets.defs.k8s.config import CONFIG
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe.cluster import GPU_STAGES
from hs_assets.registry.versions import DraftSpec


def on_kubernetes(instance: dg.DagsterInstance) -> bool:
    return any(kind.__name__ == "K8sRunLauncher" for kind in type(instance.run_launcher).__mro__)


@dg.executor(name="pods_or_process")
def executor(context: dg.InitExecutorContext) -> dg.Executor:
    """A pod for each step where runs are pods, and else the run's own process."""
    if on_kubernetes(context.instance):
        from hs_assets.defs.k8s.pods import pod_executor

        return pod_executor(context.instance)
    create: Any = dg.in_process_executor.executor_creation_fn
    return create(context._replace(executor_config={"retries": {"disabled": {}}}))


def job_options(stage: str, tags: Mapping[str, Any]) -> dict[str, Any]:
    """For a job of one stage, from its op's tags. One that needs no GPU works in the run's own pod."""
    if stage in GPU_STAGES:
        return {"executor_def": executor}
    return {"executor_def": dg.in_process_executor, "tags": {CONFIG: tags[CONFIG]}}


def train_on_nodes_if_needed(context: dg.AssetExecutionContext, pipeline: Pipeline, inputs: DraftSpec) -> None:
    """Does nothing unless the draft needs several nodes. They only fill the store: the caller reports."""
    several = pipeline.recipe.cluster.nodes > 1 and on_kubernetes(context.instance)
    if several and not inputs.draft(pipeline.store).committed():
        from hs_assets.defs.k8s.multinode import train_on_nodes

        train_on_nodes(context, pipeline, inputs)
