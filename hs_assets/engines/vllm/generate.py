"""Generates answers in vLLM, in this process. A new request joins the batch as soon as one leaves it."""

from collections.abc import Mapping
from typing import Any

from hs_assets.engines.generation import GenerationRequest, Reply
from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.engines.vllm.runtime import step_vllm, stop_vllm
from hs_assets.utils.errors import UserError, first_line

DEFAULT_CONCURRENCY = 1024
FREE_CACHE_SHARE = 0.05  # no request is admitted into it, so that the running ones can grow without being preempted
GRAPH_BATCH_SIZES = [1, 2, 4, 8, 16, 32, *range(64, DEFAULT_CONCURRENCY + 1, 64)]


def throughput_arguments(engine_args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that suit a long queue on a GPU. vLLM's own suit a server, whose latency matters."""
    if not import_vllm().platforms.current_platform.is_cuda():
        return {}
    arguments: dict[str, Any] = {"watermark": FREE_CACHE_SHARE}
    if not any("cudagraph" in name for name in engine_args):
        # vLLM would record about a hundred graphs at every start, most of them for batches that we hardly ever have.
        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": list(GRAPH_BATCH_SIZES)}
        arguments["compilation_config"] = graphs
    return arguments


class VllmGenerationEngine:
    """A generation engine around a `vllm.LLM` from `start_vllm`."""

    def __init__(self, llm: Any, concurrency: int | None = None) -> None:
        self._llm = llm
        self.concurrency = concurrency or DEFAULT_CONCURRENCY

    def submit(self, key: int, request: GenerationRequest) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        try:
            sampling = SamplingParams(
                temperature=request.temperature,
                top_p=request.top_p,
                seed=request.seed if request.temperature else None,
                max_tokens=request.max_tokens,
                stop_token_ids=list(request.stop_ids),
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            prompt = {"type": "token", "prompt_token_ids": request.prompt_ids}
            self._llm.llm_engine.add_request(str(key), prompt, sampling)
        except Exception as error:  # vLLM's validation errors share no base across releases
            raise UserError(f"vLLM refused the prompt of row {request.row_id!r:.80}: {first_line(error)}") from None

    def collect(self) -> list[tuple[int, Reply]]:
        return [(int(done.request_id), _reply(done.outputs[0])) for done in step_vllm(self._llm) if done.finished]

    def close(self) -> None:
        stop_vllm(self._llm)


def _reply(output: Any) -> Reply:
    if output.finish_reason not in ("stop", "length"):
        raise UserError(f"vLLM gave up on a request ({output.finish_reason}). Run again: finished rows are kept.")
    metrics = output.spec_decode_metrics
    accepted = metrics.per_step_accepted if metrics else None
    return Reply(output.finish_reason == "length", list(output.token_ids), accepted=accepted)
