"""The gate's rules: what keeps a version from release, whom it is compared with, and the reason in words."""

from hs_assets.evaluation.evidence import MARGIN, failures
from hs_assets.pipeline.drafts import evaluation_of
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.registry.eval_reports import EvaluationReport
from hs_assets.registry.history import best_after, best_released, is_loss
from hs_assets.registry.releases import Comparison, Pointer, Releases
from hs_assets.registry.speeds import fastest, speedups
from hs_assets.registry.versions import DraftSpec, Version, natural
from hs_assets.store.artifacts import Artifact
from hs_assets.utils.progress import Progress


def judge(pipeline: Pipeline, releases: Releases, version: Version, gate: str, progress: Progress) -> Pointer:
    """Return the pointer after the gate's decision on a version. `gate` is the fingerprint of what it goes by."""
    inputs, line, settings = version.inputs, releases.pointer.line, pipeline.recipe.release
    report = evaluation_of(pipeline, inputs)[1]
    decision = {"version": version.name, "gate": gate}
    if refusal := _blocker(pipeline, releases, version, report):
        return releases.after(line, **decision, passed=False, why=refusal)
    if refusal := not_worth_serving(report, settings.min_length):
        if not _chosen_by_hand(releases, version):  # a new evaluation may refute one that the gate had released
            line = [name for name in line if name != version.name]
        return releases.after(line, **decision, passed=False, why=refusal)

    released, why = _released_baseline(pipeline, releases, inputs)
    best = best_released(releases)
    comparisons = []
    if inputs.draft(pipeline.store).path != releases.pointer.draft:
        comparisons = _compare(pipeline, releases, inputs, released, best, progress)
        datasets = sorted({chunk.dataset for chunk in inputs.chunks})
        best = best_after(version.name, datasets, comparisons)
    if released and not comparisons:
        why = f"It could not be compared with {released.name}: no held-out prompt got an answer that is long enough."
        return releases.after(line, **decision, passed=False, why=why)
    against = comparisons[0].against if comparisons else None
    if failed := failures(comparisons):
        why = _explain_failure(failed, settings.tolerance, bool(inputs.refresh))
        return releases.after(line, **decision, passed=False, why=why, against=against, comparisons=comparisons)
    if comparisons:
        why = f"It is no worse than {against} beyond release.tolerance, and scores {_figures(comparisons[0])}."
    line = line if version.name in line else [*line, version.name]
    return releases.after(line, **decision, why=why, against=against, comparisons=comparisons, best=best)


def not_worth_serving(report: EvaluationReport, min_length: float) -> str | None:
    """Return why a draft would not speed its target up, if its evaluation says so."""
    if report.figures and report.figures["length"] < min_length:
        return (
            f"Its acceptance length is {report.figures['length']:.3f}, under release.min_length ({min_length:g}), so "
            "it would hardly speed the target up. Train on more rows, or on the target's own answers with "
            "`answers: {regenerate: true}`."
        )
    best = fastest(speedups(report.speeds))
    if report.accelerator and best and best["speedup"] < 1:
        return (
            f"It was slower than the target alone at every concurrency: {best['speedup']:.2f} times its speed at "
            "best. Try another draft.type or more rows, or time your own load with evaluation.concurrency."
        )
    return None


def is_whole(draft: Artifact) -> bool:
    return bool(draft.committed()) and not draft.damage_errors()


def _blocker(pipeline: Pipeline, releases: Releases, version: Version, report: EvaluationReport) -> str | None:
    """Return why a version cannot be released, however good it is."""
    pointer, inputs = releases.pointer, version.inputs
    if report.problems:
        return f"It failed in vLLM. {' '.join(report.problems)}"
    if inputs.draft(pipeline.store).path in pointer.withdrawn:
        return "Its draft was rolled back."
    if inputs.refresh and inputs.refresh.parent in pointer.withdrawn and pointer.released != version.name:
        return f"It was trained on from {version.parent}, which was rolled back."
    if pointer.released and natural(pointer.released) > natural(version.name):
        return f"A later version, {pointer.released}, is released."
    return None


def _chosen_by_hand(releases: Releases, version: Version) -> bool:
    return any(one.version == version.name and one.passed and not one.gate for one in releases.decisions)


def _released_baseline(pipeline: Pipeline, releases: Releases, inputs: DraftSpec) -> tuple[Version | None, str]:
    """Return the released draft to compare with, or why there is none."""
    store = pipeline.store
    line = [releases.versions[name] for name in reversed(releases.pointer.line) if name in releases.versions]
    if not (released := next((version for version in line if is_whole(version.inputs.draft(store))), None)):
        return None, "The released draft is no longer in the store." if line else "No draft was released before it."
    if released.inputs.draft(store).path == inputs.draft(store).path:
        return None, f"Its draft is the released one, that of {released.name}."
    if not _comparable(inputs, released.inputs):
        return None, f"{released.name} was made for another target or tokenizer, so the two were not compared."
    return released, ""


def _comparable(*versions: DraftSpec) -> bool:
    return len({(one.tokens.tokenizer, one.states.num_layers, one.states.hidden_size) for one in versions}) == 1


def _compare(
    pipeline: Pipeline,
    releases: Releases,
    inputs: DraftSpec,
    released: Version | None,
    best: dict[str, str],
    progress: Progress,
) -> list[Comparison]:
    if not released and inputs.settings.type != "mtp":  # only such a target ships a draft of its own
        return []
    from hs_assets.evaluation.compare import compare_drafts

    usable = {}
    for dataset in {chunk.dataset for chunk in inputs.chunks} & best.keys():
        version = releases.versions[best[dataset]]
        if is_whole(version.inputs.draft(pipeline.store)) and _comparable(inputs, version.inputs):
            usable[dataset] = version
    return compare_drafts(pipeline, inputs, released, usable, progress)


def _explain_failure(failed: list[Comparison], tolerance: float, refreshed: bool) -> str:
    first = failed[0]
    if first.worse:
        why = f"It is worse than {first.against} on {first.on}: {_figures(first)}."
    else:
        why = f"It could not be shown to be no worse than {first.against} on {first.on}: {_figures(first)}."
        if not is_loss(first, tolerance):
            why += f" A loss of {MARGIN * tolerance:.1%} is not ruled out."
        why += " More held-out rows, or a higher release.samples, would give more evidence."
    if others := sorted({comparison.on for comparison in failed} - {first.on}):
        why += f" It also fails on {', '.join(others)}."
    if refreshed and any(is_loss(comparison, tolerance) for comparison in failed):
        why += " The next version will train from scratch."
    return why


def _figures(comparison: Comparison) -> str:
    return (
        f"an acceptance length of {comparison.candidate:.2f} against {comparison.released:.2f} "
        f"({comparison.candidate / comparison.released - 1:+.1%}), on the target's answers "
        f"({comparison.answers:,}) to prompts that neither was trained on ({comparison.prompts:,})"
    )
