from contextlib import suppress
from itertools import compress
from threading import Thread
from typing import Any

from hs_assets.conversations.catalog import last_snapshot
from hs_assets.pipeline.drafts import Drafts, evaluation_of, released_for
from hs_assets.pipeline.pipeline import VERSIONED_NAMES, Pipeline, data_stage_names
from hs_assets.pipeline.retry_state import explain_failure, given_up, read_retry_state
from hs_assets.pipeline.rows import row_summary
from hs_assets.registry.versions import Version
from hs_assets.store.artifacts import Artifact, Manifest
from hs_assets.utils.errors import UserError

LISTING_SECONDS = 0.5


def _is_due(pipeline: Pipeline, drafts: "Drafts", newest: Version) -> bool:
    """Return whether the next run will make a version. Until the target and the rows are known, that is open."""
    return bool(drafts.target) and all(map(pipeline.chunks, pipeline.sources)) and pipeline.is_outdated(newest)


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


def _summary(manifests: list[Manifest | None]) -> dict[str, int]:
    done = [manifest for manifest in manifests if manifest]
    return {
        "total": len(manifests),
        "done": len(done),
        "bytes": sum(manifest.bytes for manifest in done),
        "tokens": sum(manifest.facts.get("tokens", 0) for manifest in done),
    }


def status(pipeline: Pipeline) -> dict[str, Any]:
    store, drafts = pipeline.store, Drafts(pipeline)
    digests = [chunk.digest for source in pipeline.sources for chunk in pipeline.chunks(source)]
    stages = {
        stage: _summary(
            store.each(Artifact.committed, [pipeline.artifact(stage, digest) for digest in digests])
            if drafts.target or stage == "conversations"
            else [None] * len(digests)
        )
        for stage in data_stage_names(pipeline.recipe)
    }
    versions = list(drafts.releases.versions.values())
    trained = store.each(lambda version: version.inputs.draft(store).committed(), versions)
    evaluated = store.each(lambda version: evaluation_of(pipeline, version.inputs)[0], versions)
    reported = store.each(lambda report: report and report.committed(), map(drafts.report_of, versions))
    pending = [None] if not versions or _is_due(pipeline, drafts, versions[-1]) else []
    for name, manifests in zip(VERSIONED_NAMES, [trained, evaluated, reported], strict=True):
        stages[name] = _summary([*manifests, *pending])
    troubles = given_up(read_retry_state(store, pipeline.recipe), pipeline.recipe)
    return {
        "rows": row_summary(pipeline),
        "stages": stages,
        "drafts": store.each(drafts.describe, compress(versions, trained)),
        "released": drafts.releases.pointer.released,
        "released_for": released_for(pipeline),
        "name_held_by": pipeline.identity.holder(),
        "given_up": [
            {**trouble.model_dump(exclude={"at"}), "message": explain_failure(trouble)} for trouble in troubles
        ],
        "changed": _changed(pipeline),
    }
