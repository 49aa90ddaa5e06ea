"""The stage that decides whether a version replaces the released draft, and the ways to decide that by hand."""

import time

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.results import gate_fingerprint, is_report_current, report_artifact, wanted_evaluation
from hs_assets.registry.eval_reports import last_report
from hs_assets.registry.releases import Pointer, Releases
from hs_assets.registry.versions import Version, natural_order
from hs_assets.registry.warm_start import FILES, find_version
from hs_assets.release import hub
from hs_assets.release.documents import render_card, render_page
from hs_assets.release.findings import RESULTS_FILE, Cost, GateResults, collect_results, template_context
from hs_assets.release.verdict import LoadAnswerer, judge
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.utils.errors import UserError


def release(pipeline: Pipeline, version: Version, load_answerer: LoadAnswerer) -> tuple[Manifest, Pointer]:
    """Put a version through the gate, and return the manifest of its report and the gate's decision.

    A version is judged again only if its evaluation or the settings change, so running again does not undo a rollback.
    `load_answerer` is called only if drafts have to be compared.
    """
    pipeline.read_prompts()
    evaluation = wanted_evaluation(pipeline, version.inputs)
    evaluation.manifest()  # raises if the version has not been evaluated
    report = report_artifact(pipeline, version, evaluation)
    gate = gate_fingerprint(pipeline, evaluation)
    releases = pipeline.releases()

    decision = releases.standing_decision(version.name, gate)
    if decision and is_report_current(pipeline, version, evaluation):
        return report.manifest(), decision
    if report.committed():  # its decision is lost or overruled, or its draft was trained again
        pipeline.store.delete(report.path)
    _require_current_weights(pipeline, version)

    began = time.monotonic()
    decision = _decide(pipeline, releases, version, gate, load_answerer)
    results = collect_results(pipeline, version)
    results.costs.append(Cost(stage="release", seconds=time.monotonic() - began, tokens=0, bytes=0))
    sync_hub(pipeline, releases, {version.name: results})  # before the report, so that a failed push is tried again
    return _write_report(pipeline, version, results, report), decision


def withdraw_if_refuted(pipeline: Pipeline, version: Version) -> None:
    """Withdraw a released draft that has now failed in vLLM. That vLLM failed to start says nothing against it."""
    report = last_report(pipeline.store, version.inputs)
    releases = pipeline.releases()

    def withdrawal() -> Pointer:
        history = [name for name in releases.pointer.history if name != version.name]
        return releases.after(history, version=version.name, passed=False, why="It failed in vLLM after its release.")

    if report and report.served and report.problems and releases.pointer.released == version.name:
        releases.decide(withdrawal)
        sync_hub(pipeline, releases)
    elif not releases.released:  # an earlier try may not have reached the hub
        sync_hub(pipeline, releases)


def set_release(pipeline: Pipeline, name: str | None) -> Pointer:
    """Release the named version whatever the gate said or, given no name, roll back. Returns the new pointer."""
    releases = pipeline.releases()

    def decision() -> Pointer:
        chosen = _rollback_target(releases) if name is None else name
        version = find_version(chosen, list(releases.versions.values()))
        _require_sound(version, version.inputs.draft(pipeline.store))
        return _pointer_at(releases, version.name)

    pointer = releases.decide(decision)
    sync_hub(pipeline, releases)
    return pointer


def released_folder(releases: Releases) -> str:
    """Return the path or URL of the released draft in the store, after checking its files."""
    version = releases.require_released()
    draft = version.inputs.draft(releases.store)
    _require_sound(version, draft)
    return releases.store.url(draft.folder())


def sync_hub(pipeline: Pipeline, releases: Releases, unstored: dict[str, GateResults] | None = None) -> None:
    """Make the repository that `release.push` names hold the released draft, or none if none is released.

    `unstored` has, by version, results that are not in the store yet.
    """
    repository = pipeline.recipe.release.push
    if not repository:
        return
    if version := releases.released:
        _push(pipeline, version, (unstored or {}).get(version.name))
    elif any(decision.released for decision in releases.decisions):
        try:
            hub.withdraw(repository, "Withdraw the draft")
        except UserError as error:
            raise UserError(f"No draft is released now, but the last one is still on the hub. {error}") from None


