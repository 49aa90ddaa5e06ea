"""The keys that decide how states are captured and kept."""

from typing import Annotated, Any, Literal

from pydantic import JsonValue, StrictInt, field_validator

from hs_assets.recipe.section import AnyCase, Engine, Section


class StateSettings(Section):
    engine: Engine = "auto"
    """`vllm` or `torch`. `auto` is vLLM where it is installed."""
    engine_args: dict[str, JsonValue] = {}
    """Arguments of `vllm.LLM`, such as `tensor_parallel_size`."""
    layers: Literal["eagle", "dflash"] | list[StrictInt] = "eagle"
    """`dflash`, or a list of ids. Id `k` is the output of layer `k`, counted from 0."""
    codec: Annotated[Literal["bf16", "int8", "int4"], AnyCase] = "int8"
    """`bf16` or `int4`."""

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
