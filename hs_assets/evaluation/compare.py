"""Score a candidate and its baselines on the same answers of the target, for the gate's test."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np

from hs_assets.drafts.base import Draft
from hs_assets.drafts.checkpoint_io import load_draft
from hs_assets.evaluation.answering import Answerer
from hs_assets.evaluation.evidence import FIRST_ROUND, Answer, Check, compare, schedule
from hs_assets.evaluation.gate_answers import GateAnswers
from hs_assets.evaluation.held_out import Prompt, given_prompts, held_out_prompts
from hs_assets.evaluation.statistics import steps_and_accepted
from hs_assets.registry.decontamination import unseen_prompts
from hs_assets.registry.eval_prompts import Prompts
from hs_assets.registry.groups import ALL_PROMPTS, EARLIER_ROWS, GIVEN_PROMPTS, category_group, dataset_group
from hs_assets.registry.releases import Comparison
from hs_assets.registry.versions import DraftSpec, Version
from hs_assets.registry.warm_start import FILES
from hs_assets.store.store import Store
from hs_assets.target.weights import TargetParts, read_parts
from hs_assets.utils.memory import free_memory

SHIPPED = "the target's own head"  # the name of the baseline that a target ships
MAX_ANSWER_TOKENS = 256  # more answers tell more than longer ones
MEAN_SAMPLE_TOKENS = 1024  # longer prompts get fewer answers, because their states wait on disk


def compare_drafts(
    answerer: Answerer, store: Store, given: Prompts | None, released: Version | None, best: Mapping[str, Version]
) -> list[Comparison]:
    """Return the comparisons of a candidate with the released draft, and on each dataset with its `best` one.

    The candidate is the draft of `answerer.inputs`, and `given` is `evaluation.prompts`. With no draft released,
    the baseline is the one that the target ships, such as its MTP head, if there is one.
    """
    settings = answerer.recipe.release
    parts = read_parts(answerer.target)
    candidate = _load(store, answerer.inputs, parts)
    specs = {version.name: version.inputs for version in (released, *best.values())} if released else {}
    baselines = {name: _load(store, spec, parts) for name, spec in specs.items()}
    if not released and (shipped := candidate.shipped_draft(parts)):
        baselines[SHIPPED] = shipped
    if not baselines:
        return []

    prompts, schedules, max_tokens = _plan(answerer, store, given, [answerer.inputs, *specs.values()])
    if not prompts:
        return []

    checks = _checks(prompts, released, {dataset: version.name for dataset, version in best.items()})
    score = partial(_score, answerer, candidate, baselines, prompts, max_tokens)
    # Each round would start vLLM twice, which takes longer than all the answers do.
    return compare(schedules, checks, score, settings.tolerance, in_rounds=not answerer.serve)


def expected_answers(answerer: Answerer, store: Store, given: Prompts | None) -> GateAnswers | None:
    """Return what `compare_drafts` will ask of vLLM, unless a baseline was trained on some of the prompts."""
    prompts, schedules, max_tokens = _plan(answerer, store, given, [answerer.inputs])
    wanted = [(prompts[number], variant) for answers in schedules for number, variant in answers]
    return GateAnswers(wanted, max_tokens) if wanted else None


def score_drafts(
    answerer: Answerer, drafts: list[Draft], wanted: list[tuple[Prompt, int]], max_tokens: int, label: str
) -> list[list[np.ndarray]]:
    """Return each draft's `Predictor.accepted_lengths` on the same answers. They have the device in turn."""
    layers = sorted({layer for draft in drafts for layer in draft.layers})
    accepted = []
    with answerer.varied_predictor(wanted, max_tokens, layers, label) as predictor:
        for draft in drafts:
            accepted.append(predictor.accepted_lengths(draft))
            draft.cpu()
            free_memory()
    return accepted


def _plan(
    answerer: Answerer, store: Store, given: Prompts | None, compared: list[DraftSpec]
) -> tuple[list[Prompt], list[list[Answer]], int]:
    """Return the prompts, the answers to ask of each source, and the most tokens of an answer."""
    max_tokens = min(answerer.budget.max_tokens, MAX_ANSWER_TOKENS)
    prompts: list[Prompt] = []
    schedules = []
    for source in _prompt_sources(answerer, store, given, compared):
        numbers = range(len(prompts), len(prompts) + len(source))
        schedules.append(schedule(numbers, _max_answers(source, max_tokens, answerer.recipe.release.samples)))
        prompts += source
    return prompts, schedules, max_tokens


