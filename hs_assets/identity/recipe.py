"""Whether a recipe owns its name in a store, and which versions and records belong to it."""

import os
import shlex
import uuid
from functools import cached_property

from hs_assets.identity import unowned
from hs_assets.identity.project import RealPath, project_id, real_path
from hs_assets.identity.records import GcRoot, Owner, all_owners, owner_path
from hs_assets.identity.unowned import History
from hs_assets.recipe import Recipe
from hs_assets.registry.versions import Version, list_versions
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError


class NameTaken(UserError):
    """The recipe's name belongs to another recipe in the store."""


class Identity:
    """One recipe's identity in a store. It reads the owner's record once, and writes nothing to the store."""

    def __init__(self, recipe: Recipe, store: Store) -> None:
        self._recipe = recipe
        self._store = store
        self.file = RealPath.of(recipe.file)
        self.owner = store.read(owner_path(recipe.name), Owner)

    @cached_property
    def project(self) -> str | None:
        """The project's id. None for a query from a home that has never run, and for a home that cannot be written."""
        return project_id(self._store)

    @property
    def is_owner(self) -> bool:
        """Whether the store records this project and this file as the name's owner."""
        return bool(self.owner and self.owner.project == self.project and self.owner.file.matches(self.file))

    def holder(self) -> str | None:
        """Return, for a message, the other recipe to which the name belongs. None if this one has it or may take it."""
        if self.is_owner:
            return None
        if self.owner:
            whose = "this project" if self.owner.project == self.project else f"project {self.owner.project}"
            return f"{self.owner.file.absolute} of {whose}"
        if not self.histories or self._made_first_history():
            return None
        return f"the recipe that made {self.histories[0].versions[0].name}, {self._first_file()}"

    def require_name(self) -> None:
        """Refuse a recipe whose name is another's."""
        if holder := self.holder():
            file = self._recipe.file
            raise NameTaken(
                f"{file}: the name '{self._recipe.name}' belongs to {holder}, in the store {self._store.url('')}. "
                "Give this recipe a name of its own, with the key `name`. If it is the same recipe, whose file has "
                f"moved or whose home was lost, take the name over: hs-assets run {shlex.quote(str(file))} --adopt"
            )

    def refuse_namesake(self) -> None:
        """Refuse another file of the same name in the owner's project, which would change its release by mistake."""
        is_namesake = self.owner and self.owner.project == self.project and not self.is_owner
        if is_namesake and not self._set_apart_history():
            self.require_name()

    def versions(self) -> list[Version]:
        """Return the name's versions, oldest first. A namesake from before names had owners still sees its own."""
        versions = list_versions(self._store, self._recipe.name)
        if self.owner:
            if history := self._set_apart_history():
                return history.versions
            return [version for version in versions if version.name not in self.owner.set_apart]
        histories = unowned.histories(self._store, self._recipe.name, versions)
        if history := unowned.history_of(self._recipe.file, histories):
            others = [other for other in histories if other is not history]
        else:  # nothing is recorded yet, so it sees all versions but those of a recipe that still exists
            others = [other for other in histories if any(map(os.path.isfile, other.files))]
        hidden = {version.name for other in others for version in other.versions}
        return [version for version in versions if version.name not in hidden]

    def place(self, path: str) -> str:
        """Return what the project's records of a source are filed under, given the path that the recipe wrote."""
        if "://" in path or os.path.isabs(os.path.expanduser(path)):
            return f"{self._scope}:{path}"
        return f"{self._scope}:{self.folder_id}:{os.path.normpath(path)}"

    @cached_property
    def folder_id(self) -> str:
        """The id of the recipe's folder. A project's recipes in one folder share the assets that read their sources."""
        if self.owner and self.is_owner:
            return self.owner.folder_id
        owners = [owner for owner in all_owners(self._store) if owner.project == self.project]
        owners.sort(key=lambda owner: owner.file.folder.absolute != self.file.folder.absolute)
        for owner in owners:
            if owner.file.folder.matches(self.file.folder):
                return owner.folder_id
        candidate = fingerprint(self.file.folder.relative)
        while any(owner.folder_id == candidate for owner in owners):  # a folder lay there before the home moved
            candidate = fingerprint(candidate)
        return candidate

    @cached_property
    def has_old_records(self) -> bool:
        """Whether its sources were last read before names had owners, and are still filed as they were then."""
        if self.is_owner:
            return False
        if self.legacy_roots_of_file:
            return True
        return any(unowned.is_root_from(path, root, self._recipe.file) for path, root in self._legacy_roots.items())

    @cached_property
    def legacy_roots_of_file(self) -> dict[str, GcRoot]:
        """The gc roots that this very file wrote before names had owners, by their store paths."""
        file = real_path(self._recipe.file)
        roots = self._legacy_roots.items()
        return {path: root for path, root in roots if real_path(root.location(self._store)) == file}

    @cached_property
    def histories(self) -> list[History]:
        """The name's versions from before it had an owner, by recipe."""
        return unowned.histories(self._store, self._recipe.name, list_versions(self._store, self._recipe.name))

    @cached_property
    def _legacy_roots(self) -> dict[str, GcRoot]:
        return unowned.legacy_roots(self._store)

    @cached_property
    def _scope(self) -> str:
        return self.project or uuid.uuid4().hex  # without an id, no record is this project's

    def _set_apart_history(self) -> History | None:
        """Return the versions that were set apart for this file when the name went to another."""
        if not self.owner or not self.owner.set_apart or self.is_owner or not self.legacy_roots_of_file:
            return None
        apart = [history for history in self.histories if history.versions[0].name in self.owner.set_apart]
        return unowned.history_of(self._recipe.file, apart)

    def _made_first_history(self) -> bool:
        """Return whether the name's oldest versions are this file's. A path alone could be any project's."""
        file = self._recipe.file
        if history := unowned.history_of(file, self.histories):
            no_root_has_its_name = all(
                root.location(self._store).name != file.name for root in self._legacy_roots.values()
            )
            return history is self.histories[0] and (bool(self.legacy_roots_of_file) or no_root_has_its_name)
        # It has run from here, and made no version since it moved.
        return len(self.histories) == 1 and file.stem == self._recipe.name and bool(self.legacy_roots_of_file)

    def _first_file(self) -> str:
        return f"{self.histories[0].versions[-1].inputs.recipe_file} from its home"
