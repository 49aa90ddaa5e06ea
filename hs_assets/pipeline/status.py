"""What the store holds for a recipe. It is read from manifests and listings alone: no model and no data."""

from collections import Counter
from contextlib import suppress
from functools import cached_property
from itertools import compress
from threading import Thread
from typing import Any

from hs_assets.conversations.catalog import Chunk, last_snapshot
from hs_assets.conversations.conversation import Account
from hs_assets.conversations.source import Source
from hs_assets.pipeline.pipeline import VERSIONED, Pipeline, chunked_stages
from hs_assets.pipeline.results import last_reports, predicted_evaluation, served_evaluation
from hs_assets.pipeline.retry_state import explain, given_up, read_ledger
from hs_assets.registry.eval_reports import Report, last_report
from hs_assets.registry.fit import TargetTraits, misfit
from hs_assets.registry.versions import Inputs, Version
from hs_assets.store.artifacts import Artifact, Manifest
from hs_assets.target.pin import Target, pinned_target
from hs_assets.utils.errors import UserError

REPEAT = "repeats an evaluation prompt"
SKIPPED = "in a skipped chunk"
CARD, REPORT = "README.md", "report.html"
CURRENT_WEIGHTS, EARLIER_WEIGHTS = "these weights", "earlier weights"
ANOTHER_TARGET, UNKNOWN_WEIGHTS = "another target", "unknown"
LISTING_SECONDS = 0.5


def status(pipeline: Pipeline) -> dict[str, Any]:
    store, drafts = pipeline.store, Drafts(pipeline)
    digests = [chunk.digest for source in pipeline.sources for chunk in pipeline.chunks(source)]
    stages = {
        stage: _summary(
            store.each(Artifact.committed, [pipeline.artifact(stage, digest) for digest in digests])
            if drafts.target or stage == "conversations"
            else [None] * len(digests)
        )
        for stage in chunked_stages(pipeline.recipe)
    }
    versions = list(drafts.releases.versions.values())
    trained = store.each(lambda version: version.inputs.draft(store).committed(), versions)
    evaluated = store.each(lambda version: evaluation_of(pipeline, version.inputs)[0], versions)
    reported = store.each(lambda report: report and report.committed(), map(drafts.report_of, versions))
    pending = [None] if not versions or _is_due(pipeline, drafts, versions[-1]) else []
    for name, manifests in zip(VERSIONED, [trained, evaluated, reported], strict=True):
        stages[name] = _summary([*manifests, *pending])
    troubles = given_up(read_ledger(store, pipeline.recipe), pipeline.recipe)
    return {
        "rows": rows_of(pipeline),
        "stages": stages,
        "drafts": store.each(drafts.describe, compress(versions, trained)),
        "released": drafts.releases.pointer.released,
        "released_for": released_for(pipeline),
        "name_held_by": pipeline.identity.holder(),
        "given_up": [{**trouble.model_dump(exclude={"at"}), "message": explain(trouble)} for trouble in troubles],
        "changed": _changed(pipeline),
    }


def released_for(pipeline: Pipeline) -> str | None:
    """Return which weights the released draft was made for, against the recipe's target. None if none is released."""
    if not (version := pipeline.releases().released):
        return None
    target = None
    with suppress(UserError):  # a serving machine need not have the target where the recipe says
        target = pinned_target(pipeline.recipe, pipeline.store)
    if not target:
        return UNKNOWN_WEIGHTS
    if target.pin.weights == version.inputs.states.weights:
        return CURRENT_WEIGHTS
    return ANOTHER_TARGET if misfit(version.inputs, TargetTraits.of_pin(target.pin)) else EARLIER_WEIGHTS


def _is_due(pipeline: Pipeline, drafts: "Drafts", newest: Version) -> bool:
    """Return whether the next run will make a version. Until the target and the rows are known, that is open."""
    return bool(drafts.target) and all(map(pipeline.chunks, pipeline.sources)) and pipeline.has_moved_on(newest)


