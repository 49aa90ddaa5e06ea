"""The keys that decide what each stage gets on Kubernetes."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from hs_assets.recipe.section import AnyCase, Section
from hs_assets.utils.errors import suggestion

GPU_STAGES = ("answers", "states", "draft", "evaluation", "release")
ALL_STAGES = ("source", "conversations", "tokens", *GPU_STAGES)


def _by_stage(stages: tuple[str, ...], nested: bool = False) -> BeforeValidator:
    """One value stands for the stages that use a GPU. `nested` says that a value is itself a mapping."""

    def expand(value: Any) -> Any:
        if not isinstance(value, dict) or (nested and not any(isinstance(own, dict) for own in value.values())):
            return dict.fromkeys(GPU_STAGES, value)
        for key in value:
            if key not in stages:
                raise ValueError(f"write stages as its keys, not '{key}'. {suggestion(str(key), stages)[:-1]}")
        return value

    return BeforeValidator(expand)


def _size(value: Any) -> str:
    if not re.fullmatch(r"[1-9][0-9]*(\.[0-9]+)?[MGT]i?", str(value)):
        raise ValueError("write a size as Kubernetes does, such as 64Gi")
    return value


def _toleration(value: dict[str, Any]) -> dict[str, Any]:
    if not set(value) <= {"key", "operator", "value", "effect", "tolerationSeconds"}:
        raise ValueError("write only key, operator, value, effect and tolerationSeconds")
    # Kubernetes takes only text, and YAML reads `value: true` or `value: 1` as something else.
    texts = {key: str(own).lower() for key, own in value.items() if isinstance(own, int) and key != "tolerationSeconds"}
    return value | texts


ByStage = _by_stage(ALL_STAGES)
Size = Annotated[str, BeforeValidator(_size)]
Toleration = Annotated[dict[str, str | bool | int], AfterValidator(_toleration)]


class ClusterSettings(Section):
    gpus: Annotated[dict[str, Annotated[int, Field(ge=0, le=1024)]], _by_stage(GPU_STAGES)] = {}
    """By stage: devices for one op. 0 asks for none. Default: 1, or what vLLM is told to use."""
    gpus_per_node: int = Field(default=8, ge=1, le=64)
    """The most ranks in one pod. A draft that has more [trains on several nodes](scale.md#several-nodes)."""
    parallel: Annotated[Literal["auto", "ddp", "fsdp"], AnyCase] = "auto"
    """How ranks hold the draft: `ddp` or `fsdp`. `auto` is FSDP2 for a draft that would fill half of a GPU."""
    gpu_resource: str = Field(default="nvidia.com/gpu", pattern=r"^[a-z0-9.-]+/[A-Za-z0-9_.-]+$")
    """Their name in Kubernetes, such as `huawei.com/Ascend910`."""
    chunks_per_op: int = Field(default=1, ge=1, le=10_000)
    """Chunks of answers or states for one load of the target."""
    pending_seconds: PositiveInt = 3600
    """How long a step's pod may fail to start."""
    cpus: Annotated[dict[str, PositiveFloat], ByStage] = {}
    """By stage: the request for CPUs."""
    memory: Annotated[dict[str, Size], ByStage] = {}
    """By stage: the request and the limit, such as `64Gi`."""
    shared_memory: Annotated[dict[str, Size], ByStage] = {}
    """By stage: the size of `/dev/shm`. Default: `8Gi` on GPU stages."""
    max_hours: Annotated[dict[str, Annotated[float, Field(gt=0, le=10**5)]], ByStage] = {}
    """By stage: when a Job is ended. Default: 24, or 168 for `draft`."""
    node_selector: Annotated[dict[str, dict[str, str]], _by_stage(ALL_STAGES, nested=True)] = {}
    """By stage: as in a pod's spec."""
    tolerations: Annotated[dict[str, list[Toleration]], ByStage] = {}
    """By stage: as in a pod's spec."""

    @property
    def ranks(self) -> int:
        """The processes that train a draft, on all nodes together."""
        return self.gpus.get("draft") or 1

    @property
    def nodes(self) -> int:
        return -(-self.ranks // self.gpus_per_node)

    @model_validator(mode="after")
    def _nodes_are_alike(self) -> "ClusterSettings":
        if self.ranks % self.nodes:
            raise ValueError(
                f"the draft's {self.ranks} GPUs do not divide among {self.nodes} nodes. Change gpus or gpus_per_node"
            )
        return self
