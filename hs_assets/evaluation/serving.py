"""Measure a draft on the target's greedy answers: in vLLM where that is, and with the trainer's forward pass."""

import math
from pathlib import Path

import numpy as np

from hs_assets.drafts.base import Config
from hs_assets.drafts.checkpoint_io import load_draft
from hs_assets.engines.generation import GenerationEngine, GenerationRequest
from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.evaluation.acceptance import rope_fault
from hs_assets.evaluation.answering import Answerer
from hs_assets.evaluation.generations import Generation
from hs_assets.evaluation.held_out import Prompt, given_prompts
from hs_assets.evaluation.sample import SAMPLE_PROMPT, SAMPLE_TOKENS, marked_spans
from hs_assets.evaluation.statistics import by_category, disagreement, predicted_tally, served_tally
from hs_assets.evaluation.timing import time_generation
from hs_assets.registry.eval_prompts import plain_prompt
from hs_assets.registry.eval_reports import EvaluationReport, SampleAnswer
from hs_assets.registry.speeds import Speed
from hs_assets.target.weights import read_parts
from hs_assets.utils.errors import UserError


def measure(answerer: Answerer, folder: Path, prompts: list[Prompt], check_rope: bool = True) -> EvaluationReport:
    """Return the report on the draft in a local folder. Where transformers answers, there is only the prediction."""
    effort, serve = answerer.budget, answerer.serve
    parts = read_parts(answerer.target)
    draft = load_draft(str(folder), parts)  # refuses what vLLM would load without a word
    most, method, overrides = draft.max_steps or math.inf, draft.method, draft.target_overrides
    check_rope = check_rope and draft.has_own_rope
    draft.steps = steps = int(min(answerer.inputs.settings.steps, most))
    timed_lengths = {int(min(length, most)) for length in effort.draft_lengths} if serve and effort.concurrency else ()
    requests = _requests(answerer, prompts)
    asked = requests + _sample_request(answerer)

    def speculation(length: int) -> Config | None:
        return {"method": method, "model": str(folder), "num_speculative_tokens": length} if length else None

    speeds: list[Speed] = []
    with answerer.backend(asked, speculation(steps), overrides) as backend:
        replies = answerer.replies(backend, asked, "evaluation")
        if steps in timed_lengths:
            speeds += _time(answerer, backend, requests, steps)[0]
    generations = [Generation(one.prompt_ids, reply.token_ids or []) for one, reply in zip(asked, replies, strict=True)]
    answers = [generation.answer for generation in generations[: len(requests)]]
    if all(len(answer) <= steps for answer in answers):
        raise UserError(
            f"No answer to the evaluation prompts is over {steps} tokens, so no draft can be judged. "
            "Give other evaluation.prompts, or raise evaluation.max_tokens."
        )
    tallies = [served_tally(replies[n].accepted or [], len(answer), steps) for n, answer in enumerate(answers)]
    served = np.array(tallies) if serve else None

    with answerer.predictor(generations, draft.layers) as predictor:
        runs = predictor.accepted_lengths(draft)
        del draft
        predicted = np.array([predicted_tally(accepted, steps) for accepted in runs[: len(requests)]])
        exact = answerer.recipe.target.dtype == "float32"
        mismatch = None if served is None else disagreement(served, predicted, exact)
        if mismatch and method == "mtp" and most < math.inf:
            mismatch += " Above all, check that this vLLM gives each step its own head, as 0.36 does."
        fault = rope_fault(predictor, folder, parts, predicted, served if mismatch else None) if check_rope else None
    categories = [prompt.category for prompt in prompts]
    kind = "held-out prompts" if prompts[0].row else "evaluation prompts"
    report = EvaluationReport(
        method=method,
        hf_overrides=overrides,
        tokens=sum(map(len, answers)),
        measured_on=f"the target's greedy answers of up to {effort.max_tokens} tokens to {kind} ({len(prompts):,})",
        predicted=by_category(predicted, categories),
        served=None if served is None else by_category(served, categories),
        problems=[problem for problem in (mismatch, fault) if problem],
        vllm=import_vllm().__version__ if serve else None,
        accelerator=serve and not import_vllm().platforms.current_platform.is_cpu(),
    )
    if len(asked) > len(requests):
        spans = marked_spans(generations[-1].answer, runs[-1], answerer.sampler.tokenizer)
        report.sample = SampleAnswer(prompt=SAMPLE_PROMPT, spans=spans)
    if timed_lengths and not report.problems:
        for length in [0, *sorted(set(timed_lengths) - {steps})]:
            with answerer.backend(asked, speculation(length), overrides) as backend:
                timed, timed_answers = _time(answerer, backend, requests, length)
            speeds += timed
            if not length:
                report.same_text = float(np.mean([answers[n] == ids for n, ids in timed_answers.items()]))
        report.speeds = sorted(speeds, key=lambda speed: (speed.concurrency, speed.draft_length))
    return report


def _requests(answerer: Answerer, prompts: list[Prompt]) -> list[GenerationRequest]:
    if not prompts:
        raise UserError(
            f"No evaluation prompt passes the chat template and has at most {answerer.longest_prompt} tokens. "
            "Give other evaluation.prompts, or raise tokens.max_length."
        )
    return [answerer.request(prompt, answerer.budget.max_tokens) for prompt in prompts]


def _sample_request(answerer: Answerer) -> list[GenerationRequest]:
    """Return the request for the report's sample answer, or none if its prompt does not fit."""
    prompts = given_prompts([plain_prompt(SAMPLE_PROMPT)], answerer.sampler, answerer.longest_prompt, 1)
    tokens = min(SAMPLE_TOKENS, answerer.budget.max_tokens)
    return [answerer.request(prompt, tokens) for prompt in prompts]


def _time(
    answerer: Answerer, backend: GenerationEngine, requests: list[GenerationRequest], length: int
) -> tuple[list[Speed], dict[int, list[int]]]:
    effort = answerer.budget
    return time_generation(backend, requests, effort.concurrency, effort.rounds, length, answerer.progress)
