"""Measure a draft in vLLM, and compare it with the trainer's forward pass on the same generations."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from hs_assets.answers.backend import Backend, Reply, Request, generate
from hs_assets.answers.torch_backend import TorchBackend
from hs_assets.answers.vllm_backend import VllmBackend
from hs_assets.conversations.conversation import Conversation, Unusable
from hs_assets.drafts.method import Config
from hs_assets.drafts.methods import load_draft
from hs_assets.errors import UserError
from hs_assets.evaluation.counts import by_category, disagreement, served_tally
from hs_assets.evaluation.generations import Generation
from hs_assets.evaluation.prediction import Predictor, rope_fault
from hs_assets.evaluation.prompts import NO_CATEGORY, in_turns
from hs_assets.evaluation.reports import Report
from hs_assets.evaluation.serving_lines import serving_arguments
from hs_assets.evaluation.timing import Speed, time_generation
from hs_assets.hardware import default_device, draft_dtype
from hs_assets.progress import Progress
from hs_assets.recipe import Recipe
from hs_assets.states.engines import load_engine
from hs_assets.states.vllm_runtime import import_vllm, running_vllm
from hs_assets.target.pin import Target
from hs_assets.target.weights import read_parts
from hs_assets.tokens.samples import Sampler
from hs_assets.training.versions import Inputs


@dataclass(frozen=True)
class Effort:
    samples: int
    max_tokens: int
    concurrency: list[int]
    draft_lengths: list[int]
    rounds: int  # requests that one repeat of a timing sends, for each one in flight

    @classmethod
    def of(cls, recipe: Recipe, steps: int) -> "Effort":
        """The recipe's settings, over defaults that suit the device."""
        usual = cls(16, 64, [1, 4], [steps], 1)
        if torch.accelerator.is_available():
            usual = cls(256, 512, [1, 8, 32], sorted({max(1, steps - 1), steps, steps + 2}), 2)
        return replace(usual, **recipe.evaluation.model_dump(include=set(vars(usual)), exclude_none=True))


