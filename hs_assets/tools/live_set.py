"""Works out what all the recipes and versions of a store still need. Whatever is in doubt counts as needed."""

import os
from collections.abc import Iterable
from pathlib import Path

from hs_assets.conversations.catalog import Chunk, Snapshot, all_snapshots, chunk_digests
from hs_assets.identity.project import real_path
from hs_assets.identity.records import GcRoot, Owner, all_gc_roots, gc_root_path
from hs_assets.identity.unowned import histories
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe, recipes_folder
from hs_assets.registry.releases import Releases
from hs_assets.registry.versions import DraftSpec, Version, list_versions
from hs_assets.store import paths
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.store.store import Store
from hs_assets.tools.gc_roots import folders_of, folders_of_spec, records_of
from hs_assets.utils.errors import UserError

NEWEST_KEPT = 3  # the number of a recipe's newest versions whose drafts are kept, released or not


class LiveSet:
    """What `gc` must keep, and what it may free. Building it changes nothing.

    `forget` names recipes whose needs no longer count. `busy` says that a run is in progress.
    """

    def __init__(self, store: Store, forget: Iterable[str], busy: bool) -> None:
        self._store = store
        self.notes: list[str] = []  # for the user, about what is kept because it is in doubt
        self.versions: list[Version] = []  # of all recipes
        self.newest: list[DraftSpec] = []  # the newest version of each recipe
        self.drafts: set[str] = set()  # the paths of the drafts to keep, and of the copies of `draft.start`
        self.unneeded_rows: dict[str, set[int]] = {}  # for each chunk that is needed, by digest
        self.unreferenced: dict[str, list[str]] = {}  # for each chunk that is not needed: the paths of its pointers
        self._unfinished: list[DraftSpec] = []  # the newest versions that are still to be trained or gated

        roots = all_gc_roots(store)
        self.forgotten = {path: roots[path].with_needs(set()) for name in forget for path in self._named(roots, name)}
        roots |= self.forgotten
        active_roots = [root for root in roots.values() if root.needs]
        self._needed_by_roots = {path for root in active_roots for path in root.needs}
        self._unmigrated = {root.location(store) for root in active_roots if not root.name}
        for file in sorted(self._unmigrated):
            self.notes.append(
                f"{file} has not run since the upgrade, so the rows and prompts that it last read are kept."
            )

        for name in store.names(paths.version.folder()):
            self._add_versions(name)
        self._needed_by_files = self._read_recipe_files(active_roots)
        if busy:  # a step may still be working on what its recipe asked for before an edit
            self._needed_by_files.update(folder for spec in self.newest for folder in folders_of_spec(spec))
        once_needed = {path for root in roots.values() for path in root.retired}
        self.retired = once_needed - self._needed_by_roots - self._needed_by_files

        for spec in self._unfinished:
            if not self.retired & folders_of_spec(spec):
                self._keep_rows(spec.chunks)
        self._add_datasets()

    def keeps_prompts(self, path: str) -> bool:
        """Return whether a record of evaluation prompts may be in use. Legacy gc roots do not name theirs."""
        if path in self._needed_by_roots or path in self._needed_by_files:
            return True
        return bool(self._unmigrated) and path not in self.retired

    def _named(self, roots: dict[str, GcRoot], name: str) -> list[str]:
        """Return the store paths of the gc roots of a recipe, which is given by its file or by its name."""
        files = {path: root.location(self._store) for path, root in roots.items() if root.needs}
        wanted = real_path(Path(os.path.abspath(name)))
        found = [path for path, file in files.items() if real_path(file) == wanted]
        if not found and gc_root_path(name) in files:
            found = [gc_root_path(name)]
        if not found:  # a legacy root has no name but its file's stem
            found = [path for path, file in files.items() if file.stem == name and not roots[path].name]
        if len({real_path(files[path]) for path in found}) != 1:
            known = ", ".join(sorted(set(map(str, files.values())))) or "none"
            raise UserError(f"--forget {name} does not name exactly one of the store's recipes, which are: {known}.")
        return found

    def _add_versions(self, name: str) -> None:
        """Keep the drafts of a name's owner, and of the recipes that shared the name before it had one."""
        store = self._store
        versions = list_versions(store, name)
        self.versions += versions
        owner = store.read(paths.owner(name), Owner)
        if owner:
            legacy = [version for version in versions if version.name in owner.set_apart]
        else:
            legacy = [version for version in versions if version.inputs.recipe_file]
            self.drafts |= Releases(store, name, versions).kept()
        if current := [version for version in versions if version not in legacy]:
            self._add_history(name, current, may_still_run=True)
        legacy_may_run = not owner or any(file.stem == name for file in self._unmigrated)
        for history in histories(store, name, legacy):
            self._add_history(name, history.versions, legacy_may_run)

    def _add_history(self, name: str, versions: list[Version], may_still_run: bool) -> None:
        """Keep the released and the newest drafts among one recipe's versions."""
        releases = Releases(self._store, name, versions)
        self.drafts |= releases.kept()
        self.drafts |= {version.inputs.draft(self._store).path for version in versions[-NEWEST_KEPT:]}
        if may_still_run:
            newest = versions[-1]
            self.newest.append(newest.inputs)
            if not (releases.last_decision(newest.name) and newest.inputs.draft(self._store).committed()):
                self._unfinished.append(newest.inputs)

    def _read_recipe_files(self, roots: list[GcRoot]) -> set[str]:
        """Return what the recipe files need as they are now, and keep their drafts.

        A recipe may be new, or edited since it last ran. Its text can only add to what is needed.
        """
        folder = Path(os.path.abspath(recipes_folder()))
        in_folder = {real_path(file) for file in folder.glob("[!.]*") if file.suffix.lower() in (".yaml", ".yml")}
        with_roots = {real_path(root.location(self._store)) for root in roots}
        forgotten = {real_path(root.location(self._store)) for root in self.forgotten.values()}
        needs: set[str] = set()
        for file in sorted((in_folder | with_roots) - forgotten):
            try:
                pipeline = Pipeline(load_recipe(file), ReadOnlyStore(self._store.url("")))
                self.drafts |= pipeline.kept()
                needs |= records_of(pipeline)
                needs |= folders_of(pipeline)
            except (UserError, OSError):
                if file in with_roots:
                    self.notes.append(
                        f"{file} or its target cannot be read, so all that it last needed is kept. "
                        "If it is gone for good, name it with --forget."
                    )
        return needs

    def _add_datasets(self) -> None:
        snapshots = all_snapshots(self._store)
        for dataset in self._store.names(paths.snapshot.folder()):
            self._add_dataset(dataset, snapshots)
        # Another dataset may need a chunk with the same content.
        self.unreferenced = {
            digest: pointers for digest, pointers in self.unreferenced.items() if digest not in self.unneeded_rows
        }

    def _add_dataset(self, dataset: str, all_stored: dict[str, Snapshot]) -> None:
        """Keep the rows that a dataset's current snapshots list, and note the chunks that they have passed over."""
        prefix = f"{paths.snapshot.folder()}/{dataset}/"
        stored = {path: snapshot for path, snapshot in all_stored.items() if path.startswith(prefix)}
        current = {path: snapshot for path, snapshot in stored.items() if path not in self.retired}
        digests = chunk_digests(self._store, dataset)
        # Chunks from this key on were written after the last snapshot, so none can show that they are unneeded.
        first_unseen = max((snapshot.sealed for snapshot in stored.values()), default=0)
        if any(path.startswith(prefix) and path not in current for path in self._needed_by_roots):
            self.notes.append(f"A recipe has not finished reading {prefix}, so all of its rows are kept.")
            first_unseen = 0
        elif not current and any(path.startswith(prefix) for path in self.retired):
            first_unseen = max(map(int, digests), default=0) + 1
        self._keep_rows(chunk for snapshot in current.values() for chunk in snapshot.chunks)
        for key, digest in digests.items():
            if digest and int(key) < first_unseen:
                self.unreferenced.setdefault(digest, []).append(paths.chunk_pointer(dataset, key))
            elif digest:
                self.unneeded_rows[digest] = set()

    def _keep_rows(self, chunks: Iterable[Chunk]) -> None:
        """Mark the chunks as needed. A row is unneeded only if it is absent from every use of its chunk."""
        for chunk in chunks:
            absent = set(chunk.absent)
            self.unneeded_rows[chunk.digest] = self.unneeded_rows.get(chunk.digest, absent) & absent
