"""What all the recipes and versions of a store need between them. Whatever is in doubt is needed."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from hs_assets.conversations.catalog import Chunk, all_snapshots, seal_path, seals_of, snapshot_path
from hs_assets.errors import UserError
from hs_assets.evaluation.pointer import Releases
from hs_assets.pipeline import Pipeline
from hs_assets.recipe import load_recipe, recipes_folder
from hs_assets.repair.claims import Claim, folders_of
from hs_assets.repair.layout import Inventory
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.store.store import home
from hs_assets.training.versions import Inputs, Version, list_versions

NEWEST_KEPT = 3  # versions of a recipe whose drafts stay, released or not


class Needs:
    def __init__(self, inventory: Inventory, forget: Iterable[str], busy: bool) -> None:
        self._store = store = inventory.store
        self.notes: list[str] = []
        paths = sorted(path for path in inventory.records if path.startswith("recipes/"))
        claims = {path: claim for path in paths if (claim := store.read(path, Claim))}
        self.forgotten = {path: claims[path].needing(set()) for name in forget for path in self._named(claims, name)}
        left_out = {claim.location(store) for claim in self.forgotten.values()}
        claims |= self.forgotten
        self._claimed = {path for claim in claims.values() for path in claim.needs}

        self.drafts: set[str] = set()  # and copies of `draft.start`
        self.versions: list[Version] = []
        self.newest: list[Inputs] = []
        unfinished = [inputs for name in store.names("versions") for inputs in self._add_versions(name)]
        read = self._read_recipes({claim.location(store) for claim in claims.values() if claim.needs}, left_out)
        if busy:  # a step may still be at work on what its recipe asked for before
            read.update(folder for inputs in self.newest for folder in _folders(inputs))
        self.retired = {path for claim in claims.values() for path in claim.retired} - self._claimed - read

        self.removed: dict[str, set[int]] = {}  # for each needed chunk, by digest: the rows that nothing needs
        self.spent: dict[str, list[str]] = {}  # for each chunk that nothing needs: the paths of its seals
        for inputs in unfinished:
            self._need(() if self.retired & _folders(inputs) else inputs.chunks)
        self._add_datasets()

    def _named(self, claims: dict[str, Claim], name: str) -> list[str]:
        """A recipe by its file or, where no other shares that, by its name."""
        files = {path: claim.location(self._store) for path, claim in claims.items() if claim.needs}
        found = [path for path, file in files.items() if file == Path(os.path.abspath(name))]
        found = found or [path for path, file in files.items() if file.stem == name]
        if len({files[path] for path in found}) != 1:
            known = ", ".join(sorted(set(map(str, files.values())))) or "none"
            raise UserError(f"--forget {name} does not name exactly one of the store's recipes, which are: {known}.")
        return found

    def _add_versions(self, recipe: str) -> Iterator[Inputs]:
        """Yields the newest that are still to be trained or judged. A namesake's file may only be out of reach."""
        versions = list_versions(self._store, recipe)
        self.versions += versions
        self.drafts |= Releases(self._store, recipe, versions).kept()
        for file in {version.inputs.recipe_file for version in versions}:
            own = [version for version in versions if version.inputs.recipe_file == file]
            releases, newest = Releases(self._store, recipe, own), own[-1]
            self.drafts |= releases.kept() | {version.inputs.draft(self._store).path for version in own[-NEWEST_KEPT:]}
            self.newest.append(newest.inputs)
            if not (releases.last_on(newest.name) and newest.inputs.draft(self._store).committed()):
                yield newest.inputs

    def _read_recipes(self, claimants: set[Path], left_out: set[Path]) -> set[str]:
        """A recipe may be new, or edited since it last ran. Its text can only add to what is needed."""
        folder, needs = Path(os.path.abspath(recipes_folder())), set()
        files = {file for file in folder.glob("[!.]*") if file.suffix.lower() in (".yaml", ".yml")}
        files |= {Path(os.path.normpath(home() / inputs.recipe_file)) for inputs in self.newest}
        for file in sorted((files | claimants) - left_out):
            try:
                pipeline = Pipeline(load_recipe(file), ReadOnlyStore(self._store.url("")))
                self.drafts |= pipeline.kept()
                needs |= set(map(snapshot_path, pipeline.sources))
                needs |= folders_of(pipeline)
            except (UserError, OSError):
                if file in claimants:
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
            seals = seals_of(self._store, dataset)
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


def _folders(inputs: Inputs) -> set[str]:
    tokens = inputs.tokens
    return {f"answers/{tokens.answers}", f"tokens/{tokens.fingerprint}", f"states/{inputs.states.fingerprint}"}
