"""Captures hidden states from vLLM, whose queue is kept full from the first batch to the last."""

import functools
import math
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from hs_assets.engines.capture import CaptureRequest, CaptureResult
from hs_assets.engines.capture_check import TOP_LOGPROBS, CaptureCheck
from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.engines.vllm.memory import Workload
from hs_assets.engines.vllm.runtime import start_vllm, step_vllm, stop_vllm
from hs_assets.store.specs import StateSpec
from hs_assets.target.pin import Target
from hs_assets.utils.environment import environment_defaults
from hs_assets.utils.errors import UserError, first_line

KEY = "states.engine_args"
GPU_BATCH_TOKENS = 16384
SHARE_BESIDE_CODEC = 0.85  # vLLM's share of a GPU
SHARE_BESIDE_TRAINER = 0.5
STEPS_AHEAD = 4  # of tokens in vLLM's queue: two steps in flight, and two more before their states are gathered
IDLE_STEPS = 1000  # in a row, after which a result counts as lost
# These arguments would leave part of a request's states with other workers than the first.
SPLITTING = ("pipeline_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size")
START_ENVIRONMENT = {
    # vLLM wants room for one token after the longest prompt, even past the target's last position.
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    # It would compile float8 kernels for every batch size, but almost all of our batches are full.
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}


@dataclass(frozen=True)
class _SentBatch:
    """A batch in vLLM's queue. Each sample is one request of vLLM, named by its key."""

    request: CaptureRequest
    keys: range
    tokens: int


