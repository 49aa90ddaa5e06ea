"""Reports what the store holds for a recipe. It reads only manifests and listings: no model and no data."""

from contextlib import suppress
from threading import Thread
from typing import Any

from hs_assets.conversations.catalog import last_snapshot
from hs_assets.pipeline.drafts import Drafts, released_for
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.retry_state import explain_failure, given_up, read_retry_state
from hs_assets.pipeline.rows import row_summary
from hs_assets.registry.production import production_summary, read_production
from hs_assets.registry.versions import Version
from hs_assets.stages.table import chunked_stages, versioned_stages
from hs_assets.store.artifacts import Artifact, Manifest
from hs_assets.utils.errors import UserError

LISTING_SECONDS = 0.5  # how long `status` waits to learn whether the datasets have changed


def status(pipeline: Pipeline) -> dict[str, Any]:
    """Return the object that `status --json` prints."""
    store = pipeline.store
    drafts = Drafts(pipeline)
    versions = list(drafts.releases.versions.values())
    manifests = store.each(Artifact.committed, [version.inputs.draft(store) for version in versions])
    trained = [version for version, manifest in zip(versions, manifests, strict=True) if manifest]
    production = read_production(store, pipeline.recipe.name)
    return {
        "rows": row_summary(pipeline),
        "stages": _chunk_progress(pipeline, drafts) | _version_progress(pipeline, drafts, versions),
        "drafts": store.each(drafts.describe, trained),
        "released": drafts.releases.pointer.released,
        "released_for": released_for(pipeline),
        "production": production_summary(production, drafts.releases.pointer.released, pipeline.recipe.monitor),
        "name_held_by": pipeline.identity.holder(),
        "given_up": _failures(pipeline),
        "changed": _changed_datasets(pipeline),
    }


def _chunk_progress(pipeline: Pipeline, drafts: Drafts) -> dict[str, dict[str, int]]:
    """Return the progress of each chunked stage."""
    digests = [chunk.digest for source in pipeline.sources for chunk in pipeline.chunks(source)]
    progress = {}
    for stage in chunked_stages(pipeline.recipe):
        manifests: list[Manifest | None] = []
        if drafts.target or not stage.needs_target:
            manifests = pipeline.store.each(Artifact.committed, [stage.output(pipeline, digest) for digest in digests])
        progress[stage.name] = _progress(manifests, total=len(digests))
    return progress


def _version_progress(pipeline: Pipeline, drafts: Drafts, versions: list[Version]) -> dict[str, dict[str, int]]:
    """Return the progress of each versioned stage. The totals count the version that the next run will make."""
    total = len(versions)
    if not versions or _is_new_version_due(pipeline, drafts, versions[-1]):
        total += 1
    stages = versioned_stages(pipeline.recipe)
    return {stage.name: _progress(stage.stored(pipeline, versions), total) for stage in stages}


def _is_new_version_due(pipeline: Pipeline, drafts: Drafts, newest: Version) -> bool:
    """Return whether the next run will make a version. It is False until the target and the rows are known."""
    return bool(drafts.target) and all(map(pipeline.chunks, pipeline.sources)) and pipeline.is_outdated(newest)


def _progress(manifests: list[Manifest | None], total: int) -> dict[str, int]:
    done = [manifest for manifest in manifests if manifest]
    return {
        "total": total,
        "done": len(done),
        "bytes": sum(manifest.bytes for manifest in done),
        "tokens": sum(manifest.facts.get("tokens", 0) for manifest in done),
    }


def _failures(pipeline: Pipeline) -> list[dict[str, Any]]:
    """Return the work that the sensor has given up on."""
    failures = given_up(read_retry_state(pipeline.store, pipeline.recipe), pipeline.recipe)
    return [{**failure.model_dump(exclude={"at"}), "message": explain_failure(failure)} for failure in failures]


def _changed_datasets(pipeline: Pipeline) -> dict[str, bool | None]:
    """Return whether each dataset's files have changed since they were read, or None if a quick look cannot tell."""
    changed: dict[str, bool | None] = dict.fromkeys(source.label for source in pipeline.sources)
    local_sources = [source for source in pipeline.sources if "://" not in source.location]

    def compare_signatures() -> None:
        for source in local_sources:
            with suppress(UserError):
                if snapshot := last_snapshot(source, pipeline.store):
                    changed[source.label] = snapshot.signature != source.signature()

    thread = Thread(target=compare_signatures, daemon=True)
    thread.start()
    thread.join(LISTING_SECONDS)
    return dict(changed)  # a copy, since the thread may still be running
