"""The `states` section, which decides how the target's hidden states are captured and stored."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, StrictBool, StrictInt, field_validator, model_validator

from hs_assets.recipe.engines import reads_engine_args
from hs_assets.recipe.section import AnyCase, EngineName, Section

LAYER_PRESETS = ("eagle", "dflash")
# Arguments of vLLM that make it run a different model from the one in the target's files.
MODEL_CHANGING_ARGUMENTS = (
    "quantization",
    "quantization_config",
    "hf_overrides",
    "hf_config_path",
    "kv_cache_dtype",
    "load_format",
)


class StateSettings(Section):
    engine: EngineName = "auto"
    """The engine that captures the target's hidden states: `vllm` or `torch`. `auto` takes [the one that
    finishes first](targets.md#choose-an-engine)."""
    engine_args: dict[str, JsonValue] = {}
    """Arguments for `vllm.LLM`, such as `tensor_parallel_size`."""
    layers: Literal["eagle", "dflash"] | list[StrictInt] = "eagle"
    """The layers whose hidden states are captured: `eagle`, `dflash`, or a list of ids. Id `k` is the output of layer
    `k`, counted from 0. `[]` captures only the final hidden state, and is the default for `mtp`."""
    codec: Annotated[Literal["bf16", "int8", "int4"], AnyCase] = "int4"
    """The format in which states are stored: `int4`, `int8` or `bf16`."""
    keep: StrictBool = True
    """`false` [stores no states](training.md#training-with-no-stored-states). The engine then sends them straight to
    the trainer, in `bf16`."""
    gpus: list[Annotated[int, Field(ge=0, lt=64)]] | None = Field(default=None, min_length=1)
    """With `keep: false`, the GPUs of each node that run the engine, counted from 0. Default: the trainer's GPUs."""
    buffer_gib: float = Field(default=4.0, gt=0, le=4096)
    """With `keep: false`, the most memory on each node, in GiB, for states that are waiting for the trainer."""

    @property
    def model_changes(self) -> dict[str, JsonValue]:
        """Return the engine arguments that change the model, and so belong in the fingerprint of the states."""
        if not reads_engine_args(self.engine):
            return {}
        return {key: self.engine_args[key] for key in MODEL_CHANGING_ARGUMENTS if key in self.engine_args}

    @model_validator(mode="before")
    @classmethod
    def _use_bf16_when_not_stored(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and keys.get("keep") is False:
            return {**keys, "codec": "bf16"}
        return keys

    @field_validator("gpus")
    @classmethod
    def _refuse_repeated_gpus(cls, gpus: list[int] | None) -> list[int] | None:
        if gpus and len(set(gpus)) < len(gpus):
            raise ValueError("name each GPU once")
        return gpus

    @field_validator("layers", mode="before")
    @classmethod
    def _parse_layers(cls, value: Any) -> Any:
        """Return a preset's name or the sorted layer ids. ModelOpt's spelling of a list, `2,5,8`, is accepted too."""
        if isinstance(value, str) and value.strip().lower() in LAYER_PRESETS:
            return value.strip().lower()
        try:
            items = value if isinstance(value, list) else str(value).split(",")
            return sorted(int(str(item)) for item in items if str(item).strip())
        except ValueError:
            raise ValueError(f"write {', '.join(LAYER_PRESETS)} or a list of layer ids, such as [2, 5, 8]") from None
