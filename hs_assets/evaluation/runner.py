"""Run an evaluation's prompts through the target and a draft, with as few starts of vLLM as possible."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from hs_assets.conversations.conversation import Conversation
from hs_assets.drafts.autoregressive import AutoregressiveDraft
from hs_assets.drafts.base import Draft
from hs_assets.engines.generation import GenerationRequest, Reply
from hs_assets.engines.vllm.serving import Speculation, VllmServingEngine
from hs_assets.evaluation.answering import Answerer, longest_sequence
from hs_assets.evaluation.gate_answers import GateAnswers
from hs_assets.evaluation.generations import Generation, served_acceptance
from hs_assets.evaluation.held_out import Prompt, given_prompts
from hs_assets.evaluation.later_turns import later_prompts
from hs_assets.evaluation.sample import SAMPLE_PROMPT, SAMPLE_TOKENS
from hs_assets.evaluation.sampling import Sampling
from hs_assets.evaluation.tuning import Tuner, Tuning
from hs_assets.recipe.methods import served_method
from hs_assets.registry.eval_prompts import plain_prompt
from hs_assets.utils.errors import first_line


@dataclass(frozen=True)
class RunResult:
    """What one start of the target gave."""

    generations: list[Generation]  # for the prompts, and then for their later turns
    served: np.ndarray | None  # their acceptance counts in vLLM
    samples: list[Generation]  # the answer that the report shows, if its prompt fits
    tuning: Tuning | None  # if the same engine could time every draft length


class PromptRunner:
    """Has the target answer an evaluation's prompts with a draft, and times it."""

    def __init__(
        self,
        answerer: Answerer,
        draft: Draft,
        folder: Path,
        prompts: list[Prompt],
        later_rows: Sequence[Conversation],
        gate: GateAnswers | None,
    ) -> None:
        """The same start also writes the `gate`'s answers, if that is given."""
        budget = answerer.budget
        self.sampling = Sampling.of(answerer.recipe.evaluation, answerer.target)
        self.timed_lengths = []
        if answerer.serve and budget.concurrency:
            lengths = (min(length, draft.max_steps or length) for length in budget.draft_lengths)
            self.timed_lengths = sorted({0, *lengths})
        self._answerer = answerer
        self._later_rows = later_rows
        self._gate = gate
        self._overrides = draft.target_overrides
        self._speculation = Speculation(served_method(draft.method), str(folder), draft.steps)
        self._block_length = block_length(draft)
        self._requests = self._requests_for(prompts)
        self._sample_requests = _sample_request(answerer)
        self._tuner = Tuner(answerer, self._requests, self.timed_lengths)
        self._longest = longest_sequence(self._requests + self._sample_requests)
        if later_rows:  # their lengths depend on the first answers. Only vLLM needs a true limit
            self._longest = answerer.longest_prompt + budget.max_tokens if answerer.serve else 2 * self._longest
        if gate:
            self._longest = max(self._longest, *(len(prompt.ids) + gate.max_tokens for prompt, _ in gate.wanted))

    def answer(self) -> RunResult:
        """Return the answers, with the timings if one engine can give both."""
        plain = self._speculation
        # The tokens of a block depend on its length, so an engine with a longer one would not draft as predicted.
        if self.timed_lengths and self.timed_lengths[-1] <= (self._block_length or math.inf):
            others = frozenset(self.timed_lengths) - {plain.length}
            try:
                return self._answer(replace(plain, other_lengths=others, probabilistic=self.sampling.temperature > 0))
            except Exception as error:  # changing a running vLLM may raise any type. A faulty draft will fail again
                self._answerer.progress.say(f"Trying again with one draft length at a time: {first_line(error)}")
        return self._answer(plain)

    def time_separately(self) -> Tuning:
        """Return the timings from one start of vLLM for each draft length."""
        speculation = self._speculation
        return self._tuner.in_separate_engines(lambda length: self._load(speculation.fixed(length) if length else None))

    def _answer(self, speculation: Speculation) -> RunResult:
        answerer = self._answerer
        steps = speculation.length
        with self._load(speculation) as engine:
            replies = answerer.replies(engine, self._requests + self._sample_requests, "evaluation")
            samples = _generations(self._sample_requests, replies[len(self._requests) :])
            replies = replies[: len(self._requests)]
            generations = _generations(self._requests, replies)
            later = self._later_requests(generations)
            later_replies = answerer.replies(engine, later, "later turns") if later else []
            if gate := self._gate:
                gate.generations = answerer.varied_answers(gate.wanted, gate.max_tokens, "release", engine)
            tuning = None
            if speculation.other_lengths:
                tuning = self._tuner.in_one_engine(engine, replies, steps, self._block_length)
        served = served_acceptance(replies + later_replies, steps) if answerer.serve else None
        return RunResult(generations + _generations(later, later_replies), served, samples, tuning)

    def _later_requests(self, generations: list[Generation]) -> list[GenerationRequest]:
        answers = {tuple(generation.prompt): generation.answer for generation in generations}
        return self._requests_for(later_prompts(self._answerer, self._later_rows, answers))

    def _requests_for(self, prompts: list[Prompt]) -> list[GenerationRequest]:
        return [self._answerer.request(prompt, self._answerer.budget.max_tokens, self.sampling) for prompt in prompts]

    def _load(self, speculation: Speculation | None) -> AbstractContextManager[VllmServingEngine]:
        loading = self._answerer.generation_engine(self._longest, speculation, self._overrides)
        return cast(AbstractContextManager[VllmServingEngine], loading)


def block_length(draft: Draft) -> int | None:
    """Return the length that the draft always drafts, or None if a shorter draft is just the start of a longer one."""
    return None if isinstance(draft, AutoregressiveDraft) and not draft.max_steps else draft.steps


def _generations(requests: list[GenerationRequest], replies: list[Reply]) -> list[Generation]:
    pairs = zip(requests, replies, strict=True)
    return [Generation(request.prompt_ids, reply.token_ids or []) for request, reply in pairs]


def _sample_request(answerer: Answerer) -> list[GenerationRequest]:
    """Return the request for the report's sample answer, or none if its prompt does not fit."""
    prompts = given_prompts([plain_prompt(SAMPLE_PROMPT)], answerer.chat_tokenizer, answerer.longest_prompt, 1)
    tokens = min(SAMPLE_TOKENS, answerer.budget.max_tokens)
    return [answerer.request(prompt, tokens) for prompt in prompts]