def _require_current_weights(pipeline: Pipeline, version: Version) -> None:
    if pipeline.target.pin.weights != version.inputs.states.weights:
        raise UserError(f"{version.name} was made for other weights than the target has now. Run the recipe again.")


def _decide(
    pipeline: Pipeline, releases: Releases, version: Version, gate: str, load_answerer: LoadAnswerer
) -> Pointer:
    """Return the gate's decision with this fingerprint. It is made and published unless some process already has."""

    def decision() -> Pointer:
        standing = releases.standing_decision(version.name, gate)
        return standing or judge(pipeline, releases, version, gate, load_answerer)

    return releases.decide(decision)


def _write_report(pipeline: Pipeline, version: Version, results: GateResults, report: Artifact) -> Manifest:
    """Commit the version's results, its model card and its HTML report."""
    context = template_context(pipeline, version, results)
    # The file outlasts the release, so it says only what stays true.
    lasting = {"is_stored": True, "state": "Passed the gate" if context["draft"]["gate"]["passed"] else "Refused"}
    with Writer(report) as writer:
        writer.write(RESULTS_FILE, results.model_dump_json(indent=1).encode())
        writer.write(paths.CARD_FILE, render_card(context).encode())
        writer.write(paths.REPORT_FILE, render_page("report", context | lasting).encode())
        draft = version.inputs.draft(pipeline.store).manifest()
        return writer.commit(lengths=results.lengths, draft=draft.writer, time=time.time())


def _rollback_target(releases: Releases) -> str:
    """Return the last earlier release that has another draft than the released one."""
    pointer = releases.pointer
    for name in reversed(pointer.earlier):
        if releases.draft_path(name) != pointer.draft:
            return name
    raise UserError(f"There is nothing to roll back to: {releases.recipe} has released no other draft.")


def _pointer_at(releases: Releases, version: str) -> Pointer:
    """Return the pointer that releases a version by hand. The drafts of all later releases are withdrawn."""
    pointer = releases.pointer
    earlier = [name for name in pointer.history if natural_order(name) < natural_order(version)]
    replaced = {releases.draft_path(name) for name in pointer.history if name not in earlier}
    is_rollback = pointer.released is not None and natural_order(pointer.released) > natural_order(version)
    return releases.after(
        [*earlier, version],
        version=version,
        withdrawn=sorted({*pointer.withdrawn, *replaced} - {releases.draft_path(version)}),
        why=f"It replaced {pointer.released}, which was rolled back." if is_rollback else "It was chosen by hand.",
    )


def _push(pipeline: Pipeline, version: Version, results: GateResults | None) -> None:
    settings = pipeline.recipe.release
    draft = version.inputs.draft(pipeline.store)
    if not draft.is_whole():
        return
    card = render_card(template_context(pipeline, version, results, served_from=settings.push))
    try:
        hub.push(settings, draft, card, f"Release {version.name}")
    except UserError as error:
        command = f"hs-assets release {pipeline.recipe.file} --set {version.name}"
        raise UserError(f"{version.name} is released, but not pushed. {error} To push it: {command}") from None


def _require_sound(version: Version, draft: Artifact) -> None:
    """Refuse a draft that has lost a file or, on a disk, fails its checksums.

    An object store keeps checksums of its own, and to read the files there would be to download them.
    """
    if not draft.is_whole():
        raise UserError(
            f"The draft of {version.name} is not whole in the store: it was never trained, or is lost. "
            "`hs-assets run` trains the newest version again, and `hs-assets release` with `--set VERSION` chooses one."
        )
    if draft.store.is_local:
        for name in FILES:
            draft.open(name).close()