class Bench:
    def __init__(self, recipe: Recipe, target: Target, inputs: Inputs, progress: Progress) -> None:
        """`inputs` give the template, the lengths and how states are captured."""
        self.recipe, self.target, self.progress, self._states = recipe, target, progress, inputs.states
        self.sampler, self.max_length = Sampler.load(target, inputs.tokens), inputs.tokens.max_length
        self.steps = inputs.settings.steps
        self.effort = Effort.of(recipe, self.steps)
        self._margin = 2 * max([self.steps, *self.effort.draft_lengths]) + 2  # near its limit, vLLM stops drafting

    def measure(self, folder: Path, rows: Iterable[Conversation], serve: bool) -> Report:
        """Without `serve`, transformers generates and there is only the prediction."""
        parts, exact = read_parts(self.target), self.recipe.target.dtype == "float32"
        draft = load_draft(str(folder), parts)  # refuses what vLLM would load without a word
        most, method, own_rope = draft.longest or math.inf, draft.method, draft.own_rope
        draft.steps = steps = int(min(self.steps, most))
        lengths = {int(min(length, most)) for length in self.effort.draft_lengths}
        speculation, overrides = {"method": method, "model": str(folder)}, draft.target_overrides
        requests, categories, longest = self._requests(rows)

        speeds: list[Speed] = []
        with self._backend(serve, longest, speculation, steps, overrides) as backend:
            replies = self._generate(backend, requests, backend.width, "evaluation")
            if serve and self.effort.concurrency and steps in lengths:
                speeds += self._time(backend, requests, steps)[0]
        generations = _generations(requests, replies)
        if all(len(generation.answer) <= steps for generation in generations):
            raise UserError(
                f"No answer to the evaluation prompts is over {steps} tokens, so no draft can be judged. "
                "Give other evaluation.prompts, or raise evaluation.max_tokens."
            )
        tallies = [served_tally(reply.accepted or [], len(reply.token_ids or []), steps) for reply in replies]
        served = np.array(tallies) if serve else None

        with TemporaryDirectory() as spool:
            dtype = draft_dtype(self.recipe.target.dtype, default_device())
            spec = self._states.model_copy(update={"layers": draft.layers})
            with closing(load_engine(self.target, spec, self.recipe.states, longest)) as engine:
                predictor = Predictor(generations, engine, spool, dtype)
            predicted = predictor.tallies(draft)
            del draft
            mismatch = None if served is None else disagreement(served, predicted, exact)
            if mismatch and method == "mtp" and most < math.inf:
                mismatch += " Above all, check that this vLLM gives each step its own head, as 0.36 does."
            fault = rope_fault(predictor, folder, parts, predicted, served if mismatch else None) if own_rope else None
        report = Report(
            method=method,
            hf_overrides=overrides,
            tokens=sum(len(generation.answer) for generation in generations),
            predicted=by_category(predicted, categories),
            served=None if served is None else by_category(served, categories),
            problems=[problem for problem in (mismatch, fault) if problem],
            vllm=import_vllm().__version__ if serve else None,
        )
        if serve and self.effort.concurrency and not report.problems:
            for length in [0, *sorted(lengths - {steps})]:
                with self._backend(serve, longest, speculation, length, overrides) as backend:
                    timed, answers = self._time(backend, requests, length)
                speeds += timed
                if not length:
                    report.same_text = float(np.mean([generations[n].answer == ids for n, ids in answers.items()]))
            report.speeds = sorted(speeds, key=lambda speed: (speed.concurrency, speed.draft_length))
        return report

    def generations(self, rows: Iterable[Conversation], serve: bool) -> tuple[list[Generation], list[str]]:
        """The target's own answers, and their categories."""
        requests, categories, longest = self._requests(rows)
        with self._backend(serve, longest, {}, 0) as backend:
            replies = self._generate(backend, requests, backend.width, "release")
        return _generations(requests, replies), categories

    def _requests(self, rows: Iterable[Conversation]) -> tuple[list[Request], list[str], int]:
        """With their categories, and the positions that the longest needs.

        Prompts that the template refuses, or that leave no room for a draft, are passed over.
        """
        context = self.target.context_length(self.max_length + self._margin) - self._margin
        requests, categories = [], []
        for row in in_turns(rows):
            with suppress(Unusable):
                ids = self.sampler.prompt_ids(row.messages, row.tools) if row.input_ids is None else row.input_ids
                if ids and (room := context - len(ids)) > self.steps:
                    limit = min(room, self.effort.max_tokens)
                    requests.append(Request(ids, limit, self.sampler.stop_ids, row_id=row.id))
                    categories.append(row.category or NO_CATEGORY)
            if len(requests) == self.effort.samples:
                break
        if not requests:
            raise UserError(
                f"No evaluation prompt passes the chat template and leaves room in {context} tokens. "
                "Give other evaluation.prompts, or raise tokens.max_length."
            )
        return requests, categories, max(len(one.prompt_ids) + one.max_tokens for one in requests) + self._margin

    @contextmanager
    def _backend(
        self, serve: bool, longest: int, speculation: Config, length: int, overrides: Config | None = None
    ) -> Iterator[Backend]:
        dtype = self.recipe.target.dtype
        if not serve:
            with closing(TorchBackend(self.target, dtype)) as backend:
                yield backend
            return
        arguments, key = serving_arguments(self.recipe, overrides)
        arguments["enable_prefix_caching"] = False  # timings repeat their prompts
        fixed = {
            "speculative_config": speculation | {"num_speculative_tokens": length} if length else None,
            "per_request_spec_decode_metrics": "detailed" if length else "none",
        }
        with running_vllm(self.target, dtype, longest, arguments, key, **fixed) as llm:
            yield VllmBackend(llm)

    def _generate(self, backend: Backend, requests: list[Request], width: int, label: str) -> list[Reply]:
        self.progress.start(label, len(requests), "prompts")
        replies = {}
        for number, reply in generate(backend, requests, width):
            replies[number] = reply
            self.progress.advance(1)
        return [replies[number] for number in range(len(requests))]

    def _time(self, backend: Backend, requests: list[Request], length: int) -> tuple[list[Speed], dict[int, list[int]]]:
        return time_generation(backend, requests, self.effort.concurrency, self.effort.rounds, length, self.progress)


def _generations(requests: list[Request], replies: list[Reply]) -> list[Generation]:
    return [Generation(q.prompt_ids, r.token_ids or []) for q, r in zip(requests, replies, strict=True)]
