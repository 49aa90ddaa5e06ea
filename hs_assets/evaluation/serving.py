"""Measure a draft on the target's greedy answers: in vLLM if it is installed, and with the trainer's forward pass."""

import math
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from hs_assets.drafts.checkpoint_io import load_draft
from hs_assets.engines.generation import GenerationEngine, GenerationRequest, Reply
from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.evaluation.acceptance import rope_fault
from hs_assets.evaluation.answering import Answerer
from hs_assets.evaluation.generations import Generation
from hs_assets.evaluation.held_out import Prompt, given_prompts
from hs_assets.evaluation.sample import SAMPLE_PROMPT, SAMPLE_TOKENS, marked_spans
from hs_assets.evaluation.statistics import by_category, disagreement, predicted_counts, served_counts
from hs_assets.evaluation.timing import time_generation
from hs_assets.registry.eval_prompts import plain_prompt
from hs_assets.registry.eval_reports import EvaluationReport, SampleAnswer
from hs_assets.registry.speeds import Speed
from hs_assets.target.weights import read_parts
from hs_assets.utils.errors import UserError


def measure(answerer: Answerer, folder: Path, prompts: list[Prompt], check_rope: bool = True) -> EvaluationReport:
    """Return the report on the draft in a local folder. Where transformers answers, there is only the prediction."""
    budget = answerer.budget
    serve = answerer.serve
    parts = read_parts(answerer.target)
    draft = load_draft(str(folder), parts)  # refuses what vLLM would load wrongly without an error
    check_rope = check_rope and draft.has_own_rope
    hint = draft.mismatch_hint
    max_steps = draft.max_steps or math.inf
    steps = int(min(answerer.inputs.settings.steps, max_steps))
    draft.steps = steps
    timed_lengths = set()
    if serve and budget.concurrency:
        timed_lengths = {int(min(length, max_steps)) for length in budget.draft_lengths}
    requests = _requests(answerer, prompts)
    all_requests = requests + _sample_request(answerer)
    report = EvaluationReport(method=draft.method, hf_overrides=draft.target_overrides)

    def load_target(length: int) -> AbstractContextManager[GenerationEngine]:
        """Load the target, with `length` tokens drafted at a time, or with no draft for 0."""
        speculation = {"method": report.method, "model": str(folder), "num_speculative_tokens": length}
        return answerer.generation_engine(all_requests, speculation if length else None, report.hf_overrides)

    # Have the target answer.
    speeds: list[Speed] = []
    with load_target(steps) as engine:
        replies = answerer.replies(engine, all_requests, "evaluation")
        if steps in timed_lengths:
            speeds, _ = _time(answerer, engine, requests, steps)
    pairs = zip(all_requests, replies, strict=True)
    generations = [Generation(request.prompt_ids, reply.token_ids or []) for request, reply in pairs]
    answers = [generation.answer for generation in generations[: len(requests)]]
    _require_long_answer(answers, steps)
    served = _served_counts(replies[: len(requests)], steps) if serve else None

    # Predict acceptance on the same answers, and check vLLM against it.
    with answerer.predictor(generations, draft.layers) as predictor:
        accepted = predictor.accepted_lengths(draft)
        del draft  # to free the device
        predicted = np.array([predicted_counts(lengths, steps) for lengths in accepted[: len(requests)]])
        exact = answerer.recipe.target.dtype == "float32"
        mismatch = None if served is None else disagreement(served, predicted, exact)
        if mismatch:
            report.problems.append(f"{mismatch} {hint}" if hint else mismatch)
        if check_rope and (fault := rope_fault(predictor, folder, parts, predicted, served if mismatch else None)):
            report.problems.append(fault)

    report.tokens = sum(map(len, answers))
    _record_acceptance(report, prompts, budget.max_tokens, predicted, served)
    if len(all_requests) > len(requests):
        spans = marked_spans(generations[-1].answer, accepted[-1], answerer.chat_tokenizer.tokenizer)
        report.sample = SampleAnswer(prompt=SAMPLE_PROMPT, spans=spans)

    # Time the target alone, and the other draft lengths.
    if timed_lengths and not report.problems:
        for length in [0, *sorted(timed_lengths - {steps})]:
            with load_target(length) as engine:
                timed, timed_answers = _time(answerer, engine, requests, length)
            speeds += timed
            if not length:
                report.same_text = float(np.mean([answers[n] == ids for n, ids in timed_answers.items()]))
        report.speeds = sorted(speeds, key=lambda speed: (speed.concurrency, speed.draft_length))
    return report


def _require_long_answer(answers: list[list[int]], steps: int) -> None:
    if all(len(answer) <= steps for answer in answers):
        raise UserError(
            f"No answer to the evaluation prompts is over {steps} tokens, so no draft can be judged. "
            "Give other evaluation.prompts, or raise evaluation.max_tokens."
        )


def _served_counts(replies: list[Reply], steps: int) -> np.ndarray:
    return np.array([served_counts(reply.accepted or [], len(reply.token_ids or []), steps) for reply in replies])


def _record_acceptance(
    report: EvaluationReport, prompts: list[Prompt], max_tokens: int, predicted: np.ndarray, served: np.ndarray | None
) -> None:
    """Add the acceptance metrics to the report, with what they were measured on."""
    categories = [prompt.category for prompt in prompts]
    kind = "held-out prompts" if prompts[0].row else "evaluation prompts"
    report.measured_on = f"the target's greedy answers of up to {max_tokens} tokens to {kind} ({len(prompts):,})"
    report.predicted = by_category(predicted, categories)
    if served is not None:
        vllm = import_vllm()
        report.served = by_category(served, categories)
        report.vllm = vllm.__version__
        report.accelerator = not vllm.platforms.current_platform.is_cpu()


def _requests(answerer: Answerer, prompts: list[Prompt]) -> list[GenerationRequest]:
    if not prompts:
        raise UserError(
            f"No evaluation prompt passes the chat template and has at most {answerer.longest_prompt} tokens. "
            "Give other evaluation.prompts, or raise tokens.max_length."
        )
    return [answerer.request(prompt, answerer.budget.max_tokens) for prompt in prompts]


def _sample_request(answerer: Answerer) -> list[GenerationRequest]:
    """Return the request for the report's sample answer, or none if its prompt does not fit."""
    prompts = given_prompts([plain_prompt(SAMPLE_PROMPT)], answerer.chat_tokenizer, answerer.longest_prompt, 1)
    tokens = min(SAMPLE_TOKENS, answerer.budget.max_tokens)
    return [answerer.request(prompt, tokens) for prompt in prompts]


def _time(
    answerer: Answerer, engine: GenerationEngine, requests: list[GenerationRequest], length: int
) -> tuple[list[Speed], dict[int, list[int]]]:
    budget = answerer.budget
    return time_generation(engine, requests, budget.concurrency, budget.rounds, length, answerer.progress)
