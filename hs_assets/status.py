"""What the store holds for a recipe. It is read from manifests alone: no model, no network, no source."""

from typing import Any

from hs_assets.conversations.conversation import Account
from hs_assets.conversations.ingest import last_snapshot
from hs_assets.conversations.source import Source
from hs_assets.pipeline import CHUNKED, Pipeline
from hs_assets.store.artifacts import Manifest
from hs_assets.target.pin import pinned_target
from hs_assets.training.versions import list_versions


def status(pipeline: Pipeline) -> dict[str, Any]:
    store, pinned = pipeline.store, pinned_target(pipeline.recipe, pipeline.store) is not None
    account, truncated = Account(), 0
    for source in pipeline.sources:
        own, cut = account_for(pipeline, source, with_tokens=pinned)
        account.add(own)
        truncated += cut

    chunks = [chunk for source in pipeline.sources for chunk in pipeline.chunks(source)]
    stages = {
        stage: _summary(
            [
                pipeline.artifact(stage, chunk.digest).committed() if pinned or stage == "conversations" else None
                for chunk in chunks
            ]
        )
        for stage in CHUNKED
    }
    versions = list_versions(store, pipeline.recipe.name)
    trained = [version.inputs.draft(store).committed() for version in versions]
    evaluated = [version.inputs.evaluation(store).committed() for version in versions]
    stages |= {"draft": _summary(trained or [None]), "evaluation": _summary(evaluated or [None])}

    drafts: list[dict[str, Any]] = [
        {
            "version": version.name,
            "path": store.url(version.inputs.draft(store).folder()),
            "released": False,
            "predicted": evaluation.facts["predicted"] if evaluation else None,
            "served": None,
        }
        for version, draft, evaluation in zip(versions, trained, evaluated, strict=True)
        if draft
    ]
    for newest in [draft for draft in drafts if draft["predicted"]][-1:]:
        newest["released"] = True
    rows = {"read": account.read, "kept": account.kept, "dropped": account.dropped}
    return {"rows": {**rows, "truncated": truncated, "examples": account.examples}, "stages": stages, "drafts": drafts}


def account_for(pipeline: Pipeline, source: Source, with_tokens: bool = True) -> tuple[Account, int]:
    """The fate of each row so far, and how many of those kept were truncated."""
    if not (snapshot := last_snapshot(source, pipeline.store)):
        return Account(), 0
    account, truncated = snapshot.account, 0
    for chunk in snapshot.chunks if with_tokens else ():
        if tokens := pipeline.artifact("tokens", chunk.digest).committed():
            absent = set(chunk.absent)
            truncated += len(set(tokens.facts["truncated"]) - absent)
            for drop in tokens.facts["drops"]:
                if drop["row"] not in absent:
                    account.drop(drop["reason"], f"{source.label}, {drop['example']}")
    return account, truncated


def _summary(manifests: list[Manifest | None]) -> dict[str, int]:
    done = [manifest for manifest in manifests if manifest]
    return {
        "total": len(manifests),
        "done": len(done),
        "bytes": sum(manifest.bytes for manifest in done),
        "tokens": sum(manifest.facts.get("tokens", 0) for manifest in done),
    }
