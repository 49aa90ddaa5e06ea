"""The gate's rules: what keeps a version from release, which baselines it is compared with, and the reason in words."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from hs_assets.evaluation.evidence import MARGIN, failures
from hs_assets.pipeline.drafts import evaluation_of
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.registry.eval_reports import EvaluationReport
from hs_assets.registry.fit import TargetTraits, misfit, same_vocabulary
from hs_assets.registry.history import best_after, best_released, is_loss
from hs_assets.registry.releases import Comparison, Pointer, Releases
from hs_assets.registry.speeds import fastest, speedups
from hs_assets.registry.versions import DraftSpec, Version, natural_order
from hs_assets.store.store import Store

if TYPE_CHECKING:
    from hs_assets.evaluation.answering import Answerer

LoadAnswerer = Callable[[Pipeline, DraftSpec, bool], "Answerer"]  # as `Worker.answerer`


def judge(pipeline: Pipeline, releases: Releases, version: Version, gate: str, load_answerer: LoadAnswerer) -> Pointer:
    """Return the pointer after the gate's decision on a version. `gate` is the fingerprint of its evidence."""
    inputs = version.inputs
    settings = pipeline.recipe.release
    history = releases.pointer.history
    _, report = evaluation_of(pipeline, inputs)
    decided = partial(releases.after, version=version.name, gate=gate)

    if refusal := _blocker(releases, version, report):
        return decided(history, passed=False, why=refusal)
    if refusal := not_worth_serving(report, settings.min_length):
        if not _chosen_by_hand(releases, version):  # a new evaluation may refute one that the gate had released
            history = [name for name in history if name != version.name]
        return decided(history, passed=False, why=refusal)

    released, why = _released_baseline(releases, inputs)
    best = best_released(releases)
    comparisons = []
    if releases.draft_path(version.name) != releases.pointer.draft:
        comparisons = _compare(pipeline, releases, inputs, released, best, load_answerer)
        datasets = sorted({chunk.dataset for chunk in inputs.chunks})
        best = best_after(version.name, datasets, comparisons)
    if released and not comparisons:
        why = f"It could not be compared with {released.name}: no held-out prompt got an answer that is long enough."
        return decided(history, passed=False, why=why)

    against = comparisons[0].against if comparisons else None
    if failed := failures(comparisons):
        why = _explain_failure(failed, settings.tolerance, bool(inputs.refresh))
        return decided(history, passed=False, why=why, against=against, comparisons=comparisons)
    if comparisons:
        why = f"It is no worse than {against} beyond release.tolerance, and scores {_scores(comparisons[0])}."
    if version.name not in history:
        history = [*history, version.name]
    return decided(history, why=why, against=against, comparisons=comparisons, best=best)


def may_load_target(pipeline: Pipeline, version: Version) -> bool:
    """Return whether `judge` may run the target. If not, its pod gets no GPU. It does so only to compare drafts."""
    releases = pipeline.releases()
    _, report = evaluation_of(pipeline, version.inputs)
    if _blocker(releases, version, report) or not_worth_serving(report, pipeline.recipe.release.min_length):
        return False
    return bool(releases.pointer.history) or version.inputs.settings.method.target_may_ship


def not_worth_serving(report: EvaluationReport, min_length: float) -> str | None:
    """Return why a draft would not speed its target up, if its evaluation says so."""
    if report.figures and report.figures["length"] < min_length:
        return (
            f"Its acceptance length is {report.figures['length']:.3f}, under release.min_length ({min_length:g}), so "
            "it would hardly speed the target up. Train on more rows and, if the answers are not the target's own, set "
            "`answers: {regenerate: true}`."
        )
    best = fastest(speedups(report.speeds))
    if report.accelerator and best and best["speedup"] < 1:
        return (
            f"It was slower than the target alone at every concurrency: {best['speedup']:.2f} times its speed at "
            "best. Try another draft.type or more rows, or time your own load with evaluation.concurrency."
        )
    return None


