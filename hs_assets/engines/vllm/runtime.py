"""Starts, steps and stops vLLM. No other module does. Importing this one loads neither vLLM nor torch."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from hs_assets.engines.vllm.arguments import CannotStart, check_arguments, cpu_defaults, gpu_defaults, pinned_arguments
from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.engines.vllm.memory import Workload
from hs_assets.engines.vllm.process_state import (
    inspecting_models_here,
    no_progress_bars,
    release_device,
    restoring_config_classes,
    restoring_threads,
)
from hs_assets.target.pin import Target
from hs_assets.utils.environment import LOOPBACK, environment, environment_defaults
from hs_assets.utils.errors import UserError, first_line

# Each running `vllm.LLM`, with what must be undone when it stops.
_running: weakref.WeakKeyDictionary[Any, ExitStack] = weakref.WeakKeyDictionary()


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
    check_arguments(engine_args, key, fixed)
    for earlier in list(_running):
        stop_vllm(earlier)
    free_memory()  # workers in other processes cannot use what this one has cached
    defaults: dict[str, Any] = {"max_model_len": max_length, "use_tqdm_on_load": False}
    try:
        if platform.is_cpu():
            defaults |= cpu_defaults(target, max_length, engine_args, captures="kv_transfer_config" in fixed)
        else:
            defaults |= gpu_defaults(target, dtype, max_length, engine_args, key, workload or Workload())
        # Loopback holds only while vLLM starts, since training on several machines may follow in this process.
        with environment_defaults(LOOPBACK), restoring_config_classes(), no_progress_bars(), ExitStack() as undo:
            undo.enter_context(restoring_threads())
            # vLLM points this at a folder for its own config, where a trainer would not find what it compiled before.
            undo.enter_context(environment({}, also_restore=["TORCHINDUCTOR_CACHE_DIR"]))
            with inspecting_models_here():
                llm = vllm.LLM(**{**defaults, **engine_args, **fixed}, **pinned_arguments(target, dtype))
            _running[llm] = undo.pop_all()
        return llm
    except UserError:
        raise
    except Exception as error:  # vLLM has no exception type for this
        problem = CannotStart(error, target, key)
    release_device()  # outside the handler, whose traceback holds the half-built engine
    raise problem


def stop_vllm(llm: Any) -> None:
    """End the workers of a `vllm.LLM` and free its device memory, even if other objects still refer to it."""
    undo = _running.pop(llm, None)
    if undo is None:  # it has stopped, or a finalizer has called this while it is stopping
        return
    with undo:
        llm.llm_engine.engine_core.shutdown()
        vars(llm).clear()
    release_device()


@contextmanager
def running_vllm(*arguments: Any, **options: Any) -> Iterator[Any]:
    """Yield what `start_vllm` returns for the same arguments, and stop it afterwards."""
    llm = start_vllm(*arguments, **options)
    try:
        yield llm
    finally:
        stop_vllm(llm)


def step_vllm(llm: Any) -> list[Any]:
    """Run one step of vLLM's scheduler, and return its outputs."""
    try:
        return list(llm.llm_engine.step())
    except Exception as error:  # a full device or a dead worker may raise any type
        raise UserError(
            f"vLLM failed while it ran the target: {first_line(error)} (If it ran out of memory, lower "
            "gpu_memory_utilization or max_num_batched_tokens in engine_args.)"
        ) from None
