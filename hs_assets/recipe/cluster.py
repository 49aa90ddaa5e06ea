"""The `cluster` section, which decides the resources that each stage gets."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from hs_assets.recipe.section import AnyCase, Section
from hs_assets.recipe.stages import ALL_STAGES, GPU_STAGES
from hs_assets.utils.errors import suggestion


def _by_stage(stages: tuple[str, ...], nested: bool = False) -> BeforeValidator:
    """Return a validator for a mapping from `stages` to values, where a single value stands for all GPU stages.

    `nested` says that a single value is itself a mapping.
    """

    def is_single_value(value: Any) -> bool:
        if not isinstance(value, dict):
            return True
        return nested and not any(isinstance(item, dict) for item in value.values())

    def expand(value: Any) -> Any:
        if is_single_value(value):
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


ByStage = _by_stage(ALL_STAGES)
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
    """How long to wait for a step's pod to start before the step fails."""
    cpus: Annotated[dict[str, PositiveFloat], ByStage] = {}
    """By stage: the number of CPUs that the pod requests."""
    memory: Annotated[dict[str, Size], ByStage] = {}
    """By stage: the pod's memory request and limit, such as `64Gi`."""
    shared_memory: Annotated[dict[str, Size], ByStage] = {}
    """By stage: the size of the pod's `/dev/shm`. Default: `8Gi` for GPU stages."""
    max_hours: Annotated[dict[str, Annotated[float, Field(gt=0, le=10**5)]], ByStage] = {}
    """By stage: the number of hours after which Kubernetes ends the Job. Default: 24, or 168 for `draft`."""
    node_selector: Annotated[dict[str, dict[str, str]], _by_stage(ALL_STAGES, nested=True)] = {}
    """By stage: the pod's `nodeSelector`."""
    tolerations: Annotated[dict[str, list[Toleration]], ByStage] = {}
    """By stage: the pod's `tolerations`."""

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