def _blocker(releases: Releases, version: Version, report: EvaluationReport) -> str | None:
    """Return why a version cannot be released, however good it is."""
    pointer = releases.pointer
    refresh = version.inputs.refresh
    if report.problems:
        return f"It failed in vLLM. {' '.join(report.problems)}"
    if releases.draft_path(version.name) in pointer.withdrawn:
        return "Its draft was rolled back."
    if refresh and refresh.parent in pointer.withdrawn and pointer.released != version.name:
        return f"It was refreshed from {version.parent}, which was rolled back."
    if pointer.released and natural_order(pointer.released) > natural_order(version.name):
        return f"A later version, {pointer.released}, is released."
    return None


def _chosen_by_hand(releases: Releases, version: Version) -> bool:
    return any(one.version == version.name and one.passed and not one.gate for one in releases.decisions)


def _released_baseline(releases: Releases, inputs: DraftSpec) -> tuple[Version | None, str]:
    """Return the last released version whose draft is whole, to compare with, or else why there is none."""
    store = releases.store
    history = [releases.versions[name] for name in reversed(releases.pointer.history) if name in releases.versions]
    released = next((version for version in history if version.inputs.draft(store).is_whole()), None)
    if not released:
        return None, "The released draft is no longer in the store." if history else "No draft was released before it."
    if released.inputs.draft(store).path == inputs.draft(store).path:
        return None, f"Its draft is the released one, that of {released.name}."
    if not _comparable(store, inputs, released.inputs):
        return None, f"{released.name} was made for another target or tokenizer, so the two were not compared."
    return released, ""


def _comparable(store: Store, candidate: DraftSpec, baseline: DraftSpec) -> bool:
    """Return whether the baseline can be scored on the candidate's target, which may be a fine-tune of its own."""
    if candidate.states.weights == baseline.states.weights:
        return same_vocabulary(store, candidate.tokens.tokenizer, baseline.tokens.tokenizer)
    return not misfit(store, baseline, TargetTraits.of_inputs(candidate))


def _compare(
    pipeline: Pipeline,
    releases: Releases,
    inputs: DraftSpec,
    released: Version | None,
    best: dict[str, str],
    load_answerer: LoadAnswerer,
) -> list[Comparison]:
    """Return the comparisons with every baseline that can be scored. It loads torch only if there may be one."""
    if not released and not inputs.settings.method.target_may_ship:
        return []
    from hs_assets.evaluation.compare import compare_drafts

    usable = {}
    for dataset in {chunk.dataset for chunk in inputs.chunks} & best.keys():
        version = releases.versions[best[dataset]]
        if version.inputs.draft(pipeline.store).is_whole() and _comparable(pipeline.store, inputs, version.inputs):
            usable[dataset] = version
    answerer = load_answerer(pipeline, inputs, pipeline.serves())
    return compare_drafts(answerer, pipeline.store, pipeline.prompts, released, usable)


def _explain_failure(failed: list[Comparison], tolerance: float, refreshed: bool) -> str:
    """Return the reason for a refusal, which leads with the worst of the failed comparisons."""
    first = failed[0]
    if first.worse:
        why = f"It is worse than {first.against} on {first.on}: {_scores(first)}."
    else:
        why = f"It could not be shown to be no worse than {first.against} on {first.on}: {_scores(first)}."
        if not is_loss(first, tolerance):
            why += f" A loss of {MARGIN * tolerance:.1%} is not ruled out."
        why += " More held-out rows, or a higher release.samples, would give more evidence."
    others = sorted({comparison.on for comparison in failed} - {first.on})
    if others:
        why += f" It also fails on {', '.join(others)}."
    if refreshed and any(is_loss(comparison, tolerance) for comparison in failed):
        why += " The next version will train from scratch."
    return why


def _scores(comparison: Comparison) -> str:
    return (
        f"an acceptance length of {comparison.candidate:.2f} against {comparison.released:.2f} "
        f"({comparison.candidate / comparison.released - 1:+.1%}), on the target's answers "
        f"({comparison.answers:,}) to prompts that neither was trained on ({comparison.prompts:,})"
    )
