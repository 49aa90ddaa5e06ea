"""Turns a recipe's `cluster` section into the pod and Job settings of dagster-k8s."""

from typing import Any

from hs_assets.recipe import Recipe
from hs_assets.recipe.cluster import GPU_STAGES
from hs_assets.utils.processes import STOP_SECONDS

POOL = "gpu"  # Dagster's concurrency pool for the steps that use GPUs
CONFIG = "dagster-k8s/config"  # the tag from which dagster-k8s reads its settings
PENDING_SECONDS = "hs-assets/pending-seconds"  # the tag that says how long a pod may wait to start
RECIPE_FILE = "hs-assets/recipe-file"  # on an op that asks for GPUs, so that its run can tell whether it needs them
STAGE = "hs-assets/stage"  # a label of every pod, and a tag of the ops that have RECIPE_FILE
SHARED_MEMORY = "8Gi"  # a container's default of 64 MB is too little for NCCL and vLLM
MAX_HOURS = {"draft": 168.0}
DEFAULT_MAX_HOURS = 24.0


def node_gpus(recipe: Recipe) -> int:
    """Return the GPUs of one training pod: those of its ranks and, if no states are stored, those of its engines."""
    ranks = recipe.gpus("draft") // recipe.cluster.nodes
    if not ranks or recipe.states.keep:
        return ranks
    engines = max(recipe.states.gpus) + 1 if recipe.states.gpus else recipe.gpus("states")
    return max(ranks, engines)


def pod_gpus(recipe: Recipe, stage: str) -> int:
    """Return the GPUs of one pod that does the stage's work."""
    return node_gpus(recipe) if stage == "draft" else recipe.gpus(stage)


def op_tags(recipe: Recipe, stage: str) -> dict[str, Any]:
    """Return the tags of a stage's op. They are on the op, so that a backfill in the UI needs no run config."""
    config = pod_config(recipe, stage)
    tags = {CONFIG: config, PENDING_SECONDS: str(recipe.cluster.pending_seconds)}
    if stage == "draft" and recipe.cluster.nodes > 1:  # the op only watches the pods that train
        return tags | {CONFIG: {"job_spec_config": config["job_spec_config"]}}
    if pod_gpus(recipe, stage):
        return tags | {RECIPE_FILE: str(recipe.file), STAGE: stage}
    return tags


def pod_config(recipe: Recipe, stage: str, label: str | None = None) -> dict[str, Any]:
    """Return the value of the CONFIG tag for a stage's pod. With `label`, other work borrows the stage's settings."""
    cluster = recipe.cluster
    limits = cluster.extra_resources.get(stage, {}) | {
        cluster.gpu_resource: pod_gpus(recipe, stage),
        "memory": cluster.memory.get(stage),
    }
    requests = limits | {"cpu": cluster.cpus.get(stage)}
    resources = {"limits": _non_empty(limits), "requests": _non_empty(requests)}
    container: dict[str, Any] = {"resources": _non_empty(resources)}
    pod: dict[str, Any] = {
        "node_selector": cluster.node_selector.get(stage),
        "tolerations": cluster.tolerations.get(stage),
        "affinity": cluster.affinity.get(stage),
        "priority_class_name": cluster.priority_class.get(stage),
    }
    if stage == "draft":  # the trainer saves a checkpoint when it is told to stop
        pod["termination_grace_period_seconds"] = STOP_SECONDS + 30
    if size := cluster.shared_memory.get(stage, SHARED_MEMORY if stage in GPU_STAGES else None):
        container["volume_mounts"] = [{"name": "shm", "mount_path": "/dev/shm"}]
        pod["volumes"] = [{"name": "shm", "empty_dir": {"medium": "Memory", "size_limit": size}}]
    hours = cluster.max_hours.get(stage, MAX_HOURS.get(stage, DEFAULT_MAX_HOURS))
    labels = cluster.labels.get(stage, {}) | {STAGE: label or stage}
    metadata = _non_empty({"labels": labels, "annotations": cluster.annotations.get(stage)})
    return {
        "container_config": _non_empty(container),
        "pod_spec_config": _non_empty(pod),
        "pod_template_spec_metadata": metadata,
        "job_metadata": metadata,  # Kueue reads the Job's, and autoscalers read the pod's
        # Kubernetes must not retry: its second pod would find that the step has started, and exit silently.
        "job_spec_config": {"backoff_limit": 0, "active_deadline_seconds": max(1, round(hours * 3600))},
    }


def _non_empty(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
