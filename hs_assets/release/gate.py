"""The stage that decides whether a version replaces the released draft, and the ways to decide so by hand."""

import time
from collections.abc import Callable

from hs_assets.pipeline.drafts import CARD, REPORT
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.results import gate_fingerprint, outcome, report_artifact, wanted_evaluation
from hs_assets.registry.eval_reports import last_report
from hs_assets.registry.releases import Pointer, Releases
from hs_assets.registry.versions import Version, natural
from hs_assets.registry.warm_start import FILES, find_version
from hs_assets.release import documents, hub
from hs_assets.release.findings import FINDINGS, Cost, Findings, findings_of, template_context
from hs_assets.release.verdict import is_whole, judge
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress


def release(
    pipeline: Pipeline, version: Version, progress: Progress, free_device: Callable[[], None]
) -> tuple[Manifest, Pointer]:
    """Return the version's report and the gate's decision. It is judged once for each evaluation, so rollbacks hold."""
    pipeline.read_prompts()
    evaluation = wanted_evaluation(pipeline, version.inputs)
    evaluation.manifest()
    out, gate = report_artifact(pipeline, version, evaluation), gate_fingerprint(pipeline, evaluation)
    releases = pipeline.releases()
    if outcome(pipeline, "release", version) == out and (decision := releases.gate_decision(version.name, gate)):
        return out.manifest(), decision
    if out.committed():
        pipeline.store.delete(out.path)
    if pipeline.target.pin.weights != version.inputs.states.weights:
        raise UserError(f"{version.name} was made for other weights than the target has now. Run the recipe again.")
    free_device()
    began = time.monotonic()

    def decide() -> Pointer:
        return releases.gate_decision(version.name, gate) or judge(pipeline, releases, version, gate, progress)

    decision = releases.decide(decide)
    findings = findings_of(pipeline, version)
    findings.costs.append(Cost(stage="release", seconds=time.monotonic() - began, tokens=0, bytes=0))
    facts = template_context(pipeline, version, findings)
    push(pipeline, releases, (version.name, findings))
    with Writer(out) as writer:
        writer.write(FINDINGS, findings.model_dump_json(indent=1).encode())
        writer.write(CARD, documents.card(facts).encode())
        writer.write(REPORT, documents.render_report(facts).encode())
        lengths = {name: figures["length"] for name, figures in findings.groups.items()}
        draft = version.inputs.draft(pipeline.store).manifest()
        return writer.commit(lengths=lengths, draft=draft.writer, time=time.time()), decision


def withdraw_if_refuted(pipeline: Pipeline, version: Version) -> None:
    """For a released draft that vLLM has now served badly. That vLLM failed to start says nothing against it."""
    report, releases = last_report(pipeline.store, version.inputs), pipeline.releases()
    if report and report.served and report.problems and releases.pointer.released == version.name:

        def withdrawal() -> Pointer:
            line = [name for name in releases.pointer.line if name != version.name]
            return releases.after(line, version=version.name, passed=False, why="It failed in vLLM after its release.")

        releases.decide(withdrawal)
        push(pipeline, releases)
    elif not releases.released:  # an earlier try may not have reached the hub
        push(pipeline, releases)


def set_release(pipeline: Pipeline, name: str | None) -> Pointer:
    """Release the named version whatever the gate said, or else the draft before the released one."""
    releases, store = pipeline.releases(), pipeline.store

    def decision() -> Pointer:
        pointer = releases.pointer
        before = (own for own in reversed(pointer.earlier) if releases.draft_path(own) != pointer.draft)
        if (chosen := next(before, None) if name is None else name) is None:
            raise UserError(f"There is nothing to roll back to: {pipeline.recipe.name} has released no other draft.")
        version = find_version(chosen, list(releases.versions.values()))
        _require_sound(version, version.inputs.draft(store))
        line = [own for own in pointer.line if natural(own) < natural(version.name)]
        left = {releases.draft_path(own) for own in pointer.line if own not in line}
        back = pointer.released and natural(pointer.released) > natural(version.name)
        return releases.after(
            [*line, version.name],
            version=version.name,
            withdrawn=sorted({*pointer.withdrawn, *left} - {releases.draft_path(version.name)}),
            why=f"It replaced {pointer.released}, which was rolled back." if back else "It was chosen by hand.",
        )

    pointer = releases.decide(decision)
    push(pipeline, releases)
    return pointer


def released_folder(pipeline: Pipeline) -> str:
    releases = pipeline.releases()
    if not (version := releases.released):
        last = releases.pointer
        why = f"{last.version} was refused. {last.why}" if last.why else "`hs-assets run` makes one."
        raise UserError(f"{pipeline.recipe.name} has no released draft. {why}")
    _require_sound(version, draft := version.inputs.draft(pipeline.store))
    return pipeline.store.url(draft.folder())


def push(pipeline: Pipeline, releases: Releases, fresh: tuple[str, Findings] | None = None) -> None:
    """The hub follows the pointer. `fresh` are a version's findings that are not in the store yet."""
    settings, version = pipeline.recipe.release, releases.released
    if settings.push and not version and any(decision.released for decision in releases.decisions):
        try:
            hub.withdraw(settings.push, "Withdraw the draft")
        except UserError as error:
            raise UserError(f"No draft is released now, but the last one is still on the hub. {error}") from None
    if settings.push and version and is_whole(draft := version.inputs.draft(pipeline.store)):
        facts = template_context(
            pipeline, version, fresh[1] if fresh and fresh[0] == version.name else None, settings.push
        )
        try:
            hub.push(settings, draft, documents.card(facts), f"Release {version.name}")
        except UserError as error:
            again = f"hs-assets release {pipeline.recipe.file} --set {version.name}"
            raise UserError(f"{version.name} is released, but not pushed. {error} To push it: {again}") from None


def _require_sound(version: Version, draft: Artifact) -> None:
    """On a disk, by checksum. An object store keeps its own, and to read the files would be to download them."""
    if not is_whole(draft):
        raise UserError(
            f"The draft of {version.name} is not whole in the store: it was never trained, or is lost. "
            "`hs-assets run` trains the newest version again, and `hs-assets release` with `--set VERSION` chooses one."
        )
    for name in () if "://" in draft.store.url(draft.path) else FILES:
        draft.open(name).close()
