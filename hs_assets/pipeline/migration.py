"""Brings along what a recipe stored before names had owners. It computes nothing, and may be killed and repeated.

It removes nothing, and its copies are not read until the recipe's owner record is published.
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
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError


def migrate(pipeline: Pipeline) -> list[str]:
    """Copy the recipe's old records to where its project looks. Returns the store paths of its old claims."""
    identity, store = pipeline.identity, pipeline.store
    if not identity.legacy_roots_of_file:
        return []
    for source in pipeline.sources:
        _copy_snapshot(pipeline, source)
    if pipeline.prompt_source:
        _copy_prompts(pipeline, pipeline.prompt_source)
    history = _old_history(pipeline)
    if history and pipeline.recipe.name != pipeline.recipe.file.stem:
        _copy_history(pipeline, history)
    # It also left a claim at each place in this project from which it has moved.
    files = history.files if history else set()
    moved = (path for path, claim in unowned.legacy_roots(store).items() if claim.location(store) in files)
    return sorted({*identity.legacy_roots_of_file, *moved})


def _refiled(identity: Identity, source: Source) -> Source:
    return replace(source, place=identity.place(source.settings.path))


def _copy_snapshot(pipeline: Pipeline, source: Source) -> None:
    """Copy it unless it may list another project's rows. The source is then read again, and keeps its chunks."""
    store, path = pipeline.store, snapshot_path(source)
    if not (snapshot := store.read(path, Snapshot)):
        return
    readers = (claim for claim in unowned.legacy_roots(store).values() if path in {*claim.needs, *claim.retired})
    is_ours = len({real_path(claim.location(store)).parent for claim in readers}) == 1
    with suppress(UserError):  # a source that is out of reach proves nothing
        is_ours = is_ours or snapshot.signature == source.signature()
    if is_ours:
        store.publish(snapshot_path(_refiled(pipeline.identity, source)), snapshot)


def _copy_prompts(pipeline: Pipeline, source: Source) -> None:
    store = pipeline.store
    if not (prompts := pinned_prompts(source, store)):
        return
    store.publish(prompts_path(_refiled(pipeline.identity, source)), prompts)
    for (
        path,
        claim,
    ) in pipeline.identity.legacy_roots_of_file.items():  # they never named the record, so `gc` would keep it
        store.replace(path, claim.model_copy(update={"retired": sorted({*claim.retired, prompts_path(source)})}))


def _old_history(pipeline: Pipeline) -> History | None:
    """Return the versions that the file made under its stem, unless they have passed to that name's owner."""
    file = pipeline.recipe.file
    former = Identity(pipeline.recipe.model_copy(update={"name": file.stem}), pipeline.store)
    history = unowned.history_of(file, former.histories)
    if history and former.owner and history.versions[0].name not in former.owner.set_apart:
        return None
    return history


def _copy_history(pipeline: Pipeline, history: History) -> None:
    """Copy a namesake's versions, releases and reports to the name that it has been given, if that name is new."""
    store, recipe, stem = pipeline.store, pipeline.recipe, pipeline.recipe.file.stem
    if pipeline.identity.owner or not all(found.includes(recipe.file) for found in pipeline.identity.histories):
        return
    if defaults := store.read(defaults_path(recipe.model_copy(update={"name": stem}), "draft"), Defaults):
        store.replace(defaults_path(recipe, "draft"), defaults)
    for version in history.versions:
        store.publish(f"versions/{recipe.name}/{version.name}.json", version)
    for number, decision in enumerate(Releases(store, stem, history.versions).decisions, 1):
        store.publish(f"releases/{recipe.name}/{number:06d}.json", decision)
    prefixes = tuple(f"{version.name}-" for version in history.versions)
    for report in store.names(f"reports/{stem}"):
        if report.startswith(prefixes):
            _copy_artifact(store, f"reports/{stem}/{report}", f"reports/{recipe.name}/{report}")


def _copy_artifact(store: Store, path: str, to: str) -> None:
    original, copy = Artifact(store, path), Artifact(store, to)
    if not (manifest := original.committed()) or copy.committed():
        return
    with Writer(copy) as writer:
        for name in manifest.files:
            writer.write(name, original.read(name))
        writer.commit(**manifest.facts)
