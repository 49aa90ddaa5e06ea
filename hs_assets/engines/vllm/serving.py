"""Serves a draft in vLLM for the evaluation, and changes how it drafts without starting vLLM again.

Importing this module loads neither vLLM nor torch. The changes use vLLM's internals, so the tests run them on each
supported release. Where they do not apply, an engine keeps the one draft length that it started with.
"""

import dataclasses
import importlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hs_assets.engines.base import EngineSetup
from hs_assets.engines.vllm.arguments import model_config
from hs_assets.engines.vllm.generate import VllmGenerationEngine
from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.engines.vllm.memory import Workload
from hs_assets.engines.vllm.runtime import start_vllm

SEQUENCES = 256  # that vLLM runs at once. More would need more CUDA graphs, and so a longer start
CACHE_TOKENS = 2**18  # enough for that many requests of a usual length. Longer ones wait their turn
GRAPH_TOKENS = 512  # the largest batch for which vLLM records a CUDA graph by default, on every GPU
PREFILL_GRAPH_TOKENS = [16, 32, 64, 96, 128, 192, 256, 384, GRAPH_TOKENS]
# vLLM's lossless options for requests with a temperature.
PROBABILISTIC = {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}
# In a server, a draft length of 0 still runs the draft over each new token, to keep its cache current.
IDLE_DRAFT = -1


@dataclass(frozen=True)
class Speculation:
    """A draft, and the ways in which an engine should be able to serve it."""

    method: str
    folder: str
    length: int  # the draft length that the engine starts with
    other_lengths: frozenset[int] = frozenset()  # to change to later. 0 is the target alone
    probabilistic: bool = False  # whether to allow for `use_probabilistic_drafts`
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # further keys of vLLM's `speculative_config`

    def fixed(self, length: int) -> "Speculation":
        """Return the same draft at this one length."""
        return Speculation(self.method, self.folder, length)


class VllmServingEngine(VllmGenerationEngine):
    """A generation engine with a draft, whose replies say what each step accepted. Change it only while it is idle."""

    def __init__(self, setup: EngineSetup, speculation: Speculation | None, concurrency: int) -> None:
        """Start vLLM, with CUDA graphs for up to `concurrency` requests at each of the draft lengths."""
        super().__init__(_start(setup, speculation, concurrency))
        self._scheduler = self._llm.llm_engine.engine_core.engine_core.scheduler
        self.can_change_length = self._scheduler.dynamic_sd_lookup is not None
        self.can_be_probabilistic = bool(speculation and speculation.probabilistic)
        if speculation:
            self._llm.collective_rpc(_fix_cpu_rejection_sampler)
            self.set_draft_length(speculation.length)
        if self.can_be_probabilistic:
            self.use_probabilistic_drafts(False)

    def set_draft_length(self, length: int) -> None:
        """Draft this many tokens at every batch size. With 0 the draft does not run at all, unlike with IDLE_DRAFT."""
        if self.can_change_length:
            self._scheduler.dynamic_sd_lookup = [max(length, 0)] * len(self._scheduler.dynamic_sd_lookup)
            self._llm.collective_rpc(_attach_draft, args=(length != 0,))

    def use_probabilistic_drafts(self, enabled: bool) -> None:
        """Serve with the PROBABILISTIC options, or with vLLM's defaults: greedy drafts, verified token by token."""
        self._llm.collective_rpc(_use_probabilistic_drafts, args=(enabled,))

    def abort(self, keys: Iterable[int]) -> None:
        """Drop these unfinished requests."""
        self._llm.llm_engine.abort_request([str(key) for key in keys])


def load_serving(setup: EngineSetup, speculation: Speculation | None, concurrency: int) -> VllmServingEngine:
    """Return an engine that serves the draft, or the target alone. It can change its draft length if vLLM allows."""
    if not speculation or not speculation.other_lengths:
        return VllmServingEngine(setup, speculation, concurrency)
    if _may_change_length(setup, speculation, concurrency):
        from vllm.config import SpeculativeConfig

        probabilistic = speculation.probabilistic and _has_field(SpeculativeConfig, "draft_temperature_scale")
        engine = VllmServingEngine(setup, replace(speculation, probabilistic=probabilistic), concurrency)
        if engine.can_change_length or speculation.length >= max(speculation.other_lengths):
            return engine
        engine.close()  # vLLM has dropped the schedule, and would always draft the longest length
    return VllmServingEngine(setup, speculation.fixed(speculation.length), concurrency)


def _may_change_length(setup: EngineSetup, speculation: Speculation, concurrency: int) -> bool:
    """Return whether the schedule of `_speculative_config` fits, and the target keeps no recurrent state.

    vLLM rolls such a state back by the draft length, which has never been changed under it in our tests.
    """
    sequences = setup.engine_args.get("max_num_seqs")
    if sequences and sequences < concurrency + len(speculation.other_lengths):
        return False
    return not model_config(setup.target, setup.dtype, setup.engine_args, setup.key).is_hybrid


