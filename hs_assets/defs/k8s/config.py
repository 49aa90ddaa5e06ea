"""What a stage asks of Kubernetes, in the terms of dagster-k8s."""

from typing import Any

from hs_assets.recipe import Recipe
from hs_assets.recipe.cluster import GPU_STAGES
from hs_assets.utils.processes import STOP_SECONDS

POOL = "gpu"
CONFIG = "dagster-k8s/config"
PENDING_SECONDS = "hs-assets/pending-seconds"
SHARED_MEMORY = "8Gi"  # a container's own 64 MB is too little for NCCL and vLLM
MAX_HOURS = {"draft": 168.0}
DEFAULT_MAX_HOURS = 24.0


def node_gpus(recipe: Recipe) -> int:
    """For one pod that trains: its ranks' and, where no states are kept, its engines'."""
    ranks = recipe.gpus("draft") // recipe.cluster.nodes
    if not ranks or recipe.states.keep:
        return ranks
    return max(ranks, max(recipe.states.gpus) + 1 if recipe.states.gpus else recipe.gpus("states"))


def op_tags(recipe: Recipe, stage: str) -> dict[str, Any]:
    """They belong to the op, so a backfill from the UI gets its GPUs with no run config."""
    config = pod_config(recipe, stage, node_gpus(recipe) if stage == "draft" else recipe.gpus(stage))
    if stage == "draft" and recipe.cluster.nodes > 1:  # the op only watches the pods that train
        config = {"job_spec_config": config["job_spec_config"]}
    return {CONFIG: config, PENDING_SECONDS: str(recipe.cluster.pending_seconds)}


def pod_config(recipe: Recipe, stage: str, gpus: int) -> dict[str, Any]:
    cluster = recipe.cluster
    limits = {cluster.gpu_resource: gpus, "memory": cluster.memory.get(stage)}
    resources = {"limits": _given(limits), "requests": _given(limits | {"cpu": cluster.cpus.get(stage)})}
    container: dict[str, Any] = {"resources": _given(resources)}
    pod: dict[str, Any] = {
        "node_selector": cluster.node_selector.get(stage),
        "tolerations": cluster.tolerations.get(stage),
        "termination_grace_period_seconds": STOP_SECONDS + 30 if stage == "draft" else None,
    }
    if size := cluster.shared_memory.get(stage, SHARED_MEMORY if stage in GPU_STAGES else None):
        container["volume_mounts"] = [{"name": "shm", "mount_path": "/dev/shm"}]
        pod["volumes"] = [{"name": "shm", "empty_dir": {"medium": "Memory", "size_limit": size}}]
    hours = cluster.max_hours.get(stage, MAX_HOURS.get(stage, DEFAULT_MAX_HOURS))
    return {
        "container_config": _given(container),
        "pod_spec_config": _given(pod),
        "pod_template_spec_metadata": {"labels": {"hs-assets/stage": stage}},
        # Kubernetes must not retry: its second pod would find the step started, and exit without a word.
        "job_spec_config": {"backoff_limit": 0, "active_deadline_seconds": max(1, round(hours * 3600))},
    }


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
