"""What the store holds for a recipe. It is read from manifests alone: no model, no network, no source."""

from collections import Counter
from typing import Any

from hs_assets.conversations.conversation import Account
from hs_assets.conversations.ingest import last_snapshot
from hs_assets.conversations.source import Source
from hs_assets.evaluation.reports import Report, last_report
from hs_assets.pipeline import Pipeline, chunked_stages
from hs_assets.store.artifacts import Manifest
from hs_assets.store.ledger import explain, given_up, read_ledger
from hs_assets.target.pin import pinned_target
from hs_assets.training.versions import Inputs, list_versions, own_versions

REPEAT = "repeats an evaluation prompt"
SKIPPED = "in a skipped chunk"


def status(pipeline: Pipeline) -> dict[str, Any]:
    store, target = pipeline.store, pinned_target(pipeline.recipe, pipeline.store)
    account, counts, pinned = Account(), Counter[str](), target is not None
    for source in pipeline.sources:
        own, own_counts = account_for(pipeline, source, with_tokens=pinned)
        account.add(own)
        counts += own_counts

    chunks = [chunk for source in pipeline.sources for chunk in pipeline.chunks(source)]
    stages = {
        stage: _summary(
            [
                pipeline.artifact(stage, chunk.digest).committed() if pinned or stage == "conversations" else None
                for chunk in chunks
            ]
        )
        for stage in chunked_stages(pipeline.recipe)
    }
    versions = own_versions(list_versions(store, pipeline.recipe.name), pipeline.recipe_file)
    trained = [version.inputs.draft(store).committed() for version in versions]
    evaluations = [_evaluation(pipeline, version.inputs) for version in versions]
    stages |= {"draft": _summary(trained or [None]), "evaluation": _summary([m for m, _ in evaluations] or [None])}

    drafts: list[dict[str, Any]] = []
    for version, draft, (_, report) in zip(versions, trained, evaluations, strict=True):
        if draft:
            folder = store.url(version.inputs.draft(store).folder())
            found = report.describe(pipeline.recipe, target, folder)
            found["problems"] += [str(damage) for damage in version.inputs.draft(store).losses()[:1]]
            found["out_of_memory"] = len(draft.facts.get("out_of_memory", ()))
            drafts.append({"version": version.name, "path": folder, "released": False, **found})
    for newest in [draft for draft in drafts if draft["predicted"] and not draft["problems"]][-1:]:
        newest["released"] = True
    rows = {"read": account.read, "kept": account.kept, "dropped": account.dropped}
    rows |= {name: counts[name] for name in ("truncated", "answers_cut")}
    troubles = given_up(read_ledger(store, pipeline.recipe), pipeline.recipe)
    stuck = [{**trouble.model_dump(exclude={"at"}), "message": explain(trouble)} for trouble in troubles]
    return {"rows": {**rows, "examples": account.examples}, "stages": stages, "drafts": drafts, "given_up": stuck}


def account_for(pipeline: Pipeline, source: Source, with_tokens: bool = True) -> tuple[Account, Counter[str]]:
    """The fate of each row so far; and of those kept, how many were truncated and how many answers were cut off."""
    counts: Counter[str] = Counter()
    if not (snapshot := last_snapshot(source, pipeline.store)):
        return Account(), counts
    stages = [stage for stage in chunked_stages(pipeline.recipe) if with_tokens and stage in ("answers", "tokens")]
    for chunk in snapshot.chunks:
        if int(chunk.key) in source.settings.skip_chunks:
            for _ in range(chunk.rows - len(chunk.absent)):
                snapshot.account.drop(SKIPPED, f"{source.label}, chunk {chunk.key}")
            continue
        facts = [done.facts for stage in stages if (done := pipeline.artifact(stage, chunk.digest).committed())]
        drops: list[Any] = [
            {"row": n, "reason": REPEAT, "example": f"id {i}"} for n, i in pipeline.repeats(chunk).items()
        ]
        gone = set(chunk.absent)
        for drop in drops + [drop for own in facts for drop in own["drops"]]:
            if drop["row"] not in gone:
                gone.add(drop["row"])
                snapshot.account.drop(drop["reason"], f"{source.label}, {drop['example']}")
        counts["truncated"] += len({row for own in facts for row in own["truncated"]} - gone)
        counts["answers_cut"] += sum(row not in gone for own in facts for row in own.get("cut", ()))
    return snapshot.account, counts


def _evaluation(pipeline: Pipeline, inputs: Inputs) -> tuple[Manifest | None, Report]:
    """What vLLM last said of a draft outranks a prediction made without it."""
    if served := pipeline.served(inputs).committed():
        return served, Report.model_validate(served.facts)
    last = last_report(pipeline.store, inputs)
    if last and last.problems:
        return None, last
    offline = inputs.evaluation(pipeline.store).committed()
    return offline, last or Report(predicted=offline.facts["predicted"] if offline else None)


def _summary(manifests: list[Manifest | None]) -> dict[str, int]:
    done = [manifest for manifest in manifests if manifest]
    return {
        "total": len(manifests),
        "done": len(done),
        "bytes": sum(manifest.bytes for manifest in done),
        "tokens": sum(manifest.facts.get("tokens", 0) for manifest in done),
    }