def _start(setup: EngineSetup, speculation: Speculation | None, concurrency: int) -> Any:
    arguments = {**setup.engine_args, "enable_prefix_caching": False}  # timings repeat their prompts
    sequences = max(SEQUENCES, concurrency + len(speculation.other_lengths if speculation else ()))
    if "max_num_batched_tokens" not in arguments:  # vLLM wants that to be at least `max_num_seqs`
        arguments.setdefault("max_num_seqs", sequences)
    config = _speculative_config(speculation, concurrency) if speculation else None
    if graphs := _graph_sizes(concurrency, config["num_speculative_tokens"] if config else 0):
        arguments.setdefault("compilation_config", graphs)
    return start_vllm(
        setup.target,
        setup.dtype,
        setup.max_length,
        arguments,
        setup.key,
        Workload(tokens=max(concurrency * setup.max_length, min(sequences * setup.max_length, CACHE_TOKENS))),
        speculative_config=config,
        per_request_spec_decode_metrics="detailed" if speculation else "none",
    )


def _speculative_config(speculation: Speculation, concurrency: int) -> dict[str, Any]:
    """Return vLLM's `speculative_config`.

    vLLM records a draft length's CUDA graphs up to the largest batch size that its schedule gives that length. So each
    other length gets one batch size from `concurrency` upwards. `set_draft_length` replaces the schedule itself.
    """
    length = speculation.length
    config: dict[str, Any] = {
        "method": speculation.method,
        "model": speculation.folder,
        "num_speculative_tokens": max([length, *speculation.other_lengths]),
        **speculation.options,
    }
    if speculation.other_lengths:
        tiers = enumerate([*sorted(speculation.other_lengths), length], concurrency)
        schedule = [(1 if size == concurrency else size, size, drafted) for size, drafted in tiers]
        config["num_speculative_tokens_per_batch_size"] = schedule
    if speculation.probabilistic:
        # Any scale but 0 and 1 gives the draft temperatures of its own, which `_use_probabilistic_drafts` then sets.
        config |= PROBABILISTIC | {"draft_temperature_scale": 0.5}
    return config


def _graph_sizes(concurrency: int, longest_draft: int) -> dict[str, Any] | None:
    """Return a `compilation_config` with a few CUDA graphs in place of vLLM's hundreds, or None for its defaults.

    Those are kept where a timed batch is so large that a server may have no graph for it.
    """
    import_vllm()
    from vllm.config import CompilationConfig

    if concurrency * (longest_draft + 1) > GRAPH_TOKENS:
        return None
    if not _has_field(CompilationConfig, "decode_cudagraph_capture_request_sizes"):
        return None
    return {
        "decode_cudagraph_capture_request_sizes": sorted({1, 2, 4, 8, 16, 32, 64, 128, SEQUENCES, concurrency}),
        "max_decode_cudagraph_capture_tokens": GRAPH_TOKENS,
        "prefill_cudagraph_capture_token_sizes": PREFILL_GRAPH_TOKENS,
    }


def _has_field(config_class: Any, name: str) -> bool:
    return any(field.name == name for field in dataclasses.fields(config_class))


# The rest runs in each of vLLM's workers.


def _fix_cpu_rejection_sampler(worker: Any) -> None:
    """Give verification each request's temperature and top_p. vLLM 0.33's CPU kernel for that copies only integers."""
    if worker.device.type != "cpu" or _is_runner_v2(worker):
        return

    def expand(values: Any, ends: Any, tokens: int, replace_from: int = 0, replace_to: int = 0) -> Any:
        counts = ends.diff(prepend=ends.new_zeros(1))
        return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)

    rejection_sampler: Any = importlib.import_module("vllm.v1.sample.rejection_sampler")
    rejection_sampler.expand_batch_to_tokens = expand


def _is_runner_v2(worker: Any) -> bool:
    return hasattr(worker.model_runner, "speculator")


def _attach_draft(worker: Any, attached: bool) -> None:
    """Hide the draft from the model runner, which then steps as it does without one, or give the draft back."""
    runner = worker.model_runner
    hidden = {"speculator": None, "num_speculative_steps": 0} if _is_runner_v2(worker) else {"speculative_config": None}
    vars(runner).update(vars(runner).pop("hs_assets_draft", {}))
    if not attached:
        runner.hs_assets_draft = {name: getattr(runner, name) for name in hidden}
        vars(runner).update(hidden)


def _use_probabilistic_drafts(worker: Any, enabled: bool) -> None:
    """Set the draft's temperature to the request's or to 0, and verify accordingly."""
    runner = worker.model_runner
    sampler = vars(runner).setdefault("hs_assets_rejection_sampler", runner.rejection_sampler)
    sampler.use_block_verification = enabled
    runner.rejection_sampler = sampler if enabled else partial(_verify_greedy_drafts, sampler)
    runner.sampler.sampling_states.draft_temperature_scale = float(enabled)


def _verify_greedy_drafts(sampler: Any, logits: Any, batch: Any, draft_logits: Any) -> Any:
    return sampler(logits, batch, None)
