"""The stage that decides whether a version replaces the released draft, and the ways to decide so by hand."""

import time

from hs_assets.errors import UserError
from hs_assets.evaluation.pointer import Comparison, Pointer, Releases
from hs_assets.evaluation.reports import last_report
from hs_assets.pipeline import Pipeline
from hs_assets.release import documents, hub
from hs_assets.release.findings import FINDINGS, OVERALL, Cost, Findings, facts_of, with_accounts
from hs_assets.results import gate_fingerprint, outcome, report_artifact, wanted_evaluation
from hs_assets.stages import Worker
from hs_assets.status import CARD, REPORT, evaluation_of
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.training.origin import FILES, find_version
from hs_assets.training.versions import Inputs, Version, natural

SHIPPED = "the target's own head"
PAYS = 1.2  # tokens a step. Under that, drafting costs about as much time as it saves.


def release(worker: Worker, pipeline: Pipeline, version: Version) -> tuple[Manifest, Pointer]:
    """A version is judged once for each evaluation of it, so to come here again undoes no rollback."""
    pipeline.read_prompts()
    evaluation = wanted_evaluation(pipeline, version.inputs)
    evaluation.manifest()
    out, gate = report_artifact(pipeline, version, evaluation), gate_fingerprint(pipeline, evaluation)
    releases = pipeline.releases()
    if outcome(pipeline, "release", version) == out and (decision := releases.by_gate(version.name, gate)):
        return out.manifest(), decision
    if out.committed():
        pipeline.store.delete(out.path)
    if pipeline.target.pin.weights != version.inputs.states.weights:
        raise UserError(f"{version.name} was made for other weights than the target has now. Run the recipe again.")
    from hs_assets.release.contest import Contest

    worker.close()
    findings, began = Findings(), time.monotonic()

    def judge() -> Pointer:
        nonlocal findings
        made, bar = releases.by_gate(version.name, gate), _bar(pipeline, releases, version)
        rival, unopposed = (None, "") if made or bar else _rival(pipeline, releases, version.inputs)
        fresh = version.inputs.draft(pipeline.store).path != releases.pointer.draft and not (made or bar)
        contest = Contest(pipeline, version.inputs, rival.inputs if rival else None, fresh, worker.progress)
        findings, comparisons = contest.run()
        if made:
            return made
        line, against = releases.pointer.line, rival.name if rival else SHIPPED if comparisons else None
        if losses := sorted((own for own in comparisons if own.worse), key=lambda own: own.candidate / own.released):
            others = f" It also loses on {', '.join(own.on for own in losses[1:])}." if losses[1:] else ""
            bar = f"It is worse than {against} on {losses[0].on}: {_figures(losses[0])}.{others}"
        elif comparisons:
            unopposed = f"It is nowhere clearly worse than {against}, and yields {_figures(comparisons[0])}."
        if (length := findings.groups[OVERALL]["length"]) < PAYS:
            unopposed += f" At {length:.2f} tokens a step it will hardly speed the target up: see Troubleshooting."
        return releases.after(
            line if bar or version.name in line else [*line, version.name],
            version=version.name,
            gate=gate,
            passed=not bar,
            why=bar or unopposed,
            against=against,
            comparisons=comparisons,
        )

    decision = releases.decide(judge)
    findings = with_accounts(findings, pipeline, version)
    findings.costs.append(Cost(stage="release", seconds=time.monotonic() - began, tokens=0, bytes=0))
    facts = facts_of(pipeline, version, findings)
    push(pipeline, releases, (version.name, findings))
    with Writer(out) as writer:
        writer.write(FINDINGS, findings.model_dump_json(indent=1).encode())
        writer.write(CARD, documents.card(facts).encode())
        writer.write(REPORT, documents.page(facts).encode())
        lengths = {name: own["length"] for name, own in findings.groups.items()}
        draft, quotes = version.inputs.draft(pipeline.store).manifest(), findings.answer and findings.answer.row
        return writer.commit(lengths=lengths, draft=draft.writer, quotes=quotes, time=time.time()), decision


def _figures(own: Comparison) -> str:
    return f"{own.candidate:.2f} against {own.released:.2f} tokens a step over {own.prompts:,} prompts"


