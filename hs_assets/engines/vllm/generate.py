"""Generates answers in vLLM, in this process. A new request joins the batch as soon as one leaves it."""

from typing import Any

from hs_assets.engines.generation import GenerationRequest, Reply
from hs_assets.engines.vllm.runtime import step_vllm, stop_vllm
from hs_assets.utils.errors import UserError, first_line

DEFAULT_CONCURRENCY = 1024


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
