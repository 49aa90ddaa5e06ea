"""What each recipe needs of a store, written there by its runs. So `gc` need not find a recipe to spare its data.

Being unclaimed is not enough for data to be deleted: a recipe that claimed it must have moved on.
"""

import os
from contextlib import suppress
from pathlib import Path

from hs_assets.conversations.catalog import last_snapshot, snapshot_path
from hs_assets.pipeline import Pipeline, chunked_stages
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Damaged, Record, Store
from hs_assets.target.pin import pinned_target


class Claim(Record):
    file: str  # relative to a store on a disk, so that the two can move together
    needs: list[str]  # the store paths of its snapshots, and of its stages' folders
    retired: list[str]  # those that it once needed

    def location(self, store: Store) -> Path:
        return Path(os.path.normpath(os.path.join(store.url(""), self.file)))

    def needing(self, needs: set[str]) -> "Claim":
        return Claim(file=self.file, needs=sorted(needs), retired=sorted({*self.retired, *self.needs} - needs))


def claim(pipeline: Pipeline, alone: bool = True) -> None:
    """`alone` gives up what the recipe needed before, once its target is pinned and its datasets have been read."""
    store, root = pipeline.store, pipeline.store.url("")
    file = str(pipeline.recipe.file) if "://" in root else os.path.relpath(pipeline.recipe.file, root)
    path, last = f"recipes/{fingerprint(file, pipeline.recipe_file)}.json", Claim(file=file, needs=[], retired=[])
    with suppress(Damaged):
        last = store.read(path, Claim) or last
    folders = folders_of(pipeline)
    if (needs := folders | set(map(snapshot_path, pipeline.sources))) == set(last.needs):
        return
    # Until a renamed file has been read, its chunks are known only by the old name.
    if not (alone and folders and all(last_snapshot(source, store) for source in pipeline.sources)):
        needs |= set(last.needs)
    if (now := last.needing(needs)) != last:
        store.replace(path, now)


def folders_of(pipeline: Pipeline) -> set[str]:
    """None are known before the target is pinned."""
    if not pinned_target(pipeline.recipe, pipeline.store):
        return set()
    return {pipeline.folder(stage) for stage in chunked_stages(pipeline.recipe)[1:]}