def _bar(pipeline: Pipeline, releases: Releases, version: Version) -> str | None:
    """Why a version cannot be released, however good it is."""
    pointer, inputs = releases.pointer, version.inputs
    if problems := evaluation_of(pipeline, inputs)[1].problems:
        return f"It failed in vLLM. {' '.join(problems)}"
    report, least = evaluation_of(pipeline, inputs)[1], pipeline.recipe.release.min_length
    if (figures := report.served or report.predicted) and figures["length"] < least:
        return f"Its acceptance length is {figures['length']:.2f}, and release.min_length is {least:g}."
    if inputs.draft(pipeline.store).path in pointer.withdrawn:
        return "Its draft was rolled back."
    if inputs.refresh and inputs.refresh.parent in pointer.withdrawn and pointer.released != version.name:
        return f"It was trained on from {version.parent}, which was rolled back."
    if pointer.released and natural(pointer.released) > natural(version.name):
        return f"A later version, {pointer.released}, is released."
    return None


def _rival(pipeline: Pipeline, releases: Releases, inputs: Inputs) -> tuple[Version | None, str]:
    """The draft to compare with, or why there is none."""
    line = [releases.versions[name] for name in reversed(releases.pointer.line) if name in releases.versions]
    if not (rival := next((version for version in line if _whole(version.inputs.draft(pipeline.store))), None)):
        return None, "The released draft is no longer in the store." if line else "No draft was released before it."
    if rival.inputs.draft(pipeline.store).path == inputs.draft(pipeline.store).path:
        return None, f"Its draft is the released one, that of {rival.name}."
    shapes = {(own.tokens.tokenizer, own.states.num_layers, own.states.hidden_size) for own in (inputs, rival.inputs)}
    if len(shapes) > 1:
        return None, f"{rival.name} was made for another target or tokenizer, so the two were not compared."
    return rival, ""


def withdraw_if_refuted(pipeline: Pipeline, version: Version) -> None:
    """For a released draft that vLLM has now served badly. That vLLM failed to start says nothing against it."""
    report, releases = last_report(pipeline.store, version.inputs), pipeline.releases()
    if report and report.served and report.problems and releases.pointer.released == version.name:

        def withdrawal() -> Pointer:
            line = [name for name in releases.pointer.line if name != version.name]
            return releases.after(line, version=version.name, passed=False, why="It failed in vLLM after its release.")

        releases.decide(withdrawal)
        push(pipeline, releases)


def move(pipeline: Pipeline, name: str | None) -> Pointer:
    """Release the named version whatever the gate said, or else the draft before the released one."""
    releases, store = pipeline.releases(), pipeline.store

    def decision() -> Pointer:
        pointer = releases.pointer
        before = (own for own in reversed(pointer.earlier) if releases.draft_of(own) != pointer.draft)
        if (chosen := next(before, None) if name is None else name) is None:
            raise UserError(f"There is nothing to roll back to: {pipeline.recipe.name} has released no other draft.")
        version = find_version(chosen, list(releases.versions.values()))
        _require_sound(version, version.inputs.draft(store))
        line = [own for own in pointer.line if natural(own) < natural(version.name)]
        left = {releases.draft_of(own) for own in pointer.line if own not in line}
        back = pointer.released and natural(pointer.released) > natural(version.name)
        return releases.after(
            [*line, version.name],
            version=version.name,
            withdrawn=sorted({*pointer.withdrawn, *left} - {releases.draft_of(version.name)}),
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
    if settings.push and version and _whole(draft := version.inputs.draft(pipeline.store)):
        facts = facts_of(pipeline, version, fresh[1] if fresh and fresh[0] == version.name else None, settings.push)
        try:
            hub.push(settings, draft, documents.card(facts), f"Release {version.name}")
        except UserError as error:
            again = f"hs-assets release {pipeline.recipe.file} --set {version.name}"
            raise UserError(f"{version.name} is released, but not pushed. {error} To push it: {again}") from None


def _whole(draft: Artifact) -> bool:
    return bool(draft.committed()) and not draft.losses()


def _require_sound(version: Version, draft: Artifact) -> None:
    """On a disk, by checksum. An object store keeps its own, and to read the files would be to download them."""
    if not _whole(draft):
        raise UserError(
            f"The draft of {version.name} is not whole in the store: it was never trained, or is lost. "
            "`hs-assets run` trains the newest version again, and `hs-assets release` with `--set VERSION` chooses one."
        )
    for name in () if "://" in draft.store.url(draft.path) else FILES:
        draft.open(name).close()
