"""The one place that starts and stops vLLM. Importing this loads neither vLLM nor torch."""

import dataclasses
import gc
import inspect
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.engines.vllm.memory import Workload, footprint_of, memory_arguments
from hs_assets.engines.vllm.process_state import restoring_threads
from hs_assets.target.pin import Target
from hs_assets.utils.environment import LOOPBACK
from hs_assets.utils.errors import UserError, first_line, suggestion

# They decide what the target computes, so they belong where fingerprints see them.
RECIPE_KEYS = {
    "model": "target.model",
    "revision": "target.revision",
    "code_revision": "target.revision",
    "tokenizer_revision": "target.revision",
    "dtype": "target.dtype",
    "trust_remote_code": "target.trust_remote_code",
}


_running: weakref.WeakKeyDictionary[Any, ExitStack] = weakref.WeakKeyDictionary()  # with what its end undoes


class CannotStart(UserError):
    """vLLM refused the target or its arguments."""

    def __init__(self, cause: Exception, target: Target, key: str) -> None:
        self.reason = " ".join(str(cause).split())[:600] or type(cause).__name__
        super().__init__(f"vLLM could not start {target.model}: {self.reason} (Its arguments go in {key}.)")

    def __reduce__(self) -> tuple[Any, ...]:
        return UserError, self.args  # a child process sends its error to its parent


def model_config(target: Target, dtype: str, engine_args: Mapping[str, Any], key: str) -> Any:
    """Return vLLM's ModelConfig for the target, which loads no weights. Raises CannotStart where vLLM refuses it."""
    vllm = import_vllm()
    from vllm.config import ModelConfig

    _check_arguments(vllm, engine_args, key, {})
    names = {field.name for field in dataclasses.fields(ModelConfig)} - {"max_model_len"}  # each stage has its own
    arguments = {name: value for name, value in engine_args.items() if name in names}
    try:
        with _own_configs_kept():
            return vllm.EngineArgs(**arguments, **_pinned_arguments(target, dtype)).create_model_config()
    except Exception as error:  # vLLM has no exception of its own for this
        raise CannotStart(error, target, key) from None


def start_vllm(
    target: Target,
    dtype: str,
    max_length: int,
    engine_args: Mapping[str, Any],
    key: str,
    workload: Workload | None = None,
    **fixed: Any,
) -> Any:
    """Return a `vllm.LLM`, for `stop_vllm` to end. A process holds one at a time, so this ends any earlier one.

    `engine_args` are the recipe's, under the key `key`. They may replace our defaults, but not the caller's `fixed`.
    """
    vllm = import_vllm()
    from hs_assets.utils.memory import free_memory

    platform = vllm.platforms.current_platform
    if platform.is_unspecified():
        raise UserError("The installed vLLM was not built for any device of this machine. Install a build that is.")
    _check_arguments(vllm, engine_args, key, fixed)
    for earlier in list(_running):
        stop_vllm(earlier)
    free_memory()  # workers in other processes cannot use what this one has cached
    defaults: dict[str, Any] = {"max_model_len": max_length, "use_tqdm_on_load": False}
    try:
        if platform.is_cpu():
            defaults |= _cpu_defaults(target, max_length)
            if "kv_transfer_config" not in fixed and "max_num_batched_tokens" not in engine_args:
                # On a CPU, vLLM fails on a seeded request whose prompt it splits over two steps. Capture has no seeds.
                defaults["enable_chunked_prefill"] = False
        else:
            defaults |= _gpu_defaults(target, dtype, max_length, engine_args, key, workload or Workload())
        with environment(LOOPBACK), _own_configs_kept(), _no_progress_bars(), ExitStack() as undo:
            undo.enter_context(restoring_threads())
            llm = vllm.LLM(**{**defaults, **engine_args, **fixed}, **_pinned_arguments(target, dtype))
            _running[llm] = undo.pop_all()
        return llm
    except UserError:
        raise
    except Exception as error:  # vLLM has no exception of its own for this
        problem = CannotStart(error, target, key)
    _release()  # outside the handler, whose traceback holds the half-built engine
    raise problem


def stop_vllm(llm: Any) -> None:
    """End its workers and free its device memory, whoever still refers to it."""
    if engine := vars(llm).get("llm_engine"):
        with _running.pop(llm):
            engine.engine_core.shutdown()
            vars(llm).clear()
        del engine
        _release()


