"""Builds and checks the arguments of `vllm.LLM`. Importing this module loads neither vLLM nor torch."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.engines.vllm.memory import Workload, footprint_of, memory_arguments
from hs_assets.engines.vllm.process_state import inspecting_models_here, restoring_config_classes
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError, suggestion

# These arguments decide what the target computes, so they are set by recipe keys that fingerprints include.
RECIPE_KEYS = {
    "model": "target.model",
    "revision": "target.revision",
    "code_revision": "target.revision",
    "tokenizer_revision": "target.revision",
    "dtype": "target.dtype",
    "trust_remote_code": "target.trust_remote_code",
}


class CannotStart(UserError):
    """vLLM refused the target or its arguments."""

    def __init__(self, cause: Exception, target: Target, key: str) -> None:
        self.reason = " ".join(str(cause).split())[:600] or type(cause).__name__
        super().__init__(f"vLLM could not start {target.model}: {self.reason} (Its arguments go in {key}.)")

    def __reduce__(self) -> tuple[Any, ...]:
        return UserError, self.args  # a child process sends its error to its parent


def check_arguments(engine_args: Mapping[str, Any], key: str, fixed: Mapping[str, Any]) -> None:
    """Raise UserError for an argument that vLLM does not know, or that a recipe key or the stage (`fixed`) sets."""
    vllm = import_vllm()
    known = {field.name for field in dataclasses.fields(vllm.EngineArgs)} | set(inspect.signature(vllm.LLM).parameters)
    for name in engine_args:
        if name in RECIPE_KEYS:
            raise UserError(f"{key} cannot set '{name}'. Set {RECIPE_KEYS[name]} instead.")
        if name in fixed:
            raise UserError(f"{key} cannot set '{name}', which this stage sets itself. Remove it.")
        if name not in known:
            hint = suggestion(name.lstrip("-"), sorted(known), otherwise="It takes the arguments of vllm.LLM.")
            raise UserError(f"{key}: vLLM {vllm.__version__} has no argument '{name}'. {hint}")


def pinned_arguments(target: Target, dtype: str, with_weights: bool = True) -> dict[str, Any]:
    """Return the arguments that decide what the target computes."""
    import torch

    from hs_assets.utils.device import fast_dtype

    if dtype == "auto" and import_vllm().platforms.current_platform.is_cpu():
        dtype = str(fast_dtype(torch.device("cpu"))).removeprefix("torch.")  # most CPUs would emulate the checkpoint's
    model, commit = target.loadable(with_weights)
    revisions = dict.fromkeys(("revision", "code_revision", "tokenizer_revision"), commit)
    return {"model": model, "dtype": dtype, "trust_remote_code": target.trust_remote_code, **revisions}


def model_config(target: Target, dtype: str, engine_args: Mapping[str, Any], key: str) -> Any:
    """Return vLLM's ModelConfig for the target, without loading weights. Raises CannotStart if vLLM refuses it."""
    vllm = import_vllm()
    from vllm.config import ModelConfig

    check_arguments(engine_args, key, {})
    names = {field.name for field in dataclasses.fields(ModelConfig)} - {"max_model_len"}  # each stage sets that
    arguments = {name: value for name, value in engine_args.items() if name in names}
    try:
        with restoring_config_classes(), inspecting_models_here():
            pinned = pinned_arguments(target, dtype, with_weights=False)
            return vllm.EngineArgs(**arguments, **pinned).create_model_config()
    except Exception as error:  # vLLM has no exception type for this
        raise CannotStart(error, target, key) from None


def cpu_defaults(target: Target, max_length: int, engine_args: Mapping[str, Any], captures: bool) -> dict[str, Any]:
    """Return the arguments without which vLLM on a CPU compiles for minutes and takes most of the memory."""
    sequence_bytes = 2 * 4 * target.pin.num_layers * target.pin.hidden_size * max_length  # float32 keys and values
    defaults = {"enforce_eager": True, "kv_cache_memory_bytes": max(256 << 20, 2 * sequence_bytes)}
    if not captures and "max_num_batched_tokens" not in engine_args:
        # On a CPU, vLLM fails on a seeded request whose prompt it splits over two steps. Capture has no seeds.
        defaults["enable_chunked_prefill"] = False
    return defaults


def gpu_defaults(
    target: Target, dtype: str, max_length: int, engine_args: Mapping[str, Any], key: str, workload: Workload
) -> dict[str, Any]:
    """Return the arguments that size vLLM's share of the GPU."""
    import torch

    from hs_assets.target.weights import stored_bytes

    config = model_config(target, dtype, engine_args, key)
    longest = engine_args.get("max_model_len", max_length)
    if not isinstance(longest, int) or longest < 1:  # such as "auto" or "32k", which vLLM works out itself
        longest = config.max_model_len
    _, gpu_bytes = torch.accelerator.get_memory_info()
    return memory_arguments(footprint_of(config, stored_bytes(target), longest), workload, gpu_bytes, engine_args)
