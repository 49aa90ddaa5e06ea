"""Have the target answer prompts, in vLLM or in transformers, and capture the states of its answers for scoring."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory

import torch

from hs_assets.drafts.base import Config
from hs_assets.engines.base import EngineSetup
from hs_assets.engines.generation import GenerationEngine, GenerationRequest, Reply, generate
from hs_assets.engines.table import load_capture_engine
from hs_assets.engines.torch.generate import TorchGenerationEngine
from hs_assets.engines.vllm.serving import Speculation, load_serving
from hs_assets.evaluation.acceptance import Predictor
from hs_assets.evaluation.gate_answers import GateAnswers, Handover
from hs_assets.evaluation.generations import Generation
from hs_assets.evaluation.held_out import Prompt
from hs_assets.evaluation.sampling import Sampling
from hs_assets.recipe import Recipe
from hs_assets.registry.serving_lines import serving_arguments
from hs_assets.registry.versions import DraftSpec
from hs_assets.store.fingerprints import fingerprint
from hs_assets.target.pin import Target
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.device import default_device, draft_dtype
from hs_assets.utils.progress import Progress

MAX_SAMPLED_TOKENS = 32  # at the start of a further answer to a prompt
UNSERVED_BATCH_TOKENS = 32_768  # that transformers generates on at once, in 4 to 64 requests
GREEDY = Sampling()


@dataclass(frozen=True)
class EvaluationBudget:
    """How much an evaluation generates and times."""

    samples: int
    max_tokens: int
    concurrency: list[int]
    draft_lengths: list[int]
    timed_tokens: int  # the most tokens of an answer that is timed
    min_timed_requests: int  # in one repeat of a timing

    @classmethod
    def of(cls, recipe: Recipe, steps: int) -> "EvaluationBudget":
        """Return the recipe's settings, over defaults that suit the device."""
        settings = recipe.evaluation
        defaults = cls(16, 64, concurrency=[1, 4], draft_lengths=[steps], timed_tokens=64, min_timed_requests=1)
        if torch.accelerator.is_available():
            lengths = sorted({max(1, steps // 2), steps, steps + 2})
            defaults = cls(256, 512, [1, 8, 64], lengths, timed_tokens=128, min_timed_requests=2)
        stated = settings.model_dump(include=set(vars(defaults)), exclude_none=True)
        return replace(defaults, **stated, timed_tokens=settings.max_tokens or defaults.timed_tokens)


class Answerer:
    """Has the target answer prompts under a recipe's evaluation settings."""

    def __init__(
        self,
        recipe: Recipe,
        target: Target,
        inputs: DraftSpec,
        progress: Progress,
        serve: bool,
        handover: Handover | None = None,
    ) -> None:
        """`inputs` give the template, the lengths and how states are captured. With `serve`, vLLM answers."""
        self.recipe = recipe
        self.target = target
        self.inputs = inputs
        self.progress = progress
        self.serve = serve
        self._handover = handover or Handover()
        self.chat_tokenizer = ChatTokenizer.load(target, inputs.tokens)
        steps = inputs.settings.steps
        self.budget = EvaluationBudget.of(recipe, steps)
        self._margin = 2 * max([steps, *self.budget.draft_lengths]) + 2  # near its limit, vLLM stops drafting
        self._context = target.context_length(inputs.tokens.max_length + self._margin) - self._margin
        self.longest_prompt = self._context - steps - 1  # that leaves room for a draft

    def prompts_that_fit(self, prompts: Iterable[Prompt], kind: str) -> list[Prompt]:
        """Return the first `evaluation.samples` prompts that are short enough, and say how many were skipped."""
        kept = []
        skipped_lengths = []
        for prompt in prompts:
            if len(prompt.ids) > self.longest_prompt:
                skipped_lengths.append(len(prompt.ids))
                continue
            kept.append(prompt)
            if len(kept) == self.budget.samples:
                break
        if skipped_lengths:
            self.progress.say(
                f"Skipped {len(skipped_lengths):,} of the {kind} in evaluation.prompts, for having over "
                f"{self.longest_prompt:,} tokens. The longest has {max(skipped_lengths):,}. To measure on them, raise "
                "tokens.max_length."
            )
        return kept

    def request(self, prompt: Prompt, max_tokens: int, sampling: Sampling = GREEDY) -> GenerationRequest:
        """Return the request for an answer of `max_tokens`, or of as many as there is room for."""
        return GenerationRequest(
            prompt.ids,
            min(self._context - len(prompt.ids), max_tokens),
            self.chat_tokenizer.stop_ids,
            sampling.temperature,
            sampling.top_p,
            seed=int(fingerprint(prompt.ids), 16) % 2**31,
            row_id=prompt.row_id,
        )

    @contextmanager
    def generation_engine(
        self, longest: int, speculation: Speculation | None = None, overrides: Config | None = None
    ) -> Iterator[GenerationEngine]:
        """Yield the target with room for sequences of `longest` tokens. If vLLM serves, it is a `VllmServingEngine`."""
        if self.serve:  # vLLM compiles anew for each length, so it gets one that lasts from night to night
            longest = 2 ** math.ceil(math.log2(longest))
        longest = min(longest, self._context) + self._margin
        arguments, key = serving_arguments(self.recipe, overrides)
        setup = EngineSetup(self.target, self.recipe.target.dtype, longest, arguments, key)
        engine: GenerationEngine
        if self.serve:
            drafting = f", with {speculation.length} tokens drafted" if speculation else ""
            self.progress.say(f"Loading the target in the vllm engine to write answers{drafting}")
            engine = load_serving(setup, speculation, max(self.budget.concurrency, default=1))
        else:
            self.progress.say("Loading the target in the torch engine to write answers")
            concurrency = min(max(UNSERVED_BATCH_TOKENS // longest, 4), 64)
            engine = TorchGenerationEngine(setup.target, setup.dtype, concurrency)
        with closing(engine):
            self.progress.loaded()
            yield engine

    def replies(self, engine: GenerationEngine, requests: list[GenerationRequest], label: str) -> list[Reply]:
        """Return the reply to each request, in order."""
        self.progress.start(label, len(requests), "answers")
        replies = {}
        for number, reply in generate(engine, requests, engine.concurrency):
            replies[number] = reply
            self.progress.advance(1)
        return [replies[number] for number in range(len(requests))]

    def varied_answers(
        self, wanted: list[tuple[Prompt, int]], max_tokens: int, label: str, engine: GenerationEngine | None = None
    ) -> list[Generation]:
        """Return an answer for each prompt and variant. Without an `engine`, it loads one for as long as that takes.

        Variant 0 is the prompt's greedy answer. Any other begins with a few sampled tokens, which count as part of its
        prompt, and continues greedily. Its seed makes it the same from night to night.
        """
        requests = [self.request(prompt, max_tokens) for prompt, _ in wanted]
        variants = {number: variant for number, (_, variant) in enumerate(wanted) if variant}
        generations = [Generation(request.prompt_ids, []) for request in requests]
        with nullcontext(engine) if engine else self.generation_engine(longest_sequence(requests)) as loaded:
            unfinished = _with_sampled_beginnings(loaded, requests, variants)
            replies = self.replies(loaded, list(unfinished.values()), label)
        for (number, request), reply in zip(unfinished.items(), replies, strict=True):
            generations[number] = Generation(request.prompt_ids, reply.token_ids or [])
        return generations

    @contextmanager
    def varied_predictor(
        self, wanted: list[tuple[Prompt, int]], max_tokens: int, layers: list[int], label: str
    ) -> Iterator[Predictor]:
        """Yield a predictor on `varied_answers`. The target is not loaded if the evaluation has left the same ones."""
        with self._handover.take(self.inputs.fingerprint) as held:
            predictor = held.predictor if held and (held.wanted, held.max_tokens) == (wanted, max_tokens) else None
            if predictor and set(layers) <= set(predictor.layers):
                yield predictor
                return
        with self.predictor(self.varied_answers(wanted, max_tokens, label), layers) as predictor:
            yield predictor

    @contextmanager
    def predictor(
        self, generations: list[Generation], layers: list[int], gate: GateAnswers | None = None
    ) -> Iterator[Predictor]:
        """Capture the states of these layers to a temporary folder, and free the device for the drafts.

        The same engine also captures the `gate`'s answers.
        """
        spec = self.inputs.states.model_copy(update={"layers": layers})
        dtype = draft_dtype(self.recipe.target.dtype, default_device())
        with TemporaryDirectory() as folder:
            # With the length of the `states` stage, vLLM finds what it compiled then.
            length = self.inputs.tokens.max_length
            with closing(load_capture_engine(self.target, spec, self.recipe.states, length, self.progress)) as engine:
                predictor = Predictor(generations, engine, layers, folder, dtype)
                if gate:
                    gate.predictor = Predictor(gate.generations, engine, layers, gate.folder.name, dtype)
            yield predictor


def longest_sequence(requests: list[GenerationRequest]) -> int:
    """Return the most tokens that any of the requests can come to."""
    return max((len(request.prompt_ids) + request.max_tokens for request in requests), default=0)


def _with_sampled_beginnings(
    engine: GenerationEngine, requests: list[GenerationRequest], variants: dict[int, int]
) -> dict[int, GenerationRequest]:
    """Return the requests by number. Those in `variants` get sampled tokens added to their prompts.

    A request whose answer ends within those tokens is left out.
    """
    numbers = list(variants)
    beginnings = [_sampled_beginning(requests[number], variant) for number, variant in variants.items()]
    unfinished = dict(enumerate(requests))
    for place, reply in generate(engine, beginnings, engine.concurrency):
        request = unfinished.pop(numbers[place])
        sampled = reply.token_ids or []
        if reply.cut and len(sampled) < request.max_tokens and sampled[-1] not in request.stop_ids:
            left = request.max_tokens - len(sampled)
            unfinished[numbers[place]] = replace(request, prompt_ids=request.prompt_ids + sampled, max_tokens=left)
    return unfinished


def _sampled_beginning(request: GenerationRequest, variant: int) -> GenerationRequest:
    """Return the request to sample up to a quarter of an answer.

    Its length varies, so that short answers leave a greedy part.
    """
    seed = int(fingerprint(request.prompt_ids, variant), 16)
    tokens = 1 + seed % min(max(request.max_tokens // 4, 1), MAX_SAMPLED_TOKENS)
    return replace(request, max_tokens=tokens, temperature=1.0, seed=seed % 2**31)