@contextmanager
def running_vllm(*arguments: Any, **options: Any) -> Iterator[Any]:
    """Yield what `start_vllm` returns for the same arguments, and stop it afterwards."""
    llm = start_vllm(*arguments, **options)
    try:
        yield llm
    finally:
        stop_vllm(llm)


def step_vllm(llm: Any) -> list[Any]:
    """One step's outputs."""
    try:
        return list(llm.llm_engine.step())
    except Exception as error:  # a full device or a dead worker raises anything
        raise UserError(
            f"vLLM failed while it ran the target: {first_line(error)} (If it ran out of memory, lower "
            "gpu_memory_utilization or max_num_batched_tokens in engine_args.)"
        ) from None


@contextmanager
def environment(defaults: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextmanager
def _own_configs_kept() -> Iterator[None]:
    """vLLM swaps its config classes for those of some families, which transformers could then no longer load."""
    from transformers import CONFIG_MAPPING

    before = dict(CONFIG_MAPPING._extra_content)
    try:
        yield
    finally:
        CONFIG_MAPPING._extra_content = before


def _check_arguments(vllm: Any, engine_args: Mapping[str, Any], key: str, fixed: Mapping[str, Any]) -> None:
    known = {field.name for field in dataclasses.fields(vllm.EngineArgs)} | set(inspect.signature(vllm.LLM).parameters)
    for name in engine_args:
        if name in RECIPE_KEYS:
            raise UserError(f"{key} cannot set '{name}'. Set {RECIPE_KEYS[name]} instead.")
        if name in fixed:
            raise UserError(f"{key} cannot set '{name}', which this stage sets itself. Remove it.")
        if name not in known:
            hint = suggestion(name.lstrip("-"), sorted(known))
            hint = hint if hint.startswith("Did") else "It takes the arguments of vllm.LLM."
            raise UserError(f"{key}: vLLM {vllm.__version__} has no argument '{name}'. {hint}")


def _pinned_arguments(target: Target, dtype: str) -> dict[str, Any]:
    """Return the arguments that decide what the target computes."""
    import torch

    from hs_assets.utils.device import fast_dtype

    if dtype == "auto" and import_vllm().platforms.current_platform.is_cpu():
        dtype = str(fast_dtype(torch.device("cpu"))).removeprefix("torch.")  # most CPUs would emulate the checkpoint's
    revisions = dict.fromkeys(("revision", "code_revision", "tokenizer_revision"), target.pin.commit)
    return {"model": target.model, "dtype": dtype, "trust_remote_code": target.trust_remote_code, **revisions}


def _cpu_defaults(target: Target, max_length: int) -> dict[str, Any]:
    """Return arguments without which vLLM compiles for minutes and takes most of the machine's memory."""
    sequence_bytes = 2 * 4 * target.pin.num_layers * target.pin.hidden_size * max_length  # float32 keys and values
    return {"enforce_eager": True, "kv_cache_memory_bytes": max(256 << 20, 2 * sequence_bytes)}


def _gpu_defaults(
    target: Target, dtype: str, max_length: int, engine_args: Mapping[str, Any], key: str, workload: Workload
) -> dict[str, Any]:
    """Return the arguments that size vLLM's share of the device."""
    import torch

    from hs_assets.target.weights import stored_bytes

    config = model_config(target, dtype, engine_args, key)
    longest = engine_args.get("max_model_len", max_length)
    if not isinstance(longest, int) or longest < 1:  # such as "auto" or "32k", which vLLM works out itself
        longest = config.max_model_len
    _, card_bytes = torch.accelerator.get_memory_info()
    return memory_arguments(footprint_of(config, stored_bytes(target), longest), workload, card_bytes, engine_args)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """Hide the bars of vLLM's warm-up and graph capture, for which it has no setting."""
    from tqdm import tqdm

    construct = tqdm.__init__

    def hidden(bar: Any, *arguments: Any, **options: Any) -> None:
        construct(bar, *arguments, **options | {"disable": True})

    tqdm.__init__ = hidden
    try:
        with environment({"TQDM_DISABLE": "1"}):  # for workers in other processes
            yield
    finally:
        tqdm.__init__ = construct


def _release() -> None:
    from torch._dynamo.convert_frame import _bytecode_hooks
    from vllm.distributed import cleanup_dist_env_and_memory

    # Each compiled model leaves a hook with torch that holds its weights. vLLM 0.33 looks for them too late.
    for key in [key for key, hook in _bytecode_hooks.items() if hook.__module__.startswith("vllm.")]:
        del _bytecode_hooks[key]
    gc.collect()
    cleanup_dist_env_and_memory()
