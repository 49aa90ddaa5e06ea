"""Migrates what a recipe stored in format 1, before names had owners. It recomputes nothing.

It is safe to kill and repeat: it deletes nothing, and its copies are not read until the owner record is published.
"""

from contextlib import suppress
from dataclasses import replace

from hs_assets.conversations.catalog import Snapshot, snapshot_path
from hs_assets.conversations.source import Source
from hs_assets.identity import unowned
from hs_assets.identity.project import real_path
from hs_assets.identity.recipe import Identity
from hs_assets.identity.unowned import History
from hs_assets.pipeline.defaults import Defaults, defaults_path
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.registry.eval_prompts import pinned_prompts, prompts_path
from hs_assets.registry.releases import Releases
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError


def migrate(pipeline: Pipeline) -> list[str]:
    """Copy the recipe's old records to where its project looks for them. Returns the paths of its legacy gc roots."""
    identity = pipeline.identity
    store = pipeline.store
    if not identity.legacy_roots_of_file:
        return []
    for source in pipeline.sources:
        _copy_snapshot(pipeline, source)
    if pipeline.prompt_source:
        _copy_prompts(pipeline, pipeline.prompt_source)
    history = _old_history(pipeline)
    if history and pipeline.recipe.name != pipeline.recipe.file.stem:
        _copy_history(pipeline, history)
    # The recipe also left a gc root at each of its earlier paths in this project.
    files = history.files if history else set()
    at_earlier_paths = (path for path, root in unowned.legacy_roots(store).items() if root.location(store) in files)
    return sorted({*identity.legacy_roots_of_file, *at_earlier_paths})


def _filed_by_project(identity: Identity, source: Source) -> Source:
    """Return the source with the key under which its records are filed after the migration."""
    return replace(source, place=identity.place(source.settings.path))


def _copy_snapshot(pipeline: Pipeline, source: Source) -> None:
    """Copy a source's snapshot, unless it may list another project's rows.

    Without the copy, the source is read again, and keeps its chunks.
    """
    store = pipeline.store
    path = snapshot_path(source)
    snapshot = store.read(path, Snapshot)
    if not snapshot:
        return
    readers = (root for root in unowned.legacy_roots(store).values() if path in {*root.needs, *root.retired})
    is_ours = len({real_path(root.location(store)).parent for root in readers}) == 1
    with suppress(UserError):  # a source that cannot be reached proves nothing
        is_ours = is_ours or snapshot.signature == source.signature()
    if is_ours:
        store.publish(snapshot_path(_filed_by_project(pipeline.identity, source)), snapshot)


def _copy_prompts(pipeline: Pipeline, source: Source) -> None:
    store = pipeline.store
    prompts = pinned_prompts(source, store)
    if not prompts:
        return
    store.publish(prompts_path(_filed_by_project(pipeline.identity, source)), prompts)
    # Legacy roots never named the record, so `gc` would keep the old one for ever unless they retire it.
    for path, root in pipeline.identity.legacy_roots_of_file.items():
        store.replace(path, root.model_copy(update={"retired": sorted({*root.retired, prompts_path(source)})}))


def _old_history(pipeline: Pipeline) -> History | None:
    """Return the versions that the file made under its stem, unless they have passed to the owner of that name."""
    file = pipeline.recipe.file
    former = Identity(pipeline.recipe.model_copy(update={"name": file.stem}), pipeline.store)
    history = unowned.history_of(file, former.histories)
    if history and former.owner and history.versions[0].name not in former.owner.set_apart:
        return None
    return history


def _copy_history(pipeline: Pipeline, history: History) -> None:
    """Copy a renamed recipe's versions, releases and reports to its new name, if no other recipe has used that."""
    store = pipeline.store
    recipe = pipeline.recipe
    old_name = recipe.file.stem
    if pipeline.identity.owner or not all(found.includes(recipe.file) for found in pipeline.identity.histories):
        return
    if defaults := store.read(defaults_path(recipe.model_copy(update={"name": old_name}), "draft"), Defaults):
        store.replace(defaults_path(recipe, "draft"), defaults)
    for version in history.versions:
        store.publish(paths.version(recipe.name, version.name), version)
    for number, decision in enumerate(Releases(store, old_name, history.versions).decisions, 1):
        store.publish(paths.decision(recipe.name, f"{number:06d}"), decision)
    prefixes = tuple(f"{version.name}-" for version in history.versions)
    old_folder = paths.report.folder(old_name)
    for report in store.names(old_folder):
        if report.startswith(prefixes):
            _copy_artifact(store, f"{old_folder}/{report}", f"{paths.report.folder(recipe.name)}/{report}")


def _copy_artifact(store: Store, path: str, to: str) -> None:
    original = Artifact(store, path)
    copy = Artifact(store, to)
    manifest = original.committed()
    if not manifest or copy.committed():
        return
    with Writer(copy) as writer:
        for name in manifest.files:
            writer.write(name, original.read(name))
        writer.commit(**manifest.facts)
