"""Before it starts work, a recipe takes its name and records a gc root: the list of what it needs in the store.

So `gc` keeps a recipe's data even when it cannot find the recipe. It does not delete data merely because no root needs
it: a root that needed it once must have retired it.
"""

import os
from contextlib import suppress

from hs_assets.conversations.catalog import snapshot_path
from hs_assets.identity.records import GcRoot, Owner, gc_root_path
from hs_assets.identity.unowned import history_of
from hs_assets.pipeline.migration import migrate
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.registry.eval_prompts import prompts_path
from hs_assets.registry.versions import DraftSpec
from hs_assets.stages.table import chunked_stages
from hs_assets.store import paths
from hs_assets.store.store import Damaged, home
from hs_assets.target.pin import pinned_target
from hs_assets.utils.errors import UserError


def record_gc_root(pipeline: Pipeline, alone: bool = True) -> None:
    """Record the recipe as its name's owner, and what it needs. Raises `NameTaken` if another recipe has the name.

    With `alone`, today's needs replace the earlier ones, once the target is pinned and the datasets have been read.
    Otherwise they are added to them.
    """
    owner = take_name(pipeline)
    _record_needs(pipeline, owner, alone)
    if owner.old_claims:
        for path in owner.old_claims:
            pipeline.store.delete(path)
        pipeline.store.replace(paths.owner(pipeline.recipe.name), owner.model_copy(update={"old_claims": []}))


def take_name(pipeline: Pipeline, adopt: bool = False) -> Owner:
    """Record the recipe as its name's owner, and return the record. With `adopt`, take the name from another recipe."""
    pipeline.reread_identity()
    identity = pipeline.identity
    store = pipeline.store
    path = paths.owner(pipeline.recipe.name)
    former = identity.owner
    if former and identity.is_owner:
        owner = former.model_copy(update={"file": identity.file})
        if owner != former:  # the project or its home has moved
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
        set_apart=former.set_apart if former else _versions_of_namesakes(pipeline),
        old_claims=[*(former.old_claims if former else ()), *migrate(pipeline)],
    )
    if former:
        store.replace(path, owner)
    else:
        owner = store.publish(path, owner)
    pipeline.reread_identity()
    pipeline.identity.require_name()  # another recipe may have published its record first
    return owner


def records_of(pipeline: Pipeline) -> set[str]:
    """Return the store paths of the recipe's dataset snapshots and evaluation prompts."""
    records = set(map(snapshot_path, pipeline.sources))
    if pipeline.prompt_source:
        records.add(prompts_path(pipeline.prompt_source))
    return records


def folders_of(pipeline: Pipeline) -> set[str]:
    """Return the folders of the recipe's chunked stages that depend on the target. It is empty until that is pinned."""
    if not pinned_target(pipeline.recipe, pipeline.store):
        return set()
    return {stage.folder(pipeline) for stage in chunked_stages(pipeline.recipe) if stage.needs_target}


def folders_of_spec(spec: DraftSpec) -> set[str]:
    """Return the folders of the chunks that a version is trained from."""
    fingerprints = {
        "answers": spec.tokens.answers,
        "tokens": spec.tokens.fingerprint,
        "states": spec.stored_states.fingerprint,
    }
    return {paths.chunk.folder(stage, fingerprint) for stage, fingerprint in fingerprints.items() if fingerprint}


def _versions_of_namesakes(pipeline: Pipeline) -> list[str]:
    """Return the versions that other recipes made under the name before it had an owner."""
    histories = pipeline.identity.histories
    if not histories:
        return []
    ours = history_of(pipeline.recipe.file, histories) or histories[0]
    return [version.name for history in histories if history is not ours for version in history.versions]


def _record_needs(pipeline: Pipeline, owner: Owner, alone: bool) -> None:
    store = pipeline.store
    earlier = _earlier_roots(pipeline, owner)
    merged = GcRoot(
        file=os.path.relpath(owner.file.absolute, store.url("")) if store.is_local else owner.file.absolute,
        needs=[path for root in earlier for path in root.needs],
        retired=[path for root in earlier for path in root.retired],
        name=pipeline.recipe.name,
        project=owner.project,
    )
    folders = folders_of(pipeline)
    needs = folders | records_of(pipeline)
    # Until a renamed file has been read, its chunks are known only by the old name.
    if needs != set(merged.needs) and not (alone and folders and all(map(pipeline.has_been_read, pipeline.sources))):
        needs |= set(merged.needs)
    current = merged.with_needs(needs)
    if earlier != [current]:
        store.replace(gc_root_path(pipeline.recipe.name), current)


def _earlier_roots(pipeline: Pipeline, owner: Owner) -> list[GcRoot]:
    """Return the name's gc root and the legacy roots that it replaces, where they can be read."""
    roots = []
    for path in (gc_root_path(pipeline.recipe.name), *owner.old_claims):
        with suppress(Damaged):
            if root := pipeline.store.read(path, GcRoot):
                roots.append(root)
    return roots
