"""What all the recipes and versions of a store need between them. Whatever is in doubt is needed."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from hs_assets.conversations.catalog import Chunk, all_snapshots, chunk_digests, seal_path
from hs_assets.identity.project import real_path
from hs_assets.identity.records import GcRoot, Owner, all_gc_roots, gc_root_path, owner_path
from hs_assets.identity.unowned import histories
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe, recipes_folder
from hs_assets.registry.releases import Releases
from hs_assets.registry.versions import DraftSpec, Version, list_versions
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.tools.gc_roots import folders_of, records_of
from hs_assets.tools.store_listing import Inventory
from hs_assets.utils.errors import UserError

NEWEST_KEPT = 3  # versions of a recipe whose drafts stay, released or not


class Needs:
    def __init__(self, inventory: Inventory, forget: Iterable[str], busy: bool) -> None:
        self._store = store = inventory.store
        self.notes: list[str] = []
        claims = all_gc_roots(store)
        self.forgotten = {path: claims[path].with_needs(set()) for name in forget for path in self._named(claims, name)}
        left_out = {claim.location(store) for claim in self.forgotten.values()}
        claims |= self.forgotten
        self._claimed = {path for claim in claims.values() for path in claim.needs}

        # The recipes that have not run since names have had owners.
        self.unmigrated = {claim.location(store) for claim in claims.values() if claim.needs and not claim.name}
        self.notes += [
            f"{file} has not run since the upgrade, so the rows and prompts that it last read are kept."
            for file in sorted(self.unmigrated)
        ]

        self.drafts: set[str] = set()  # and copies of `draft.start`
        self.versions: list[Version] = []
        self.newest: list[DraftSpec] = []
        unfinished = [inputs for name in store.names("versions") for inputs in self._add_versions(name)]
        claimants = {claim.location(store) for claim in claims.values() if claim.needs}
        self._read = self._read_recipes(claimants, left_out)
        if busy:  # a step may still be at work on what its recipe asked for before
            self._read.update(folder for inputs in self.newest for folder in _folders(inputs))
        self.retired = {path for claim in claims.values() for path in claim.retired} - self._claimed - self._read

        self.removed: dict[str, set[int]] = {}  # for each needed chunk, by digest: the rows that nothing needs
        self.spent: dict[str, list[str]] = {}  # for each chunk that nothing needs: the paths of its seals
        for inputs in unfinished:
            self._need(() if self.retired & _folders(inputs) else inputs.chunks)
        self._add_datasets()

    def keeps_prompts(self, path: str) -> bool:
        """Return whether a record of evaluation prompts may be in use. Claims from before owners name none."""
        return path in self._claimed or path in self._read or (bool(self.unmigrated) and path not in self.retired)

    def _named(self, claims: dict[str, GcRoot], name: str) -> list[str]:
        """Return the store paths of the claims of a recipe, given by its file or by its name."""
        files = {path: claim.location(self._store) for path, claim in claims.items() if claim.needs}
        wanted = real_path(Path(os.path.abspath(name)))
        found = [path for path, file in files.items() if real_path(file) == wanted]
        if not found and gc_root_path(name) in files:
            found = [gc_root_path(name)]
        found = found or [path for path, file in files.items() if file.stem == name and not claims[path].name]
        if len({real_path(files[path]) for path in found}) != 1:
            known = ", ".join(sorted(set(map(str, files.values())))) or "none"
            raise UserError(f"--forget {name} does not name exactly one of the store's recipes, which are: {known}.")
        return found

    def _add_versions(self, name: str) -> Iterator[DraftSpec]:
        """Keep the drafts of a name and of its former namesakes. Yields the newest that are still to be judged."""
        store, versions = self._store, list_versions(self._store, name)
        self.versions += versions
        owner = store.read(owner_path(name), Owner)
        if owner:
            apart = [version for version in versions if version.name in owner.set_apart]
        else:
            apart = [version for version in versions if version.inputs.recipe_file]
            self.drafts |= Releases(store, name, versions).kept()
        current = [version for version in versions if version not in apart]
        may_still_run = not owner or any(file.stem == name for file in self.unmigrated)
        for group in filter(None, [current, *(history.versions for history in histories(store, name, apart))]):
            releases, newest = Releases(store, name, group), group[-1]
            self.drafts |= releases.kept() | {version.inputs.draft(store).path for version in group[-NEWEST_KEPT:]}
            if group is current or may_still_run:
                self.newest.append(newest.inputs)
                if not (releases.last_decision(newest.name) and newest.inputs.draft(store).committed()):
                    yield newest.inputs

    def _read_recipes(self, claimants: set[Path], left_out: set[Path]) -> set[str]:
        """A recipe may be new, or edited since it last ran. Its text can only add to what is needed."""
        folder, needs = Path(os.path.abspath(recipes_folder())), set()
        files = {file for file in folder.glob("[!.]*") if file.suffix.lower() in (".yaml", ".yml")}
        for file in sorted(set(map(real_path, files | claimants)) - set(map(real_path, left_out))):
            try:
                pipeline = Pipeline(load_recipe(file), ReadOnlyStore(self._store.url("")))
                self.drafts |= pipeline.kept()
                needs |= records_of(pipeline)
                needs |= folders_of(pipeline)
            except (UserError, OSError):
                if file in map(real_path, claimants):
                    self.notes.append(
                        f"{file} or its target cannot be read, so all that it last needed is kept. "
                        "If it is gone for good, name it with --forget."
                    )
        return needs

    def _add_datasets(self) -> None:
        stored = all_snapshots(self._store)
        snapshots = {path: own for path, own in stored.items() if path not in self.retired}
        for dataset in self._store.names("datasets"):
            prefix = f"datasets/{dataset}/"
            own = [snapshot for path, snapshot in snapshots.items() if path.startswith(prefix)]
            judged = max((snapshot.sealed for path, snapshot in stored.items() if path.startswith(prefix)), default=0)
            seals = chunk_digests(self._store, dataset)
            if any(path.startswith(prefix) and path not in snapshots for path in self._claimed):
                self.notes.append(f"A recipe has not finished reading {prefix}, so all of its rows are kept.")
                judged = 0
            elif not own and any(path.startswith(prefix) for path in self.retired):
                judged = max(map(int, seals), default=0) + 1
            self._need(chunk for snapshot in own for chunk in snapshot.chunks)
            for key, digest in seals.items():
                if digest and int(key) < judged:
                    self.spent.setdefault(digest, []).append(seal_path(dataset, key))
                elif digest:
                    self.removed[digest] = set()
        self.spent = {digest: seals for digest, seals in self.spent.items() if digest not in self.removed}

    def _need(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self.removed[chunk.digest] = self.removed.get(chunk.digest, set(chunk.absent)) & set(chunk.absent)


def _folders(inputs: DraftSpec) -> set[str]:
    tokens = inputs.tokens
    return {f"answers/{tokens.answers}", f"tokens/{tokens.fingerprint}", f"states/{inputs.states.fingerprint}"}