class VllmCaptureEngine:
    """A capture engine that prefills each sample in vLLM, and takes its states through `connector.py`."""

    name = "vllm"

    def __init__(
        self,
        target: Target,
        spec: StateSpec,
        engine_args: Mapping[str, Any],
        max_length: int,
        check: CaptureCheck | None = None,
        beside_trainer: bool = False,
    ) -> None:
        _refuse_split_states(engine_args)
        vllm = import_vllm()
        from hs_assets.engines.vllm import connector

        platform = vllm.platforms.current_platform
        llm = _start(target, spec, engine_args, max_length, beside_trainer)
        self._llm = llm
        self._stop = weakref.finalize(self, stop_vllm, llm)
        llm.apply_model(functools.partial(connector.use_final_norm, num_layers=spec.num_layers))
        self.check = check
        self.batch_tokens = min(2048 if platform.is_cpu() else GPU_BATCH_TOKENS, 2**26 // math.prod(spec.shape))
        self.token_bytes = math.prod(spec.shape) * llm.model_config.dtype.itemsize
        self._buffer = connector.RECEIVE_BUFFER
        self._shape = spec.shape
        self._longest = min(llm.model_config.max_model_len - 1, llm.model_config.get_and_verify_max_len(None))
        self._queue_tokens = STEPS_AHEAD * llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self._device = accelerator if accelerator and accelerator.type == platform.device_type else torch.device("cpu")
        self._params = functools.partial(vllm.SamplingParams, max_tokens=1, temperature=0, detokenize=False)

    def stream(self, requests: Iterable[CaptureRequest], held_tokens: int) -> Generator[CaptureResult, None, None]:
        buffer = self._buffer
        requests = iter(requests)
        sent: deque[_SentBatch] = deque()
        logprobs: dict[int, dict[int, float]] = {}  # by key
        next_key = buffer.wanted.stop
        try:
            while True:
                while _tokens_behind_first(sent) < self._queue_tokens:
                    request = next(requests, None)
                    if request is None:
                        break
                    keys = range(next_key, next_key + len(request.samples))
                    next_key = keys.stop
                    sent.append(_SentBatch(request, keys, sum(map(len, request.samples))))
                    self._send(sent[-1])
                if not sent:
                    return
                buffer.wanted = _keys_that_fit(sent, held_tokens)
                self._wait(sent[0], logprobs)
                yield self._collect(sent.popleft(), logprobs)
        finally:
            buffer.wanted = range(next_key, next_key)
            buffer.arrived.clear()
            if sent and vars(self._llm):  # which is empty once vLLM has stopped
                self._llm.llm_engine.abort_request([str(key) for batch in sent for key in batch.keys])

    def close(self) -> None:
        self._stop()
        if self.check:
            self.check.close()

    def _send(self, batch: _SentBatch) -> None:
        for row, (key, input_ids) in enumerate(zip(batch.keys, batch.request.samples, strict=True)):
            if len(input_ids) > self._longest:
                raise UserError(
                    f"A sample has {len(input_ids)} tokens, but vLLM runs this target on at most {self._longest}. "
                    f"Set tokens.max_length: {self._longest}."
                )
            params = self._params(
                logprobs=TOP_LOGPROBS if row in batch.request.probed else None,
                extra_args={"kv_transfer_params": {"key": key}},
            )
            try:
                prompt = {"type": "token", "prompt_token_ids": input_ids.tolist()}
                self._llm.llm_engine.add_request(str(key), prompt, params)
            except Exception as error:
                raise UserError(f"vLLM refused a sample: {first_line(error)}") from None

    def _wait(self, batch: _SentBatch, logprobs: dict[int, dict[int, float]]) -> None:
        """Step vLLM until the batch's states have arrived, and add any log-probabilities that come to `logprobs`."""
        buffer = self._buffer
        idle = 0
        while missing := sum(key not in buffer.arrived for key in batch.keys):
            if idle == IDLE_STEPS:
                raise UserError(
                    f"vLLM returned no states for {missing} of a batch's {len(batch.keys)} samples, so their chunk was "
                    "not committed. Run again with VLLM_LOGGING_LEVEL=INFO to see why, or set states.engine: torch."
                )
            before = buffer.activity
            outputs = step_vllm(self._llm)
            idle = idle + 1 if buffer.activity == before else 0
            for output in outputs:
                if positions := output.outputs[0].logprobs:
                    values = {token: entry.logprob for token, entry in positions[0].items()}
                    logprobs[int(output.request_id)] = {t: value for t, value in values.items() if value != -math.inf}

    def _collect(self, batch: _SentBatch, logprobs: dict[int, dict[int, float]]) -> CaptureResult:
        """Take the batch's states out of the receive buffer, and check that they belong to its tokens."""
        pieces = []
        for key, input_ids in zip(batch.keys, batch.request.samples, strict=True):
            returned, states = self._buffer.arrived.pop(key)
            if not np.array_equal(returned, input_ids):
                raise UserError("vLLM returned states for other tokens than it was given. Set states.engine: torch.")
            if states.shape != (len(input_ids), *self._shape):
                raise UserError(
                    f"vLLM returned states of shape {tuple(states.shape)} for a sample of {len(input_ids)} tokens, "
                    "so its chunk was not committed. Set states.engine: torch."
                )
            pieces.append(states.to(self._device))
        if any(batch.keys[row] not in logprobs for row in batch.request.probed):
            raise UserError("vLLM returned no log-probabilities for the capture check. Set states.engine: torch.")
        return CaptureResult(torch.cat(pieces), {row: logprobs.pop(batch.keys[row]) for row in batch.request.probed})


def _refuse_split_states(engine_args: Mapping[str, Any]) -> None:
    for name in SPLITTING:
        if engine_args.get(name, 1) != 1:
            raise UserError(
                f"vLLM cannot give states with '{name}'. In states.engine_args, use tensor_parallel_size instead. "
                "answers.engine_args and evaluation.engine_args may keep it."
            )


def _start(
    target: Target, spec: StateSpec, engine_args: Mapping[str, Any], max_length: int, beside_trainer: bool
) -> Any:
    """Return a `vllm.LLM` that writes the states in `spec` to its cache, where our connector reads them."""
    platform = import_vllm().platforms.current_platform
    from hs_assets.engines.vllm import connector

    # vLLM counts the embedding as layer 0.
    extracted = sorted({*(layer + 1 for layer in spec.layers), spec.num_layers})
    speculative_config = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": extracted}},
    }
    kv_transfer_config = {
        "kv_role": "kv_producer",
        "kv_connector": connector.StatesConnector.__name__,
        "kv_connector_module_path": connector.__name__,
        "kv_connector_extra_config": {"columns": spec.shape[0]},
    }
    workload = Workload(
        tokens=STEPS_AHEAD * GPU_BATCH_TOKENS,
        state_bytes=len(extracted) * spec.hidden_size * (4 if spec.dtype == "float32" else 2),
        usual_share=SHARE_BESIDE_TRAINER if beside_trainer else SHARE_BESIDE_CODEC,
    )
    # CUDA graphs serve small batches only, which capture does not have, and recording them slows the start.
    defaults = {} if platform.is_cpu() else {"compilation_config": {"cudagraph_mode": "NONE"}}
    with environment_defaults(START_ENVIRONMENT):
        return start_vllm(
            target,
            spec.dtype,
            max_length + 1,
            {**defaults, **engine_args},
            KEY,
            workload,
            speculative_config=speculative_config,
            kv_transfer_config=kv_transfer_config,
            max_logprobs=TOP_LOGPROBS,
        )


def _tokens_behind_first(sent: deque[_SentBatch]) -> int:
    return sum(batch.tokens for batch in islice(sent, 1, None))


def _keys_that_fit(sent: deque[_SentBatch], held_tokens: int) -> range:
    """Return the keys of the leading batches that hold at most `held_tokens`. The first batch always counts."""
    fitting = int((np.cumsum([batch.tokens for batch in sent]) <= held_tokens).sum())
    return range(sent[0].keys.start, sent[max(fitting - 1, 0)].keys.stop)