def _prompt_sources(
    answerer: Answerer, store: Store, given: Prompts | None, compared: list[DraftSpec]
) -> list[list[Prompt]]:
    """Return each dataset's held-out prompts and then the given ones, without those that a compared draft has seen."""
    count = answerer.recipe.release.samples
    drafts = [spec.draft(store) for spec in compared]
    datasets = held_out_prompts(store, answerer.inputs, answerer.chat_tokenizer, answerer.longest_prompt, count, drafts)
    sources = list(datasets.values())
    if given:
        templating = answerer.inputs.tokens.model_copy(update={"answers": None})
        rows = unseen_prompts(given, store, compared, lambda: (answerer.target, templating))
        sources.append(given_prompts(rows, answerer.chat_tokenizer, answerer.longest_prompt, count))
    return [source for source in sources if source]


def _max_answers(prompts: list[Prompt], max_tokens: int, samples: int) -> int:
    """Return how many answers one source may get."""
    tokens = np.mean([len(prompt.ids) for prompt in prompts]) + max_tokens
    return min(samples, max(FIRST_ROUND, int(samples * MEAN_SAMPLE_TOKENS / tokens)))


def _checks(prompts: list[Prompt], released: Version | None, best: Mapping[str, str]) -> list[Check]:
    """Return what the candidate must pass. The first check is on all prompts."""
    baseline = released.name if released else SHIPPED
    absent_before = {chunk.digest: set(chunk.absent) for chunk in released.inputs.chunks} if released else {}
    datasets: dict[str, list[int]] = defaultdict(list)
    categories: dict[str, list[int]] = defaultdict(list)
    earlier = []
    for number, prompt in enumerate(prompts):
        if not prompt.row:
            categories[prompt.category].append(number)
            continue
        datasets[prompt.category].append(number)
        digest, row = prompt.row
        if digest in absent_before and row not in absent_before[digest]:
            earlier.append(number)

    checks = [Check(ALL_PROMPTS, baseline, range(len(prompts)), needs_evidence=False)]
    for dataset, numbers in datasets.items():
        for name in dict.fromkeys([baseline, best.get(dataset, baseline)]):
            checks.append(Check(dataset_group(dataset), name, numbers))
    if earlier and len(earlier) < len(prompts):  # so that gains on new rows cannot hide a loss
        checks.append(Check(EARLIER_ROWS, baseline, earlier))
    if categories:
        checks.append(
            Check(GIVEN_PROMPTS, baseline, [number for number, prompt in enumerate(prompts) if not prompt.row])
        )
    if len(categories) > 1:
        for category, numbers in sorted(categories.items()):
            checks.append(Check(category_group(category), baseline, numbers, needs_evidence=False))
    return checks


def _score(
    answerer: Answerer,
    candidate: Draft,
    baselines: Mapping[str, Draft],
    prompts: list[Prompt],
    max_tokens: int,
    answers: list[Answer],
) -> dict[str, np.ndarray]:
    """Return the counts that `evidence.Scorer` describes."""
    wanted = [(prompts[number], variant) for number, variant in answers]
    accepted = score_drafts(answerer, [candidate, *baselines.values()], wanted, max_tokens, "release")
    counts = {}
    for (name, baseline), of_baseline in zip(baselines.items(), accepted[1:], strict=True):
        steps = [candidate.steps, baseline.steps]
        if baseline.method == candidate.method:  # to draft fewer at a time is no loss
            steps = [min(steps)] * 2
        pair = [steps_and_accepted(accepted[0], steps[0]), steps_and_accepted(of_baseline, steps[1])]
        counts[name] = np.stack(pair, 1)
    return counts


def _load(store: Store, spec: DraftSpec, parts: TargetParts) -> Draft:
    stored = spec.draft(store)
    for name in FILES:
        stored.open(name).close()  # checks it against its checksum
    return load_draft(store.url(stored.folder()), parts, spec.settings)
