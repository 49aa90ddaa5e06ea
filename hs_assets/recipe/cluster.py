"""The `cluster` section, which decides the resources that each stage gets."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, PositiveFloat, PositiveInt, model_validator

from hs_assets.recipe.section import AnyCase, Section
from hs_assets.recipe.stages import ALL_STAGES, GPU_STAGES
from hs_assets.utils.errors import suggestion

AFFINITY_KINDS = ("nodeAffinity", "podAffinity", "podAntiAffinity")
NAME = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"  # Kubernetes' rule for a label's name and value
DOMAIN = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
RESERVED_LABELS = ("hs-assets/", "dagster/", "app.kubernetes.io/component", "job-name")  # pods are found by these


def _by_stage(stages: tuple[str, ...], is_single: Callable[[dict], bool] = lambda _: False) -> BeforeValidator:
    """Return a validator for a mapping from `stages` to values, where a single value stands for all GPU stages.

    Where a value is itself a mapping, `is_single` tells one from a mapping of stages.
    """

    def expand(value: Any) -> Any:
        if not isinstance(value, dict) or is_single(value):
            return dict.fromkeys(GPU_STAGES, value)
        for key in value:
            if key not in stages:
                raise ValueError(f"write stages as its keys, not '{key}'. {suggestion(str(key), stages)[:-1]}")
        return value

    return BeforeValidator(expand)


def _check_size(value: Any) -> str:
    if not re.fullmatch(r"[1-9][0-9]*(\.[0-9]+)?[MGT]i?", str(value)):
        raise ValueError("write a size as Kubernetes does, such as 64Gi")
    return value


def _normalize_toleration(toleration: dict[str, Any]) -> dict[str, Any]:
    """Return the toleration with text for its values, since YAML reads `value: true` or `value: 1` as other types."""
    if not set(toleration) <= {"key", "operator", "value", "effect", "tolerationSeconds"}:
        raise ValueError("write only key, operator, value, effect and tolerationSeconds")
    return {
        key: str(value).lower() if isinstance(value, int) and key != "tolerationSeconds" else value
        for key, value in toleration.items()
    }


def _boolean_as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


def _check_keys(metadata: dict[str, str]) -> dict[str, str]:
    for key in metadata:
        if not re.fullmatch(f"({DOMAIN}/)?{NAME}", key):
            raise ValueError(f"Kubernetes does not allow the key {key!r:.80}. Write one such as example.com/team")
    return metadata


def _check_labels(labels: dict[str, str]) -> dict[str, str]:
    for key, value in labels.items():
        if key.startswith(RESERVED_LABELS):
            raise ValueError(f"the label '{key}' is set by hs-assets or by Dagster. Choose another")
        if value and not re.fullmatch(NAME, value):
            raise ValueError(f"write the label '{key}' with at most 63 letters, digits, dots, dashes and underscores")
    return labels


def _check_affinity(affinity: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if not set(affinity) <= set(AFFINITY_KINDS):
        raise ValueError(f"write only {', '.join(AFFINITY_KINDS)}")
    return affinity


def _check_resources(resources: dict[str, str]) -> dict[str, str]:
    for name, amount in resources.items():
        if not re.fullmatch(f"{DOMAIN}/{NAME}|hugepages-[0-9]+[KMG]i|ephemeral-storage", name):
            raise ValueError(f"{name!r:.80} is no extra resource. Name one such as rdma/ib or hugepages-2Mi")
        if not re.fullmatch(r"[0-9]+([KMGT]i|[kMGT])?", amount):
            raise ValueError(f"write the amount of '{name}' as a whole number, or as a size such as 4Gi")
    return resources


ByStage = _by_stage(ALL_STAGES)
MappingByStage = _by_stage(ALL_STAGES, lambda value: not any(isinstance(item, dict) for item in value.values()))
AffinityByStage = _by_stage(ALL_STAGES, lambda value: any(key in AFFINITY_KINDS for key in value))
Metadata = Annotated[dict[str, Annotated[str, BeforeValidator(_boolean_as_text)]], AfterValidator(_check_keys)]
Labels = Annotated[Metadata, AfterValidator(_check_labels)]
Affinity = Annotated[dict[str, JsonValue], AfterValidator(_check_affinity)]
Resources = Annotated[dict[str, str], AfterValidator(_check_resources)]
Size = Annotated[str, BeforeValidator(_check_size)]
Toleration = Annotated[dict[str, str | bool | int], AfterValidator(_normalize_toleration)]


class ClusterSettings(Section):
    gpus: Annotated[dict[str, Annotated[int, Field(ge=0, le=1024)]], _by_stage(GPU_STAGES)] = {}
    """By stage: the number of GPUs for one op. 0 requests none. Default: 1, or the parallel size in `engine_args`."""
    gpus_per_node: int = Field(default=8, ge=1, le=64)
    """The most training ranks in one pod. A draft with more ranks [trains on several
    nodes](training.md#several-nodes)."""
    parallel: Annotated[Literal["auto", "ddp", "fsdp"], AnyCase] = "auto"
    """How training is spread over several GPUs: `ddp` or `fsdp`. `auto` uses FSDP2 for a draft that would fill half of
    a GPU, and otherwise DDP."""
    gpu_resource: str = Field(default="nvidia.com/gpu", pattern=r"^[a-z0-9.-]+/[A-Za-z0-9_.-]+$")
    """The name of the GPU resource in Kubernetes, such as `huawei.com/Ascend910`."""
    chunks_per_op: int = Field(default=1, ge=1, le=10_000)
    """How many chunks of answers or states one op processes, so that they share one load of the target."""
    pending_seconds: PositiveInt = 3600
    """How long to wait for a step's pod to start before the step fails. Time in a queue such as Kueue's does not
    count."""
    cpus: Annotated[dict[str, PositiveFloat], ByStage] = {}
    """By stage: the number of CPUs that the pod requests."""
    memory: Annotated[dict[str, Size], ByStage] = {}
    """By stage: the pod's memory request and limit, such as `64Gi`."""
    shared_memory: Annotated[dict[str, Size], ByStage] = {}
    """By stage: the size of the pod's `/dev/shm`. Default: `8Gi` for GPU stages."""
    max_hours: Annotated[dict[str, Annotated[float, Field(gt=0, le=10**5)]], ByStage] = {}
    """By stage: the number of hours after which Kubernetes ends the Job. Default: 24, or 168 for `draft`."""
    node_selector: Annotated[dict[str, dict[str, str]], MappingByStage] = {}
    """By stage: the pod's `nodeSelector`."""
    tolerations: Annotated[dict[str, list[Toleration]], ByStage] = {}
    """By stage: the pod's `tolerations`."""
    affinity: Annotated[dict[str, Affinity], AffinityByStage] = {}
    """By stage: the pod's `affinity`, as Kubernetes writes it."""
    priority_class: Annotated[dict[str, Annotated[str, Field(pattern=f"^{DOMAIN}$")]], ByStage] = {}
    """By stage: the pod's `priorityClassName`."""
    labels: Annotated[dict[str, Labels], MappingByStage] = {}
    """By stage: labels for the Job and its pods, such as [Kueue's queue](cluster.md#queues-and-autoscalers)."""
    annotations: Annotated[dict[str, Metadata], MappingByStage] = {}
    """By stage: annotations for the Job and its pods."""
    extra_resources: Annotated[dict[str, Resources], MappingByStage] = {}
    """By stage: other resources that each pod requests, such as `{rdma/ib: 1}`."""

    @property
    def ranks(self) -> int:
        """Return the number of training processes, on all nodes together."""
        return self.gpus.get("draft") or 1

    @property
    def nodes(self) -> int:
        """Return the number of nodes that training needs."""
        return math.ceil(self.ranks / self.gpus_per_node)

    @model_validator(mode="after")
    def _require_equal_nodes(self) -> "ClusterSettings":
        if self.ranks % self.nodes:
            raise ValueError(
                f"the draft's {self.ranks} GPUs do not divide among {self.nodes} nodes. Change gpus or gpus_per_node"
            )
        return self
