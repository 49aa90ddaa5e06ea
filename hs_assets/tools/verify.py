"""Reads everything that a recipe has in the store, and discards what does not match its checksum."""

import shlex
from functools import partial

from hs_assets.conversations.catalog import row_keys_of
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.stages.table import CHUNKED
from hs_assets.store import leases, paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.store.s3 import REQUESTS
from hs_assets.tools.gc_roots import folders_of, folders_of_spec
from hs_assets.tools.store_listing import Inventory, take_inventory
from hs_assets.utils.progress import Progress


def verify(pipeline: Pipeline, progress: Progress) -> tuple[dict[str, str], int]:
    """Repair or discard what is damaged. Returns the problems by store path, and the number of bytes checked."""
    store = pipeline.store
    inventory = take_inventory(store)
    records = sorted(inventory.records)  # those of all recipes: they are small, and many are shared
    problems = _by_path(records, store.each(store.repair, records))

    digests = sorted(pipeline.all_digests())
    wanted = _chunk_paths(pipeline, digests) | _version_paths(pipeline, inventory)
    artifacts = sorted(wanted & inventory.artifacts.keys())
    sizes = {path: sum(inventory.sizes[file] for file in inventory.artifacts[path]) for path in artifacts}
    progress.start("verify", sum(sizes.values()), "bytes")
    checked_bytes = 0  # unlike `sizes`, this leaves out the files that no manifest names
    for start in range(0, len(artifacts), REQUESTS):
        batch = artifacts[start : start + REQUESTS]
        results = store.each(partial(_discard_if_damaged, inventory), batch)
        problems |= _by_path(batch, [problem for problem, _ in results])
        checked_bytes += sum(size for _, size in results)
        progress.advance(sum(sizes[path] for path in batch))

    store.each(partial(row_keys_of, store), digests)  # this rewrites a lost list of row keys
    for path in _lost_conversations(pipeline, digests):
        problems.setdefault(path, "It is no longer in the store.")
    released = pipeline.releases().pointer.draft
    if released and not Artifact(store, released).committed():  # this matters most, so it is listed first
        problems.pop(released, None)
        problems = {released: f"The released draft is not whole. {_how_to_restore_release(pipeline)}"} | problems
    return problems, checked_bytes


def _by_path(checked: list[str], problems: list[str | None]) -> dict[str, str]:
    return {path: problem for path, problem in zip(checked, problems, strict=True) if problem}


def _discard_if_damaged(inventory: Inventory, path: str) -> tuple[str | None, int]:
    """Discard an artifact if one of its files is damaged. Returns what was wrong, and the number of bytes checked."""
    artifact = Artifact(inventory.store, path)
    manifest_path = f"{path}/{paths.MANIFEST}"
    if manifest := artifact.committed():
        damaged = artifact.damaged_files(manifest, thorough=True)
        if damaged and artifact.committed() == manifest:
            artifact.discard(manifest)
            problem = f"{damaged[0]} was missing or did not match its checksum, so the result is discarded."
            return problem, manifest.bytes
        return None, manifest.bytes
    if manifest_path in inventory.sizes and inventory.store.repair(manifest_path):
        artifact.discard(None)
        return "Its manifest was damaged, so the result is discarded.", 0
    return None, 0


def _lost_conversations(pipeline: Pipeline, digests: list[str]) -> list[str]:
    """Return the paths of the chunks that the datasets' snapshots list, and that the store does not hold."""
    artifacts = [Artifact(pipeline.store, paths.conversations(digest)) for digest in digests]
    manifests = pipeline.store.each(Artifact.committed, artifacts)
    return [artifact.path for artifact, manifest in zip(artifacts, manifests, strict=True) if not manifest]


def _how_to_restore_release(pipeline: Pipeline) -> str:
    """Return the commands that replace a lost release. A run retrains only the newest version."""
    releases = pipeline.releases()
    file = shlex.quote(str(pipeline.recipe.file))
    names = list(releases.versions)
    if releases.draft_path(names[-1]) == releases.pointer.draft:
        return f"`hs-assets run {file}` trains it again."
    intact = [name for name in names if Artifact(pipeline.store, releases.draft_path(name)).committed()]
    if earlier := [name for name in releases.pointer.earlier if name in intact]:
        return (
            "No run trains it again. To return to the previous release: "
            f"`hs-assets release {file} --set {earlier[-1]}`."
        )
    version = intact[-1] if intact else names[-1]
    train_first = "" if intact else f"`hs-assets run {file}`, then "
    return (
        f"No run trains it again, and no earlier release is intact. To serve {version}, whatever the gate decided: "
        f"{train_first}`hs-assets release {file} --set {version}`."
    )


def _chunk_paths(pipeline: Pipeline, digests: list[str]) -> set[str]:
    """Return where the recipe's chunks belong, in every chunked stage."""
    query = Pipeline(pipeline.recipe, ReadOnlyStore(pipeline.store.url("")))  # so that nothing is pinned
    folders = folders_of(query)
    versions = pipeline.versions()
    if versions and not folders:  # a target's folder that was touched is not pinned again until the next run
        folders = folders_of_spec(versions[-1].inputs)
    folders |= {stage.folder(query) for stage in CHUNKED if not stage.needs_target}
    return {f"{folder}/{digest}" for digest in digests for folder in folders}


def _version_paths(pipeline: Pipeline, inventory: Inventory) -> set[str]:
    """Return the stored drafts, warm starts, checkpoints, evaluations and reports of the recipe's versions."""
    is_busy = bool(leases.live(pipeline.store))
    prefixes = []
    for version in pipeline.versions():
        spec = version.inputs
        prefixes += [spec.draft(pipeline.store).path, paths.evaluation(spec.fingerprint)]
        prefixes.append(paths.report(pipeline.recipe.name, version.name, ""))
        if spec.start:
            prefixes.append(spec.start)
        if not is_busy:  # a training in progress deletes its checkpoints as it goes
            prefixes.append(paths.checkpoint.folder(spec.fingerprint))
    wanted = tuple(prefixes)
    return {path for path in inventory.artifacts if path.startswith(wanted)}