class Drafts:
    """A recipe's versions, and what has become of each."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._store, self.releases = pipeline, pipeline.store, pipeline.releases()
        self._reports = last_reports(pipeline.store, pipeline.recipe.name)

    @cached_property
    def target(self) -> Target | None:
        return pinned_target(self._pipeline.recipe, self._store)

    def released_folder(self) -> str | None:
        """Return where servers find the released draft, if the store holds one."""
        version = self.releases.released
        if not version or not (draft := version.inputs.draft(self._store)).committed():
            return None
        return self._store.url(draft.folder())

    def describe(self, version: Version) -> dict[str, Any]:
        """For a version whose draft is committed."""
        draft, pointer, inputs = version.inputs.draft(self._store), self.releases.pointer, version.inputs
        folder, lost, report = self._store.url(draft.folder()), draft.losses(), self.report_of(version)
        own_target = self.target if self.target and self.target.pin.weights == inputs.states.weights else None
        found = evaluation_of(self._pipeline, inputs)[1].describe(self._pipeline.recipe, own_target, folder)
        found["problems"] += [str(damage) for damage in lost[:1]]
        gate, written = self.releases.by_gate(version.name), report and self._store.url(report.folder())
        return {
            "version": version.name,
            "path": folder,
            "released": pointer.released == version.name and not lost,
            "rolled_back": draft.path in pointer.withdrawn,
            "parent": version.parent,
            "new_rows": inputs.refresh and inputs.refresh.new_rows,
            **found,
            "out_of_memory": len(draft.manifest().facts.get("out_of_memory", ())),
            "gate": gate and gate.model_dump(mode="json", include={"passed", "why", "against", "comparisons", "time"}),
            "card": written and f"{written}/{CARD}",
            "report": written and f"{written}/{REPORT}",
        }

    def report_of(self, version: Version) -> Artifact | None:
        return self._reports.get(version.name)


def rows_of(pipeline: Pipeline) -> dict[str, Any]:
    account, counts, pinned = Account(), Counter[str](), pinned_target(pipeline.recipe, pipeline.store) is not None
    for source in pipeline.sources:
        own, own_counts = account_for(pipeline, source, with_tokens=pinned)
        account.add(own)
        counts += own_counts
    rows = {"read": account.read, "kept": account.kept, "dropped": account.dropped}
    rows |= {"unread_files": account.unread_files, "unread_examples": account.unread_examples}
    return rows | {name: counts[name] for name in ("truncated", "answers_cut")} | {"examples": account.examples}


def _changed(pipeline: Pipeline) -> dict[str, bool | None]:
    """By dataset, whether its files have changed since they were read. None where a quick look cannot tell."""
    changed: dict[str, bool | None] = dict.fromkeys(source.label for source in pipeline.sources)

    def look() -> None:
        for source in pipeline.sources:
            with suppress(UserError):
                if "://" not in source.location and (snapshot := last_snapshot(source, pipeline.store)):
                    changed[source.label] = snapshot.signature != source.signature()

    (looking := Thread(target=look, daemon=True)).start()
    looking.join(LISTING_SECONDS)
    return dict(changed)


def account_for(pipeline: Pipeline, source: Source, with_tokens: bool = True) -> tuple[Account, Counter[str]]:
    """The fate of each row so far; and of those kept, how many were truncated and how many answers were cut off."""
    counts: Counter[str] = Counter()
    if not (snapshot := last_snapshot(source, pipeline.store)):
        return Account(), counts
    stages = [stage for stage in chunked_stages(pipeline.recipe) if with_tokens and stage != "conversations"]

    read_rows = not pipeline.store.read_only

    def facts_of(chunk: Chunk) -> tuple[list[dict[str, Any]], dict[int, str]]:
        done = (pipeline.artifact(stage, chunk.digest).committed() for stage in stages)
        return [manifest.facts for manifest in done if manifest], pipeline.repeats(chunk, read_rows)

    for chunk, (facts, repeats) in zip(snapshot.chunks, pipeline.store.each(facts_of, snapshot.chunks), strict=True):
        if int(chunk.key) in source.settings.skip_chunks:
            for _ in range(chunk.rows - len(chunk.absent)):
                snapshot.account.drop(SKIPPED, f"{source.label}, chunk {chunk.key}")
            continue
        drops: list[Any] = [{"row": n, "reason": REPEAT, "example": f"id {i}"} for n, i in repeats.items()]
        gone = set(chunk.absent)
        for drop in drops + [drop for own in facts for drop in own.get("drops", ())]:
            if drop["row"] not in gone:
                gone.add(drop["row"])
                snapshot.account.drop(drop["reason"], f"{source.label}, {drop['example']}")
        counts["truncated"] += len({row for own in facts for row in own.get("truncated", ())} - gone)
        counts["answers_cut"] += sum(row not in gone for own in facts for row in own.get("cut", ()))
    return snapshot.account, counts


def evaluation_of(pipeline: Pipeline, inputs: Inputs) -> tuple[Manifest | None, Report]:
    """What vLLM last said of a draft outranks a prediction made without it."""
    if served := served_evaluation(pipeline, inputs).committed():
        return served, Report.model_validate(served.facts)
    last = last_report(pipeline.store, inputs)
    if last and last.problems:
        return None, last
    offline = predicted_evaluation(pipeline, inputs).committed()
    return offline, last or Report.model_validate(offline.facts if offline else {})


def _summary(manifests: list[Manifest | None]) -> dict[str, int]:
    done = [manifest for manifest in manifests if manifest]
    return {
        "total": len(manifests),
        "done": len(done),
        "bytes": sum(manifest.bytes for manifest in done),
        "tokens": sum(manifest.facts.get("tokens", 0) for manifest in done),
    }
