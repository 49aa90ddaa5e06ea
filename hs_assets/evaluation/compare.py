"""Score a candidate and the drafts that it is held to on the same answers of the target, for the gate's test."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np

from hs_assets.drafts.base import Draft
from hs_assets.drafts.checkpoint_io import load_draft
from hs_assets.drafts.mtp.layouts import plan_heads
from hs_assets.drafts.mtp.model import Mtp
from hs_assets.evaluation.answering import Answerer
from hs_assets.evaluation.evidence import FIRST_ROUND, Answer, Check, compare, schedule
from hs_assets.evaluation.held_out import Prompt, given_prompts, held_out_prompts
from hs_assets.evaluation.statistics import steps_and_accepted
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.registry.history import dataset_group
from hs_assets.registry.releases import Comparison
from hs_assets.registry.versions import DraftSpec, Version
from hs_assets.registry.warm_start import FILES
from hs_assets.release.findings import EARLIER, GIVEN, OVERALL, SHIPPED, category_group
from hs_assets.store.artifacts import Artifact
from hs_assets.target.weights import TargetParts, read_parts
from hs_assets.utils.memory import free_memory
from hs_assets.utils.progress import Progress

MOST_ANSWER_TOKENS = 256  # more answers tell more than longer ones
MEAN_SAMPLE_TOKENS = 1024  # longer prompts get fewer answers, because their states wait on disk


def compare_drafts(
    pipeline: Pipeline, inputs: DraftSpec, released: Version | None, best: Mapping[str, Version], progress: Progress
) -> list[Comparison]:
    """Return the comparisons of a candidate with the released draft, and on each dataset with its `best` one.

    With none released, a fine-tuned MTP head is compared with the head that the target ships, if there is one.
    """
    store, parts = pipeline.store, read_parts(pipeline.target)
    versions = [released, *best.values()] if released else []
    candidate = _load(inputs.draft(store), inputs, parts)
    distinct = {version.name: version.inputs for version in versions}
    baselines = {name: _load(other.draft(store), other, parts) for name, other in distinct.items()}
    if not released and (shipped := _shipped_head(candidate, parts)):
        baselines[SHIPPED] = shipped
    if not baselines:
        return []

    settings = pipeline.recipe.release
    answerer = Answerer(pipeline.recipe, pipeline.target, inputs, progress, pipeline.serves())
    sampler, longest = answerer.sampler, answerer.longest_prompt
    trained = [other.draft(store) for other in (inputs, *distinct.values())]
    sources = list(held_out_prompts(store, inputs, sampler, longest, settings.samples, trained).values())
    if pipeline.prompts:
        sources.append(given_prompts(pipeline.prompts.rows, sampler, longest, settings.samples))
    max_tokens = min(answerer.budget.max_tokens, MOST_ANSWER_TOKENS)
    prompts: list[Prompt] = []
    schedules = []
    for source in filter(None, sources):
        numbers = range(len(prompts), len(prompts) + len(source))
        schedules.append(schedule(numbers, _most_answers(source, max_tokens, settings.samples)))
        prompts += source
    if not prompts:
        return []
    checks = _checks(prompts, released, {dataset: version.name for dataset, version in best.items()})
    score = partial(_score, answerer, candidate, baselines, prompts, max_tokens)
    # Each round would start vLLM twice, which takes longer than all the answers do.
    return compare(schedules, checks, score, settings.tolerance, in_rounds=not answerer.serve)


def _most_answers(prompts: list[Prompt], max_tokens: int, samples: int) -> int:
    tokens = np.mean([len(prompt.ids) for prompt in prompts]) + max_tokens
    return min(samples, max(FIRST_ROUND, int(samples * MEAN_SAMPLE_TOKENS / tokens)))


def _checks(prompts: list[Prompt], released: Version | None, best: Mapping[str, str]) -> list[Check]:
    """Return what the candidate must pass. The first check is on all prompts."""
    baseline = released.name if released else SHIPPED
    before = {chunk.digest: set(chunk.absent) for chunk in released.inputs.chunks} if released else {}
    datasets: dict[str, list[int]] = defaultdict(list)
    categories: dict[str, list[int]] = defaultdict(list)
    earlier = []
    for number, prompt in enumerate(prompts):
        (datasets if prompt.row else categories)[prompt.category].append(number)
        if prompt.row and prompt.row[0] in before and prompt.row[1] not in before[prompt.row[0]]:
            earlier.append(number)

    checks = [Check(OVERALL, baseline, range(len(prompts)), needs_evidence=False)]
    for dataset, numbers in datasets.items():
        for name in dict.fromkeys([baseline, best.get(dataset, baseline)]):
            checks.append(Check(dataset_group(dataset), name, numbers))
    if earlier and len(earlier) < len(prompts):  # so that gains on new rows cannot hide a loss
        checks.append(Check(EARLIER, baseline, earlier))
    if categories:
        checks.append(Check(GIVEN, baseline, [number for number, prompt in enumerate(prompts) if not prompt.row]))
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
    """Return the counts that `evidence.Scorer` describes. The target and each draft have the device in turn."""
    generations = answerer.varied_answers([(prompts[n], variant) for n, variant in answers], max_tokens, "release")
    drafts = [candidate, *baselines.values()]
    runs = []
    with answerer.predictor(generations, sorted({layer for draft in drafts for layer in draft.layers})) as predictor:
        for draft in drafts:
            runs.append(predictor.accepted_lengths(draft))
            draft.cpu()
            free_memory()
    counts = {}
    for (name, baseline), baseline_runs in zip(baselines.items(), runs[1:], strict=True):
        steps = [candidate.steps, baseline.steps]
        if baseline.method == candidate.method:  # to draft fewer at a time is no loss
            steps = [min(steps)] * 2
        pair = [steps_and_accepted(runs[0], steps[0]), steps_and_accepted(baseline_runs, steps[1])]
        counts[name] = np.stack(pair, 1)
    return counts


def _load(stored: Artifact, inputs: DraftSpec, parts: TargetParts) -> Draft:
    for name in FILES:
        stored.open(name).close()  # checks it
    return load_draft(stored.store.url(stored.folder()), parts, inputs.settings)


def _shipped_head(candidate: Draft, target: TargetParts) -> Draft | None:
    """Return the MTP head that the target is served with when it has no draft of ours."""
    if not (isinstance(candidate, Mtp) and candidate.plan.shipped and target.files):
        return None
    config = plan_heads(target.files.config(), target.files.names, None).config
    head = Mtp(target, config, candidate.vocabulary, candidate.settings)
    head.load_shipped()
    return head
