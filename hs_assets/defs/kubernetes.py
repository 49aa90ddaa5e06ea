"""What a stage asks of Kubernetes, and the choice of executor. Only `pods` imports the Kubernetes client."""

from typing import Any

import dagster as dg

from hs_assets.recipe import Recipe
from hs_assets.recipe.cluster import GPU_STAGES

POOL = "gpu"
CONFIG = "dagster-k8s/config"
PENDING_SECONDS = "hs-assets/pending-seconds"
SHARED_MEMORY = "8Gi"  # a container's own 64 MB is too little for NCCL and vLLM
MAX_HOURS = {"draft": 168.0}
DEFAULT_MAX_HOURS = 24.0


def on_kubernetes(instance: dg.DagsterInstance) -> bool:
    return any(kind.__name__ == "K8sRunLauncher" for kind in type(instance.run_launcher).__mro__)


@dg.executor(name="pods_or_process")
def executor(context: dg.InitExecutorContext) -> dg.Executor:
    """A pod for each step where runs are pods, and else the run's own process."""
    if on_kubernetes(context.instance):
        from hs_assets.defs.pods import pod_executor

        return pod_executor(context.instance)
    create: Any = dg.in_process_executor.executor_creation_fn
    return create(context._replace(executor_config={"retries": {"disabled": {}}}))


def pool(recipe: Recipe, stage: str) -> str | None:
    return POOL if recipe.gpus(stage) else None


def op_tags(recipe: Recipe, stage: str) -> dict[str, Any]:
    """They belong to the op, so a backfill from the UI gets its GPUs with no run config."""
    cluster = recipe.cluster
    limits = {cluster.gpu_resource: recipe.gpus(stage), "memory": cluster.memory.get(stage)}
    resources = {"limits": _given(limits), "requests": _given(limits | {"cpu": cluster.cpus.get(stage)})}
    container: dict[str, Any] = {"resources": _given(resources)}
    pod: dict[str, Any] = {
        "node_selector": cluster.node_selector.get(stage),
        "tolerations": cluster.tolerations.get(stage),
    }
    if size := cluster.shared_memory.get(stage, SHARED_MEMORY if stage in GPU_STAGES else None):
        container["volume_mounts"] = [{"name": "shm", "mount_path": "/dev/shm"}]
        pod["volumes"] = [{"name": "shm", "empty_dir": {"medium": "Memory", "size_limit": size}}]
    hours = cluster.max_hours.get(stage, MAX_HOURS.get(stage, DEFAULT_MAX_HOURS))
    config = {
        "container_config": _given(container),
        "pod_spec_config": _given(pod),
        "pod_template_spec_metadata": {"labels": {"hs-assets/stage": stage}},
        # Kubernetes must not retry: its second pod would find the step started, and exit without a word.
        "job_spec_config": {"backoff_limit": 0, "active_deadline_seconds": max(1, round(hours * 3600))},
    }
    return {CONFIG: config, PENDING_SECONDS: str(cluster.pending_seconds)}


def job_options(recipe: Recipe, stage: str) -> dict[str, Any]:
    """For a job of one stage. One that needs no GPU works in the run's own pod, which saves starting a second."""
    if stage in GPU_STAGES:
        return {}
    return {"executor_def": dg.in_process_executor, "tags": {CONFIG: op_tags(recipe, stage)[CONFIG]}}


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
