"""The keys that decide how states are captured and kept."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, StrictBool, StrictInt, field_validator, model_validator

from hs_assets.recipe.section import AnyCase, Engine, Section


class StateSettings(Section):
    engine: Engine = "auto"
    """`vllm` or `torch`. `auto` is vLLM where it is installed."""
    engine_args: dict[str, JsonValue] = {}
    """Arguments of `vllm.LLM`, such as `tensor_parallel_size`."""
    layers: Literal["eagle", "dflash"] | list[StrictInt] = "eagle"
    """`dflash`, or a list of ids. Id `k` is the output of layer `k`, counted from 0. `[]` keeps the last state
    alone, the default for `mtp`."""
    codec: Annotated[Literal["bf16", "int8", "int4"], AnyCase] = "int8"
    """`bf16` or `int4`."""
    keep: StrictBool = True
    """`false` [stores no states](scale.md#training-with-no-stored-states): the engine feeds the trainer, in `bf16`."""
    gpus: list[Annotated[int, Field(ge=0, lt=64)]] | None = Field(default=None, min_length=1)
    """With `keep: false`, the GPUs of each node that run the engine, counted from 0. Default: the trainer's."""
    buffer_gib: float = Field(default=4.0, gt=0, le=4096)
    """With `keep: false`, the most memory that states on their way to the trainer take on a node."""

    @property
    def model_changes(self) -> dict[str, JsonValue]:
        """The engine's arguments that make it compute another model than the target's files hold."""
        names = (
            "quantization",
            "quantization_config",
            "hf_overrides",
            "hf_config_path",
            "kv_cache_dtype",
            "load_format",
        )
        return (
            {} if self.engine == "torch" else {key: self.engine_args[key] for key in names if key in self.engine_args}
        )

    @model_validator(mode="before")
    @classmethod
    def _unkept_states_are_exact(cls, keys: Any) -> Any:
        return {**keys, "codec": "bf16"} if isinstance(keys, dict) and keys.get("keep") is False else keys

    @field_validator("gpus")
    @classmethod
    def _distinct(cls, gpus: list[int] | None) -> list[int] | None:
        if gpus and len(set(gpus)) < len(gpus):
            raise ValueError("name each GPU once")
        return gpus

    @field_validator("layers", mode="before")
    @classmethod
    def _preset_or_ids(cls, value: Any) -> Any:
        """Also takes ModelOpt's spelling of a list, `2,5,8`."""
        if isinstance(value, str) and value.strip().lower() in ("eagle", "dflash"):
            return value.strip().lower()
        try:
            items = value if isinstance(value, list) else str(value).split(",")
            return sorted(int(str(item)) for item in items if str(item).strip())
        except ValueError:
            raise ValueError("write eagle, dflash or a list of layer ids, such as [2, 5, 8]") from None
