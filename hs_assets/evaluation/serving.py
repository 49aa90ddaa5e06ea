"""Measure a draft on the target's own answers: in vLLM if it is installed, and with the trainer's forward pass."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hs_assets.conversations.conversation import Conversation
from hs_assets.drafts.checkpoint_io import load_draft
from hs_assets.engines.vllm.installation import import_vllm
from hs_assets.evaluation.acceptance import rope_fault
from hs_assets.evaluation.answering import Answerer
from hs_assets.evaluation.gate_answers import GateAnswers
from hs_assets.evaluation.generations import Generation
from hs_assets.evaluation.held_out import Prompt
from hs_assets.evaluation.runner import PromptRunner
from hs_assets.evaluation.sample import SAMPLE_PROMPT, marked_spans
from hs_assets.evaluation.statistics import by_category, disagreement, predicted_counts, summary
from hs_assets.evaluation.tuning import Tuning
from hs_assets.registry.eval_reports import EvaluationReport, SampleAnswer
from hs_assets.target.weights import read_parts
from hs_assets.utils.errors import UserError

CONTEXT_LENGTHS = (0, 512, 2048, 8192, 32768, 131072)  # of a prompt, in tokens: where each reported range begins


def measure(
    answerer: Answerer,
    folder: Path,
    prompts: list[Prompt],
    check_rope: bool = True,
    later_rows: Sequence[Conversation] = (),
    gate: GateAnswers | None = None,
) -> EvaluationReport:
    """Return the report on the draft in a local folder. Where transformers answers, there is only the prediction.

    `later_rows` are the later turns of `evaluation.prompts`. The `gate`'s answers are made along the way.
    """
    _require_prompts(answerer, prompts)
    parts = read_parts(answerer.target)
    draft = load_draft(str(folder), parts)  # refuses what vLLM would load wrongly without an error
    check_rope = check_rope and draft.has_own_rope
    hint = draft.mismatch_hint
    steps = int(min(answerer.inputs.settings.steps, draft.max_steps or math.inf))
    draft.steps = steps
    runner = PromptRunner(answerer, draft, folder, prompts, later_rows, gate)
    sampling = runner.sampling
    report = EvaluationReport(method=draft.method, hf_overrides=draft.target_overrides, **vars(sampling))
    if draft.vllm_problem and answerer.serve:
        raise UserError(draft.vllm_problem)
    if draft.vllm_problem:
        report.problems.append(draft.vllm_problem)

    answers = runner.answer()
    generations, served, samples = answers.generations, answers.served, answers.samples
    _require_long_answer([generation.answer for generation in generations[: len(prompts)]], steps)

    # Predict acceptance on the same answers, and check vLLM against it.
    with answerer.predictor(generations + samples, draft.layers, gate) as predictor:
        accepted = predictor.accepted_lengths(draft)
        del draft  # to free the device
        predicted = np.array([predicted_counts(lengths, steps) for lengths in accepted[: len(generations)]])
        exact = answerer.recipe.target.dtype == "float32"
        mismatch = None if served is None else disagreement(served, predicted, exact)
        if mismatch:
            report.problems.append(f"{mismatch} {hint}" if hint else mismatch)
        if check_rope and (fault := rope_fault(predictor, folder, parts, predicted, served if mismatch else None)):
            report.problems.append(fault)

    report.tokens = sum(len(generation.answer) for generation in generations)
    kind = "held-out prompts" if prompts[0].row else "evaluation prompts"
    report.measured_on = (
        f"the target's {sampling.answers} of up to {answerer.budget.max_tokens} tokens to {kind} ({len(prompts):,})"
    )
    report.predicted = _acceptance_metrics(predicted, prompts, generations)
    if served is not None:
        vllm = import_vllm()
        report.served = _acceptance_metrics(served, prompts, generations)
        report.vllm = vllm.__version__
        report.accelerator = not vllm.platforms.current_platform.is_cpu()
    if samples:
        spans = marked_spans(samples[0].answer, accepted[-1], answerer.chat_tokenizer.tokenizer)
        report.sample = SampleAnswer(prompt=SAMPLE_PROMPT, spans=spans)

    if runner.timed_lengths and not report.problems:
        _record_tuning(report, answers.tuning or runner.time_separately(), generations)
    return report


def _acceptance_metrics(counts: np.ndarray, prompts: list[Prompt], generations: list[Generation]) -> dict[str, Any]:
    """Return the metrics of the prompts, of the later turns that follow them in `counts`, and of both by length."""
    metrics = by_category(counts[: len(prompts)], [prompt.category for prompt in prompts])
    if len(counts) > len(prompts):
        metrics["later_turns"] = summary(counts[len(prompts) :])
    starts = np.array([CONTEXT_LENGTHS[bisect_right(CONTEXT_LENGTHS, len(one.prompt)) - 1] for one in generations])
    metrics["context_lengths"] = [
        {"from": start, **summary(counts[starts == start])} for start in CONTEXT_LENGTHS if start in starts
    ]
    return metrics


def _record_tuning(report: EvaluationReport, tuning: Tuning, generations: list[Generation]) -> None:
    report.speeds = sorted(tuning.speeds, key=lambda speed: (speed.concurrency, speed.draft_length))
    report.serving_options = tuning.options
    report.probabilistic = tuning.probabilistic
    report.timing_failures = tuning.failures
    if tuning.answers_alone and not report.temperature:  # a timed answer may be cut earlier
        same = [generations[number].answer[: len(ids)] == ids for number, ids in tuning.answers_alone.items()]
        report.same_text = float(np.mean(same))


def _require_prompts(answerer: Answerer, prompts: list[Prompt]) -> None:
    if not prompts:
        raise UserError(
            f"No evaluation prompt passes the chat template and has at most {answerer.longest_prompt} tokens. "
            "Give other evaluation.prompts, or raise tokens.max_length."
        )


def _require_long_answer(answers: list[list[int]], steps: int) -> None:
    if all(len(answer) <= steps for answer in answers):
        raise UserError(
            f"No answer to the evaluation prompts is over {steps} tokens, so no draft can be judged. "
            "Give other evaluation.prompts, or raise evaluation.max_tokens."
        )
