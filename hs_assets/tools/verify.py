"""Read all that a recipe has in the store, and discard what is not as it was written."""

import shlex
from collections.abc import Iterator
from functools import partial

from hs_assets.conversations.catalog import row_keys_of
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.store.artifacts import MANIFEST, Artifact
from hs_assets.store.leases import live
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.store.s3 import REQUESTS
from hs_assets.tools.gc_roots import folders_of
from hs_assets.tools.store_listing import Inventory, take_inventory
from hs_assets.utils.progress import Progress


def verify(pipeline: Pipeline, progress: Progress) -> tuple[dict[str, str], int]:
    """What was wrong, by store path, and how many bytes were read."""
    store = pipeline.store
    inventory = take_inventory(store)
    records = sorted(inventory.records)  # every recipe's: they are small, and much is shared
    mended = zip(records, store.each(store.repair, records), strict=True)
    findings = {path: problem for path, problem in mended if problem}

    def size(path: str) -> int:
        return sum(inventory.sizes[file] for file in inventory.artifacts[path])

    def examine(path: str) -> str | None:
        artifact = Artifact(store, path)
        if manifest := artifact.committed():
            if (faults := artifact.damaged_files(manifest, thorough=True)) and artifact.committed() == manifest:
                artifact.discard(manifest)
                return f"{faults[0]} was missing or did not match its checksum, so the result is discarded."
        elif f"{path}/{MANIFEST}" in inventory.sizes and store.repair(f"{path}/{MANIFEST}"):
            artifact.discard(None)
            return "Its manifest was damaged, so the result is discarded."
        return None

    paths = sorted(set(_artifacts_of(pipeline, inventory)) & inventory.artifacts.keys())
    progress.start("verify", total := sum(map(size, paths)), "bytes")
    for start in range(0, len(paths), REQUESTS):
        some = paths[start : start + REQUESTS]
        findings |= {path: problem for path, problem in zip(some, store.each(examine, some), strict=True) if problem}
        progress.advance(sum(map(size, some)))

    store.each(partial(row_keys_of, store), _digests(pipeline))  # which writes a lost one again
    rows = [pipeline.artifact("conversations", digest) for digest in _digests(pipeline)]
    for artifact, manifest in zip(rows, store.each(Artifact.committed, rows), strict=True):
        if not manifest:
            findings.setdefault(artifact.path, "It is no longer in the store.")
    if (released := pipeline.releases().pointer.draft) and not Artifact(store, released).committed():
        findings.pop(released, None)
        findings = {released: f"The released draft is not whole. {_mend_for_release(pipeline)}"} | findings
    return findings, total


def _mend_for_release(pipeline: Pipeline) -> str:
    """A run trains only the newest version again. Which other one is served is for a person to say."""
    releases, file = pipeline.releases(), shlex.quote(str(pipeline.recipe.file))
    names = list(releases.versions)
    if releases.draft_path(names[-1]) == releases.pointer.draft:
        return f"`hs-assets run {file}` trains it again."
    whole = [name for name in names if Artifact(pipeline.store, releases.draft_path(name)).committed()]
    if earlier := [name for name in releases.pointer.earlier if name in whole]:
        return (
            f"No run trains it again. To return to the release before: `hs-assets release {file} --set {earlier[-1]}`."
        )
    version, first = (whole[-1], "") if whole else (names[-1], f"`hs-assets run {file}`, then ")
    return (
        f"No run trains it again, and no earlier release is whole. To serve {version}, whatever the gate said of it: "
        f"{first}`hs-assets release {file} --set {version}`."
    )


def _digests(pipeline: Pipeline) -> list[str]:
    return sorted({chunk.digest for source in pipeline.sources for chunk in pipeline.chunks(source)})


def _artifacts_of(pipeline: Pipeline, inventory: Inventory) -> Iterator[str]:
    store, versions = pipeline.store, pipeline.versions()
    folders = {"conversations", *folders_of(Pipeline(pipeline.recipe, ReadOnlyStore(store.url(""))))}  # it pins nothing
    if versions and len(folders) == 1:  # a target's folder that was touched is not pinned until the next run
        newest = versions[-1].inputs
        folders |= {f"tokens/{newest.tokens.fingerprint}", f"states/{newest.states.fingerprint}"}
    yield from (f"{folder}/{digest}" for digest in _digests(pipeline) for folder in folders)
    # A training that is under way deletes its checkpoints as it goes.
    tops = ["evaluations"] if live(store) else ["evaluations", "checkpoints"]
    starts = [f"{top}/{version.inputs.fingerprint}" for version in versions for top in tops]
    starts += [f"reports/{pipeline.recipe.name}/{version.name}-" for version in versions]
    starts += [path for v in versions for path in (v.inputs.draft(store).path, v.inputs.start) if path]
    prefixes = tuple(starts)
    yield from (path for path in inventory.artifacts if path.startswith(prefixes))
