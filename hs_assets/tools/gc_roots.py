"""Before it works, a recipe takes its name and writes down what it needs. So `gc` need not find it to spare its data.

Being unclaimed is not enough for data to be deleted: a recipe that claimed it must have moved on.
"""

import os
from contextlib import suppress

from hs_assets.conversations.catalog import last_snapshot, snapshot_path
from hs_assets.identity.records import GcRoot, Owner, gc_root_path, owner_path
from hs_assets.identity.unowned import history_of
from hs_assets.pipeline.migration import migrate
from hs_assets.pipeline.pipeline import Pipeline, data_stage_names
from hs_assets.registry.eval_prompts import prompts_path
from hs_assets.store.store import Damaged, home
from hs_assets.target.pin import pinned_target
from hs_assets.utils.errors import UserError


def record_gc_root(pipeline: Pipeline, alone: bool = True) -> None:
    """Record the recipe as its name's owner, and what it needs. Raises `NameTaken` if the name is another's.

    `alone` gives up what the name needed before, once the target is pinned and the datasets have been read.
    """
    owner = take_name(pipeline)
    _record_needs(pipeline, owner, alone)
    if owner.old_claims:
        for path in owner.old_claims:
            pipeline.store.delete(path)
        pipeline.store.replace(owner_path(pipeline.recipe.name), owner.model_copy(update={"old_claims": []}))


def records_of(pipeline: Pipeline) -> set[str]:
    """Return the store paths of the records of what the recipe's datasets and evaluation prompts held."""
    prompts = [prompts_path(pipeline.prompt_source)] if pipeline.prompt_source else []
    return {*map(snapshot_path, pipeline.sources), *prompts}


def folders_of(pipeline: Pipeline) -> set[str]:
    """Return the store paths of the recipe's chunked stages. None are known before the target is pinned."""
    if not pinned_target(pipeline.recipe, pipeline.store):
        return set()
    return {pipeline.folder(stage) for stage in data_stage_names(pipeline.recipe)[1:]}


def take_name(pipeline: Pipeline, adopt: bool = False) -> Owner:
    """Record the recipe as its name's owner, and return the record. With `adopt`, even if another has the name."""
    pipeline.reread_identity()
    identity, store, path = pipeline.identity, pipeline.store, owner_path(pipeline.recipe.name)
    if identity.owner and identity.is_owner:
        owner = identity.owner.model_copy(update={"file": identity.file})
        if owner != identity.owner:  # the project or its home has moved
            store.replace(path, owner)
        return owner
    if not identity.project:
        raise UserError(f"Cannot write to {home()}. Point HS_ASSETS_HOME elsewhere.")
    if not adopt:
        identity.require_name()
    owner = Owner(
        project=identity.project,
        file=identity.file,
        folder_id=identity.folder_id,
        set_apart=identity.owner.set_apart if identity.owner else _versions_of_namesakes(pipeline),
        old_claims=[*(identity.owner.old_claims if identity.owner else ()), *migrate(pipeline)],
    )
    if identity.owner:
        store.replace(path, owner)
    else:
        owner = store.publish(path, owner)
    pipeline.reread_identity()
    pipeline.identity.require_name()  # another may have been quicker
    return owner


def _versions_of_namesakes(pipeline: Pipeline) -> list[str]:
    """Return the versions under a name without an owner that are not this recipe's to go on from."""
    if not (histories := pipeline.identity.histories):
        return []
    kept = history_of(pipeline.recipe.file, histories) or histories[0]
    return [version.name for history in histories if history is not kept for version in history.versions]


def _record_needs(pipeline: Pipeline, owner: Owner, alone: bool) -> None:
    store, name = pipeline.store, pipeline.recipe.name
    earlier: list[GcRoot] = []
    for path in (gc_root_path(name), *owner.old_claims):
        with suppress(Damaged):
            earlier += filter(None, [store.read(path, GcRoot)])
    file = owner.file.absolute
    last = GcRoot(
        file=file if "://" in store.url("") else os.path.relpath(file, store.url("")),
        needs=[path for found in earlier for path in found.needs],
        retired=[path for found in earlier for path in found.retired],
        name=name,
        project=owner.project,
    )
    folders = folders_of(pipeline)
    needs = folders | records_of(pipeline)
    # Until a renamed file has been read, its chunks are known only by the old name.
    if needs != set(last.needs) and not (alone and folders and _has_been_read(pipeline)):
        needs |= set(last.needs)
    if [current := last.with_needs(needs)] != earlier:
        store.replace(gc_root_path(name), current)


def _has_been_read(pipeline: Pipeline) -> bool:
    return all(last_snapshot(source, pipeline.store) for source in pipeline.sources)
